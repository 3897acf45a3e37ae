"""Parquet files and Excel workbooks."""

import datetime
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet

from coregate.checks import one_of
from coregate.readers import grid, limits
from coregate.readers.text import chunks


class Typed(str):
    """A workbook's number, date or truth value as text, which remembers what it was."""

    value: Any


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows, with the types that the file gives them."""
    with _seekable(path) as file, pyarrow.parquet.ParquetFile(file) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        limits.check_size(sum(group.total_byte_size for group in groups))
        names = [name for name in table.schema_arrow.names if not name.startswith("__index_level")]
        size = 0
        for batch in table.iter_batches(64, columns=names):
            limits.check_size(size := size + batch.nbytes)  # a repeated text is stored only once
            yield from batch.to_pylist()


def workbook_cells(path: Path, sheet: str | None) -> Iterator[grid.Line]:
    """One sheet's cells as text. Without a name, it is the only visible sheet that holds any."""
    with _seekable(path) as file:
        with zipfile.ZipFile(file) as archive:
            limits.check_size(sum(member.file_size for member in archive.infolist()))
        with closing(_open(file, True)) as results, closing(_open(file, False)) as formulas:
            visible = [s.title for s in formulas.worksheets if s.sheet_state == "visible"]
            names = [one_of("sheet", sheet, formulas.sheetnames)] if sheet else visible
            names = [
                name
                for name in names
                if any(map(_text, chain.from_iterable(_rows(formulas[name]))))
            ]
            if len(names) > 1:
                raise ValueError(f"the sheets {names} all hold cells; keep one, or name the sheet")
            for name in names:
                both = zip(_rows(results[name]), _rows(formulas[name]), strict=True)
                for number, (shown, typed) in enumerate(both, 1):
                    yield number, list(map(_result, shown, typed))


def _open(file: IO[bytes], calculated: bool) -> Any:
    import openpyxl  # slow to import, and rarely needed

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        return openpyxl.load_workbook(file, read_only=True, data_only=calculated)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state them wrongly
    return sheet.iter_rows()


def _result(shown: Any, typed: Any) -> str:
    """A formula that was never calculated is a text that began with "="."""
    cell = typed if shown.value is None and shown.data_type != "str" else shown
    text = _text(cell)
    if isinstance(cell.value, str | None) or re.match(r"-?0\d+$", text):  # 01 is a code
        return text
    remembering = Typed(text)
    remembering.value = cell.value
    return remembering


def _text(cell: Any) -> str:
    value = cell.value
    match value:
        case str():
            return value.replace("_x000D_", "\r").replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float() if value == int(value):  # the format 00 shows 1 as 01
            digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
            return f"{int(value):0{digits}d}"
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
        case float() | datetime.date() | datetime.time() | datetime.timedelta():
            return str(value)
    return ""


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Both formats are read from their end, which gzip does not allow."""
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks(path))
        yield file
