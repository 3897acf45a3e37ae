"""CSV and its relatives. CleverCSV finds the separator, and `csv` does the parsing."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import clevercsv

from coregate.tables import grid

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # a separator that no text holds
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a first line that Excel understands
_SAMPLE_CHARACTERS = 20_000

Lines = Callable[[], Iterable[str]]
Dialect = dict[str, Any]


def find_dialect(lines: Lines, suffix: str, columns: Collection[str]) -> Dialect:
    """The options for `csv.reader`, for a file whose name ends in `suffix`."""
    sample = "".join(line[:_SAMPLE_CHARACTERS] for line in islice(lines(), grid.PREVIEW))
    declared = _DECLARED.fullmatch(sample.partition("\n")[0])
    if declared:
        return _dialect(declared[1])
    sample = sample[:_SAMPLE_CHARACTERS].replace("\0", "")  # which CleverCSV refuses
    detected = clevercsv.Detector().detect(sample, delimiters=list(SEPARATORS))
    likeliest = (detected and detected.delimiter) or ("," if suffix == ".csv" else "\t")
    separators = (s for s in (likeliest, *SEPARATORS) if _splits_header(lines, s, columns))
    separator = next(separators, ONE_COLUMN)
    dialect = _dialect(separator)
    if detected and detected.quotechar == "'" and '"' not in sample:
        single = dialect | {"quotechar": "'"}
        dialect = single if _widths(lines, single) < _widths(lines, dialect) else dialect
    plain_lines = separator == ONE_COLUMN and suffix != ".csv"
    try:
        merged = _merged_rows(lines, dialect, columns)
    except ValueError:
        if separator != "\t" and not plain_lines:
            raise
        return dialect | {"quoting": csv.QUOTE_NONE}  # as many programs write tabs, and plain lines
    if merged and (separator != ONE_COLUMN or plain_lines):
        raise ValueError(
            f"the quotation mark in line {merged} may open a text of several lines, or each of "
            "those may be a row. Remove the mark, or save the table as JSON Lines or xlsx"
        )
    return dialect


def cells(lines: Iterable[str], dialect: Dialect) -> Iterator[grid.Line]:
    """Each record's first line number and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), grid.MAX_FIELD_CHARACTERS))
    reader, start = csv.reader(lines, **dialect), 1
    try:
        for record in reader:
            if start > 1 or not _DECLARED.fullmatch(dialect["delimiter"].join(record)):
                yield start, record
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{error} at line {start}. A cell that holds quotation marks must be quoted as a "
            "whole, with its own marks doubled; JSON Lines has no such rule."
        ) from error


def _splits_header(lines: Lines, separator: str, columns: Collection[str]) -> bool:
    """Whether the header has this separator. One that stands only in the rows is part of a text."""
    preview = _preview(lines, _dialect(separator))
    if not preview:
        return False
    index = grid.header_index(preview, columns)
    (number, header), above = preview[index], preview[index - 1]
    if len(header) > 1 and index == 1 and above[0] == number - 1 and len(above[1]) == 1:
        # One word above lines such as "Yes, thanks" heads a column of prose. Else it is a title.
        is_prose = f"{separator} " in next(islice(lines(), number - 1, None))
        if is_prose and not grid.names_all(preview[1], columns or ["text"]):
            return len(above[1][0].split()) > 1
    return len(header) > 1


def _merged_rows(lines: Lines, dialect: Dialect, columns: Collection[str]) -> int | None:
    """The first line of quoted lines that could each be a row, between two stray marks."""
    separator, preview = dialect["delimiter"], _preview(lines, dialect)
    start, header = preview[grid.header_index(preview, columns)] if preview else (1, [])
    # A separator that ends a line is prose. So is one before a space, unless the header has that.
    is_spaced = f"{separator} " in next(islice(lines(), start - 1, None), "")
    between_cells = re.compile(re.escape(separator) + ("(?!$)" if is_spaced else "(?! |$)"))
    could_be_rows = {}
    for number, record in cells(lines(), dialect):
        own_lines = separator.join(record).split("\n")
        if len(own_lines) > 1:
            could_be_rows[number] = all(
                len(between_cells.split(x)) == len(header) for x in own_lines
            )
    # A file that quotes any other text of several lines was written by a program that knows how.
    return min(could_be_rows, default=None) if all(could_be_rows.values()) else None


def _widths(lines: Lines, dialect: Dialect) -> int:
    return len({len(cells) for _, cells in _preview(lines, dialect)})


def _preview(lines: Lines, dialect: Dialect) -> list[grid.Line]:
    preview: list[grid.Line] = []
    with suppress(ValueError):  # judge by the lines that can be read
        parsed = cells(lines(), dialect | {"strict": False})
        preview.extend(islice(filter(grid.is_filled, parsed), grid.PREVIEW))
    return preview


def _dialect(separator: str) -> Dialect:
    return {"delimiter": separator, "strict": True, "skipinitialspace": separator in ",;|"}
