"""A table in a file as dicts. Text formats give text: `NA` and `01` stay as written."""

import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet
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
_CODE_PAGES = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC
_LEAST_CONFIDENCE = 0.04  # chardet's right guesses on a few words lie above twice this


class EncodingGuessWarning(UserWarning):
    """A file is not Unicode, so its encoding had to be guessed."""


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
                self.encoding = encoding or _detect_encoding(self.path)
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
            try:
                for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
                    grid.check_length(min(len(line), most), f"line {number}")
                    yield line.removeprefix("\ufeff")
            except UnicodeDecodeError as error:
                around = error.object[max(0, error.start - 20) : error.end + 20]
                raise ValueError(
                    f"it is not {self.encoding} throughout, at {around!r}; save it as UTF-8, or "
                    "name its encoding"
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


def _detect_encoding(path: Path) -> str:
    with formats.open_bytes(path) as file:
        guess = chardet.detect(file.read(chardet.DEFAULT_MAX_BYTES), encoding_era=_CODE_PAGES)
    if (encoding := guess["encoding"]) is None:
        raise ValueError("it is not text; check that its name ends as its format does")
    if encoding.lower().startswith(("ascii", "utf")):
        return "utf-8" if encoding == "ascii" else encoding
    if guess["confidence"] < _LEAST_CONFIDENCE:
        raise ValueError(
            "it is not UTF-8 throughout, and fits no other encoding. Save it as UTF-8, or name its "
            "encoding"
        )
    message = f"{path} is not Unicode, and is read as {encoding}. To choose, name its encoding."
    warnings.warn(message, EncodingGuessWarning, stacklevel=3)
    return encoding
