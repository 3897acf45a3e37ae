"""A DataFrame as a file in which a spreadsheet finds text, and never a formula."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from coregate.files import check_writable, replacing

FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
XLSX_ROWS, XLSX_CHARACTERS = 1_048_575, 32_767  # what a sheet and a cell can hold

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def check_target(path: Path, table: pd.DataFrame) -> None:
    """Refuse a path that cannot be written, or whose format cannot hold `table`."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(FORMATS)}.")
    if path.suffix.lower() == ".xlsx":
        texts = (cell for cell in table.to_numpy().flat if isinstance(cell, str))
        if len(table) > XLSX_ROWS or max(map(len, texts), default=0) > XLSX_CHARACTERS:
            raise ValueError(
                f"Cannot write {path}: a sheet holds {XLSX_ROWS:,} rows, and a cell "
                f"{XLSX_CHARACTERS:,} characters. Use .csv or .parquet."
            )
    check_writable(path.parent, "the table", "folder")


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `table` without its index, in the format that `path` ends in.

    In CSV and TSV, a text that would begin a formula gets an apostrophe before it. The other
    formats have types, and keep it as it is.
    """
    path = Path(path).expanduser()
    check_target(path, table)
    options: dict[str, Any]
    with replacing(path) as temporary:
        match suffix := path.suffix.lower():
            case ".csv" | ".tsv":  # Excel needs the byte-order mark to see UTF-8
                separator = "," if suffix == ".csv" else "\t"
                options = {"sep": separator, "encoding": "utf-8-sig", "lineterminator": "\r\n"}
                spreadsheet_safe(table).to_csv(temporary, index=False, **options)
            case ".jsonl" | ".json":
                options = {"force_ascii": False, "double_precision": 15, "date_format": "iso"}
                table.to_json(temporary, orient="records", lines=suffix == ".jsonl", **options)
            case ".parquet":
                table.rename(columns=str).to_parquet(temporary, index=False)
            case _:
                _write_workbook(table, temporary)


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with an apostrophe before every cell and header that would begin a formula."""

    def safe(value: Any) -> Any:
        risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if risky else value

    return table.map(safe).rename(columns=safe)


def _write_workbook(table: pd.DataFrame, path: Path) -> None:
    import openpyxl  # slow to import, and rarely needed
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def cell(value: Any) -> Any:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return None
        if pd.api.types.is_number(value):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value)))
        text.data_type = "s"
        return text

    sheet.append([cell(str(name)) for name in table.columns])
    for row in table.itertuples(index=False):
        sheet.append([cell(value) for value in row])
    workbook.save(path)
