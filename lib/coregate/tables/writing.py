"""Writing a table, with predictions or without, so that a spreadsheet runs no formula in it."""

import datetime
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from coregate.tables import Table, formats, grid
from coregate.utils.checks import alike, tidy
from coregate.utils.files import check_writable, replacing

MOST_LABELS = 100
FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
# What a sheet and a cell can hold. A spreadsheet rounds a longer number.
XLSX_ROWS, XLSX_COLUMNS, XLSX_CHARACTERS, XLSX_DIGITS = 1_048_575, 16_384, 32_767, 15

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\.?\d[\d.,]*([eE][+-]?\d+)?\s?%?|inf)?\s*")  # or a lone sign
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class WithEmptyTexts(Table):
    """A table in which a null is an empty text, as it would be in a CSV file."""

    def __init__(self, table: Table) -> None:
        vars(self).update(vars(table))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in super().__iter__():
            yield {name: "" if value is None else value for name, value in row.items()}


def label_table(
    model: Any, table: Table, output: str | os.PathLike[str], *, overwrite: bool = False
) -> int:
    """Write `table` to `output` with the prediction and each label's probability. Returns the rows.

    The table's own columns stay as they are, and a row without any text gets empty cells. A file
    that is at `output` is replaced only with `overwrite`; one that holds this very result is kept.
    """
    path = Path(output).expanduser()
    columns = check_labelling(table, path, overwrite=overwrite)
    rows = WithEmptyTexts(table)
    probabilities = model.predict_proba(rows)
    added = probabilities.round(6).add_prefix("probability of ")
    added.insert(0, "prediction", probabilities.idxmax(axis="columns").convert_dtypes())
    added.loc[[not _has_text(row, model.text_columns) for row in rows]] = None
    while set(added) & set(columns):
        added = added.add_prefix("new ")

    if overwrite or not path.exists():
        _write_labelled(table, columns, added, path)
        return len(added)
    with tempfile.TemporaryDirectory() as folder:
        _write_labelled(table, columns, added, Path(folder) / path.name)
        pairs = zip_longest(Table(Path(folder) / path.name), Table(path))
        if any(repr(fresh) != repr(earlier) for fresh, earlier in pairs):
            raise _in_the_way(path)
    return len(added)


def _has_text(row: dict[str, Any], text_columns: Iterable[str]) -> bool:
    cells = (row[name] for column in text_columns for name in alike(column, row))
    return any(map(tidy, cells))


def _write_labelled(table: Table, columns: list[Any], added: pd.DataFrame, path: Path) -> None:
    if table.format == path.suffix.lower() == ".parquet":  # in Arrow, where every type survives
        with formats.parquet_file(table.path) as file, replacing(path) as temporary:
            whole = file.read()
            for name, values in added.items():
                whole = whole.append_column(name, pyarrow.array(values))
            pyarrow.parquet.write_table(whole, temporary)
    else:
        own = _frames(table, columns, typed=path.suffix.lower() == ".xlsx")
        _write_chunks((frame.join(added) for frame in own), path)


def check_labelling(table: Table, path: Path, *, overwrite: bool = False) -> list[Any]:
    """Refuse all that would otherwise fail after the scoring. Returns the table's columns."""
    if path.exists() and path.samefile(table.path):
        raise ValueError(f"{path} is the table to be labelled; write the predictions to another.")
    columns: list[Any] = []
    for first, rows in grid.in_chunks(table.with_every_cell()):
        frame = pd.DataFrame(rows, dtype=object)
        _check_target(path, frame, rows_before=first, room_for=MOST_LABELS + 1)
        for keys in dict.fromkeys(map(tuple, rows)):  # a row may lack some of the columns
            for before, key in zip((None, *keys), keys, strict=False):
                if key not in columns:
                    columns.insert(0 if before is None else columns.index(before) + 1, key)
    if not columns:
        raise ValueError(f"{table.path} has no rows to label.")
    if path.exists() and not overwrite:
        try:
            has_predictions = "prediction" in next(iter(Table(path)), {})
        except ValueError:
            has_predictions = False
        if not has_predictions:
            raise _in_the_way(path)
    return columns


def _in_the_way(path: Path) -> ValueError:
    return ValueError(
        f"{path} exists, and differs from this table with these predictions. Move it away, "
        "choose another name, or replace it with --overwrite (in Python, overwrite=True)."
    )


def _frames(table: Table, columns: list[Any], typed: bool) -> Iterator[pd.DataFrame]:
    def value(cell: Any) -> Any:
        if isinstance(cell, formats.Typed):
            return cell.value if typed else str(cell)
        return cell

    for first, rows in grid.in_chunks(table.with_every_cell()):
        cells = [[value(row.get(column)) for column in columns] for row in rows]
        yield pd.DataFrame(cells, range(first, first + len(rows)), columns, dtype=object)


def _check_target(path: Path, table: pd.DataFrame, rows_before: int = 0, room_for: int = 0) -> None:
    """Refuse a path that cannot be written, or whose format cannot hold this part of a table."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(FORMATS)}.")
    if suffix == ".xlsx":
        longest = max((len(str(cell)) for cell in table.to_numpy().flat), default=0)
        sizes = rows_before + len(table), table.shape[1] + room_for, longest
        if np.greater(sizes, (XLSX_ROWS, XLSX_COLUMNS, XLSX_CHARACTERS)).any():
            raise ValueError(
                f"Cannot write {path}: a sheet holds {XLSX_ROWS:,} rows and {XLSX_COLUMNS:,} "
                f"columns, and a cell {XLSX_CHARACTERS:,} characters. Use .csv or .parquet."
            )
    if not rows_before:
        check_writable(path.parent, "the table", "folder")


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `table` without its index, in the format that `path` ends in.

    In CSV and TSV, a text that would begin a formula gets an apostrophe before it. The other
    formats have types, and keep it as it is.
    """
    path = Path(path).expanduser()
    _check_target(path, table)
    _write_chunks([table], path)


def _write_chunks(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write a table that arrives in parts, which all have the same columns."""
    with replacing(path) as temporary:
        suffix = path.suffix.lower()
        match suffix:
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
                    pd.concat(chunks).rename(columns=_as_key).to_parquet(temporary, index=False)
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
    return pd.DataFrame(cells, table.index, [safe(str(name)) for name in table], dtype=object)


def _as_key(column: Any) -> str:
    """A column's name in a format where each needs one of its own. These are pandas' words."""
    return f"Unnamed: {column.index}" if isinstance(column, grid.Nameless) else str(column)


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
            named = dict(zip(map(_as_key, chunk.columns), finite, strict=True))
            yield json.dumps(named, ensure_ascii=False, default=as_text)


def _write_workbook(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    import openpyxl  # slow to import, and rarely needed
    from openpyxl.cell.cell import WriteOnlyCell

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
        text = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", str(value)))
        text.data_type = "s"
        return text

    for number, chunk in enumerate(chunks):
        header = [] if number else [list(map(str, chunk.columns))]
        for row in chain(header, _plain_rows(chunk)):
            sheet.append(list(map(cell, row)))
    workbook.save(path)
