"""The formats that bring their own structure: JSON, Parquet and Excel workbooks."""

import datetime
import gzip
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

import pyarrow.compute
import pyarrow.parquet

from coregate.tables import grid
from coregate.utils.checks import one_of


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path`, through gzip if its content is gzipped, whatever its name says."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb")


def chunks(path: Path) -> Iterator[bytes]:
    """The file's content in pieces, up to the limit on its size, however well it is packed."""
    grid.check_size(path.stat().st_size)
    with open_bytes(path) as file:
        while chunk := file.read(1 << 16):
            grid.check_size(file.tell())
            yield chunk


class Typed(str):
    """A workbook's number, date or truth value as text, which remembers what it was."""

    value: Any


@contextmanager
def parquet_file(path: Path) -> Iterator[Any]:
    """The open file, once its size is known to be within the limit."""
    with _seekable(path) as file:
        layout = pyarrow.parquet.read_metadata(file)
        groups = map(layout.row_group, range(layout.num_row_groups))
        grid.check_size(sum(group.total_byte_size for group in groups))
        # A repeated text is stored only once. Read so, it can be counted without being unpacked.
        leaves = [layout.schema.column(i).path for i in range(layout.num_columns)]
        size = 0
        for batch in pyarrow.parquet.ParquetFile(file, read_dictionary=leaves).iter_batches(4096):
            size += sum(map(_unpacked_size, batch.columns))
            grid.check_size(size)
        yield pyarrow.parquet.ParquetFile(file)


def _unpacked_size(column: Any) -> int:
    if column.type.num_fields:  # a list, a map or a struct
        inside = column.flatten() if pyarrow.types.is_struct(column.type) else [column.values]
        return sum(map(_unpacked_size, inside))
    if not pyarrow.types.is_dictionary(column.type):
        return column.nbytes
    lengths = pyarrow.compute.binary_length(column.dictionary).take(column.indices)
    return pyarrow.compute.sum(lengths).as_py() or 0


def parquet_rows(path: Path) -> Iterator[dict[Any, Any]]:
    """The rows, with the types that the file gives them."""
    with parquet_file(path) as file:
        names = file.schema_arrow.names
        keys = [grid.Nameless(i) if "__index_level" in x else x for i, x in enumerate(names)]
        for batch in file.iter_batches(64):
            yield from (dict(zip(keys, row.values(), strict=True)) for row in batch.to_pylist())


def workbook_cells(path: Path, sheet: str | None) -> Iterator[grid.Line]:
    """One sheet's cells as text. Without a name, it is the only visible sheet that holds any."""
    with _seekable(path) as file:
        with zipfile.ZipFile(file) as archive:
            grid.check_size(sum(member.file_size for member in archive.infolist()))
        with closing(_open(file, True)) as results, closing(_open(file, False)) as formulas:
            visible = [s.title for s in formulas.worksheets if s.sheet_state == "visible"]
            names = [one_of("sheet", sheet, formulas.sheetnames)] if sheet else visible
            names = [n for n in names if any(map(_text, chain.from_iterable(_rows(formulas[n]))))]
            if len(names) > 1:
                raise ValueError(f"the sheets {names} all hold cells; keep one, or name the sheet")
            for name in names:
                continued, above = _merged_downwards(formulas[name]), [""]
                both = zip(_rows(results[name]), _rows(formulas[name]), strict=True)
                for number, (shown, typed) in enumerate(both, 1):
                    line = list(map(_result, shown, typed))
                    for column, top, bottom in continued:
                        if top < number <= bottom and column < min(len(line), len(above)):
                            line[column] = above[column]
                    above = line
                    yield number, line


def _merged_downwards(sheet: Any) -> list[tuple[int, int, int]]:
    """Each merged cell's column from 0, and its first and last line. It belongs to all of them."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # openpyxl tells this only of sheets that it holds whole
        ranges = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', source.read())
    bounds = (range_boundaries(cells.decode()) for cells in ranges)
    return [(left - 1, top, bottom) for left, top, _, bottom in bounds if bottom > top]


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


def objects(lines: Callable[[], Iterable[str]], named_as_lines: bool) -> Iterator[dict[str, Any]]:
    """One object on each line, or one document that holds the rows."""
    start = list(islice(filter(str.strip, lines()), 2))
    whole_object = start and start[0].lstrip()[0] == "{" and start[0].rstrip()[-1] == "}"
    if whole_object and (named_as_lines or len(start) > 1):
        rows: Any = (_parse(line, n) for n, line in enumerate(lines(), 1) if line.strip())
    else:
        rows = _rows_of(_parse("".join(lines()), 1)) if start else []
    for row in rows:
        if not isinstance(row, dict):
            raise ValueError("each row must be a JSON object, whose keys name its columns")
        yield row


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1} is not JSON ({error.msg})"
        ) from error


def _rows_of(document: Any) -> list[Any]:
    """A list of rows, the same under one key, a mapping of rows or of columns, or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    tables = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict | list)]
    if len(tables) > 1:
        raise ValueError(f"it holds several lists of rows, among {list(document)}; keep one")
    if tables:
        return tables[0]
    if values and all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        # pandas writes both of these, and numbers the rows in each.
        by_row, by_column = (all(map(str.isdecimal, keys)) for keys in (document, values[0]))
        if by_row == by_column:
            raise ValueError(
                f"its keys {list(document)[:3]} may name rows or columns. Save it as a list of "
                'objects, as pandas does with orient="records"'
            )
        if by_row:
            return values
        values = [[column[key] for key in values[0]] for column in values]
    if values and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]
