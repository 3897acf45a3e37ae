"""A table in a file as dicts. Text formats give text: `NA` and `01` stay as written."""

import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import clevercsv
import pyarrow

from coregate.readers import binary, delimited, grid, limits
from coregate.readers.objects import objects
from coregate.readers.text import chunks, find_encoding, lines
from coregate.readers.text import open_text as open_text
from coregate.spelling import whole_characters

_DELIMITED = (".csv", ".tsv", ".txt")
FORMATS = (*_DELIMITED, ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
# What the parsers raise for a damaged file. An XML parser's error is a SyntaxError.
_DAMAGE = (
    *(ValueError, OSError, EOFError, LookupError, RecursionError, SyntaxError),
    *(clevercsv.Error, zlib.error, zipfile.BadZipFile, pyarrow.ArrowException),
)


class TableWarning(UserWarning):
    """A file could be read in two ways, or some of its cells were left out."""


class Table:
    """The rows of a file, read afresh and one at a time whenever it is iterated over.

    Args:
        path: CSV, TSV, JSON Lines, JSON, Parquet or xlsx, gzipped or not.
        columns: Some of its columns, where they are known. They tell the header from a title.
        encoding: A text file's encoding; by default it is detected.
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
        self.path, self.columns, self.sheet = Path(path).expanduser(), columns, sheet
        self.format, self.encoding = format_of(self.path), encoding  # None if it is detected
        self._doubts: set[str] = set()
        if not os.path.isfile(self.path):  # noqa: PTH113 (Path.is_file raises for a long text)
            raise ValueError(
                f"There is no file {str(path)[:200]!r}. Text given as rows is read as a path."
            )
        with self._naming_the_file():
            if self.format not in FORMATS:
                raise ValueError(f"its name must end in one of {', '.join(FORMATS)}.")
            if self.format not in (".parquet", ".xlsx"):
                for _ in chunks(self.path):  # refuses a file over the limit before its first row
                    pass
                found, limited = encoding or find_encoding(self.path), self.format != ".json"
                self._lines = partial(lines, self.path, found, limited=limited)
            if self.format in _DELIMITED:
                self._dialect = delimited.find_dialect(
                    self._lines, self.format, columns, self._warn
                )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._checked(str)

    def typed(self) -> Iterator[dict[str, Any]]:
        """The same rows, with a workbook's numbers and dates as such and not as text."""
        return self._checked(lambda cell: cell.value)

    def _checked(self, convert: Callable[[binary.Typed], Any]) -> Iterator[dict[str, Any]]:
        with self._naming_the_file():
            for number, row in enumerate(self._rows()):
                for column, value in row.items():
                    if isinstance(value, binary.Typed):
                        row[column] = convert(value)
                    elif isinstance(value, str):
                        limits.check_length(len(value), f"row {number}'s {column!r}")
                        row[column] = whole_characters(value)
                yield row

    def _rows(self) -> Iterator[dict[str, Any]]:
        if self.format == ".parquet":
            return binary.parquet_rows(self.path)
        if self.format == ".xlsx":
            cells = binary.workbook_cells(self.path, self.sheet)
            return grid.records(cells, self.columns, self._warn, pad=True)
        if self.format in _DELIMITED:
            cells = delimited.cells(self._lines(), self._dialect)
            return grid.records(cells, self.columns, self._warn, pad=False)
        return objects(self._lines, self.format != ".json")

    def _warn(self, doubt: str) -> None:
        if doubt not in self._doubts:  # prediction reads a file twice
            self._doubts.add(doubt)
            warnings.warn(f"In {self.path}, {doubt}.", TableWarning, stacklevel=2)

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
