"""A table in a file as dicts. Text formats give text: `NA` and `01` stay as written."""

import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import clevercsv
import pyarrow

from coregate.tables import delimited, formats, grid
from coregate.utils.checks import whole_characters
from coregate.utils.files import find

_DELIMITED = (".csv", ".tsv", ".txt")
FORMATS = (*_DELIMITED, ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
# What the parsers raise for a damaged file. An XML parser's error is a SyntaxError.
_DAMAGE = (
    *(ValueError, OSError, EOFError, LookupError, RecursionError, SyntaxError),
    *(clevercsv.Error, zlib.error, zipfile.BadZipFile, pyarrow.ArrowException),
)


class Table:
    """The rows of a file, read afresh and one at a time whenever it is iterated over.

    Args:
        path: CSV, TSV, JSON Lines, JSON, Parquet or xlsx, gzipped or not.
        columns: Some of its columns, where they are known. They tell the header from a title.
        encoding: A text file's encoding; by default it must be Unicode.
        sheet: A workbook's sheet; by default the only one that holds cells.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        columns: Collection[str] = (),
        *,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        self.path, self.columns, self.sheet = find(path), columns, sheet
        self.format = format_of(self.path)
        if not os.path.isfile(self.path):  # noqa: PTH113 (Path.is_file raises for a long text)
            hint = "" if self.format in FORMATS else " To give one text as rows, put it in a list."
            raise ValueError(f"There is no file {str(path)[:200]!r}, seen from {Path.cwd()}.{hint}")
        with self._naming_the_file():
            if self.format not in FORMATS:
                raise ValueError(f"its name must end in one of {', '.join(FORMATS)}.")
            if self.format not in (".parquet", ".xlsx"):
                for _ in formats.chunks(self.path):  # refuses a file over the limit at once
                    pass
                with formats.open_bytes(self.path) as file:
                    self.encoding = encoding or json.detect_encoding(file.read(4))
            if self.format in _DELIMITED:
                self._dialect = delimited.find_dialect(self._lines, self.format, columns)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in self.with_every_cell():
            yield {
                name: str(value) if isinstance(value, formats.Typed) else value
                for name, value in row.items()
                if not isinstance(name, grid.Nameless)
            }

    def with_every_cell(self) -> Iterator[dict[Any, Any]]:
        """The rows with their nameless columns too, and with a workbook's values as `Typed`."""
        with self._naming_the_file():
            for number, row in enumerate(self._rows()):
                for column, value in row.items():
                    if type(value) is str:
                        grid.check_length(len(value), f"row {number}'s {column!r}")
                        row[column] = whole_characters(value)
                yield row

    def _rows(self) -> Iterator[dict[Any, Any]]:
        if self.format == ".parquet":
            return formats.parquet_rows(self.path)
        if self.format == ".xlsx":
            cells = formats.workbook_cells(self.path, self.sheet)
            return grid.records(cells, self.columns, pad=True)
        if self.format in _DELIMITED:
            cells = delimited.cells(self._lines(), self._dialect)
            return grid.records(cells, self.columns, pad=False)
        return formats.objects(self._lines, self.format != ".json")

    def _lines(self) -> Iterator[str]:
        """The file's lines without byte-order marks, each ending in a plain line feed."""
        most = -1 if self.format == ".json" else grid.MAX_FIELD_CHARACTERS + 1
        with io.TextIOWrapper(formats.open_bytes(self.path), self.encoding) as file:
            number = 0
            try:
                for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
                    grid.check_length(min(len(line), most), f"line {number}")
                    yield line.removeprefix("\ufeff")
            except UnicodeDecodeError as error:  # in a block that begins within the next line
                before = error.object[: error.start].decode(error.encoding, "replace")
                number += len(re.split(r"\r\n?|\n", before))
                raise ValueError(
                    f"line {number} is not {self.encoding}. Save the file as UTF-8, or name its "
                    'encoding; that of Excel\'s plain CSV in Western languages is encoding="cp1252"'
                ) from error

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(f"Cannot read {self.path}: {error}") from error


def read_table(
    path: str | os.PathLike[str],
    columns: Collection[str] = (),
    *,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[dict[str, Any]]:
    """All rows of a file. The arguments are those of `Table`."""
    return list(Table(path, columns, encoding=encoding, sheet=sheet))


def stem_of(path: Path) -> str:
    """A table's name without its format's ending: "Rows.2025" for "Rows.2025.CSV.gz"."""
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name).stem


def format_of(path: Path) -> str:
    """The ending that names a table's format, such as ".csv" for "Rows.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
