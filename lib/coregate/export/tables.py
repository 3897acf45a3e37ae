"""A DataFrame as a file that reads back the same, and in which a spreadsheet runs no formula."""

import datetime
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from coregate.files import check_writable, replacing

FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
XLSX_ROWS, XLSX_CHARACTERS = 1_048_575, 32_767  # what a sheet and a cell can hold
XLSX_DIGITS = 15  # a spreadsheet rounds a longer number

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def check_target(path: Path, table: pd.DataFrame, rows_before: int = 0) -> None:
    """Refuse a path that cannot be written, or whose format cannot hold this part of a table."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(FORMATS)}.")
    if path.suffix.lower() == ".xlsx":
        texts = (cell for cell in table.to_numpy().flat if isinstance(cell, str))
        if (
            rows_before + len(table) > XLSX_ROWS
            or max(map(len, texts), default=0) > XLSX_CHARACTERS
        ):
            raise ValueError(
                f"Cannot write {path}: a sheet holds {XLSX_ROWS:,} rows, and a cell "
                f"{XLSX_CHARACTERS:,} characters. Use .csv or .parquet."
            )
    if not rows_before:
        check_writable(path.parent, "the table", "folder")


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `table` without its index, in the format that `path` ends in.

    In CSV and TSV, a text that would begin a formula gets an apostrophe before it. The other
    formats have types, and keep it as it is.
    """
    path = Path(path).expanduser()
    check_target(path, table)
    write_chunks([table], path)


def write_chunks(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    """The same for a table that arrives in parts, which all have the same columns."""
    with replacing(path) as temporary:
        match suffix := path.suffix.lower():
            case ".csv" | ".tsv":  # Excel needs the byte-order mark to see UTF-8
                options = {"sep": "," if suffix == ".csv" else "\t", "lineterminator": "\r\n"}
                with temporary.open("w", encoding="utf-8-sig", newline="") as file:
                    for number, chunk in enumerate(chunks):
                        spreadsheet_safe(chunk).to_csv(
                            file, index=False, header=not number, **options
                        )
            case ".jsonl":
                with temporary.open("w", encoding="utf-8") as file:
                    file.writelines(f"{line}\n" for line in _as_json(chunks))
            case ".json":
                temporary.write_text(f"[{','.join(_as_json(chunks))}]", encoding="utf-8")
            case ".parquet":
                try:
                    pd.concat(chunks).rename(columns=str).to_parquet(temporary, index=False)
                except (pyarrow.ArrowException, OverflowError) as error:
                    raise ValueError(
                        f"Cannot write {path}: each column of Parquet has one type ({error}). "
                        "Use .jsonl or .csv."
                    ) from error
            case _:
                _write_workbook(chunks, temporary)


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with an apostrophe before every cell and header that would begin a formula."""

    def safe(value: Any) -> Any:
        risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if risky else value

    # DataFrame.map would infer types anew, and so turn whole numbers beside a gap into floats.
    cells = [list(map(safe, row)) for row in table.itertuples(index=False)]
    return pd.DataFrame(cells, table.index, list(map(safe, table.columns)), dtype=object)


def _plain_rows(chunk: pd.DataFrame) -> Iterator[list[Any]]:
    """Each row's values as Python's own, with None for whatever is missing."""

    def plain(value: Any) -> Any:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return None
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    return (list(map(plain, row)) for row in chunk.itertuples(index=False))


def _as_json(chunks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """pandas' own writer would round floats to 15 digits."""

    def as_text(value: Any) -> str:
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    for chunk in chunks:
        for row in _plain_rows(chunk):
            finite = (str(x) if isinstance(x, float) and math.isinf(x) else x for x in row)
            named = dict(zip(map(str, chunk.columns), finite, strict=True))
            yield json.dumps(named, ensure_ascii=False, default=as_text)


def _write_workbook(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    import openpyxl  # slow to import, and rarely needed
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def fits_a_cell(value: Any) -> bool:
        if isinstance(value, int):
            return abs(value) < 10**XLSX_DIGITS
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            return getattr(value, "tzinfo", None) is None
        return value is None or (isinstance(value, float) and math.isfinite(value))

    def cell(value: Any) -> Any:
        if fits_a_cell(value):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value)))
        text.data_type = "s"
        return text

    for number, chunk in enumerate(chunks):
        header = [] if number else [list(map(str, chunk.columns))]
        for row in chain(header, _plain_rows(chunk)):
            sheet.append(list(map(cell, row)))
    workbook.save(path)
