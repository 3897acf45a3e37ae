"""CSV and its relatives. CleverCSV finds the separator, and `csv` does the parsing."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import clevercsv

from coregate.readers import grid, limits

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # a separator that no text holds
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a first line that Excel understands
_SAMPLE_CHARACTERS = 20_000

Lines = Callable[[], Iterable[str]]
Dialect = dict[str, Any]


def find_dialect(lines: Lines, suffix: str, columns: Collection[str], warn: grid.Warn) -> Dialect:
    """The options for `csv.reader`, for a file whose name ends in `suffix`."""
    sample = "".join(line[:_SAMPLE_CHARACTERS] for line in islice(lines(), grid.PREVIEW))
    if declared := _DECLARED.fullmatch(sample.partition("\n")[0]):
        return _dialect(declared[1])
    found = clevercsv.Detector().detect(sample[:_SAMPLE_CHARACTERS], delimiters=list(SEPARATORS))
    separator = (found and found.delimiter) or ("," if suffix == ".csv" else "\t")
    dialect = _dialect(_by_the_header(lines, separator, columns))
    if found and found.quotechar == "'":
        dialect = min(dialect, dialect | {"quotechar": "'"}, key=lambda d: len(_widths(lines, d)))
    return dialect | {"quoting": _quoting(lines, dialect, suffix, columns, warn)}


def cells(lines: Iterable[str], dialect: Dialect) -> Iterator[grid.Line]:
    """Each record's first line number and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_FIELD_CHARACTERS))
    reader, start = csv.reader(lines, **dialect), 1
    try:
        for found in reader:
            if start > 1 or not _DECLARED.fullmatch(dialect["delimiter"].join(found)):
                yield start, found
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{error} at line {start}. A cell that holds quotation marks must be quoted as a "
            "whole, with its own marks doubled; JSON Lines has no such rule."
        ) from error


def _by_the_header(lines: Lines, separator: str, columns: Collection[str]) -> str:
    """The header has the last word: a separator that stands only in the rows is part of a text."""
    previews = {s: _preview(lines, _dialect(s)) for s in (separator, *SEPARATORS, ONE_COLUMN)}
    for names in (columns, ["label"]):
        for candidate, preview in previews.items():
            if header := next((line for line in preview[:4] if grid.names_all(line, names)), None):
                return candidate if len(header[1]) > 1 else ONE_COLUMN
    if not (preview := previews[separator]):
        return separator
    start, header = preview[grid.header_index(preview, columns)]
    if len(header) == 1:
        return ONE_COLUMN
    # One cell on the line just above is a title if what follows are names, and else the header.
    above = [cells for number, cells in preview if number == start - 1]
    is_prose = f"{separator} " in next(islice(lines(), start - 1, None))
    return ONE_COLUMN if is_prose and [len(cells) for cells in above] == [1] else separator


def _quoting(
    lines: Lines, dialect: Dialect, suffix: str, columns: Collection[str], warn: grid.Warn
) -> int:
    """Whether quotation marks enclose cells. Many programs write tabs or lines without quoting.

    A stray mark that opens one cell, and another that closes a later one, would merge their rows.
    """
    separator = dialect["delimiter"]
    often_unquoted = separator == "\t" or (separator == ONE_COLUMN and suffix != ".csv")
    if not (preview := _preview(lines, dialect)):
        return csv.QUOTE_MINIMAL
    width = len(preview[grid.header_index(preview, columns)][1])
    doubtful, multi_line = [], 0
    try:
        for number, found in cells(lines(), dialect):
            if len(own_lines := separator.join(found).split("\n")) > 1:
                multi_line += 1
                if all(line.count(separator) == width - 1 for line in own_lines):
                    doubtful.append(number)
    except ValueError:
        return csv.QUOTE_NONE if often_unquoted else csv.QUOTE_MINIMAL  # `cells` will say where
    if not doubtful:
        return csv.QUOTE_MINIMAL
    as_rows = often_unquoted and len(doubtful) == multi_line and (width > 1 or suffix == ".txt")
    warn(
        f"the quotation mark in line {doubtful[0]} may open a text of several lines, or each of "
        f"those may be a row. They are read as {'rows' if as_rows else 'one text'}; if that is "
        "wrong, save the table as JSON Lines or xlsx"
    )
    return csv.QUOTE_NONE if as_rows else csv.QUOTE_MINIMAL


def _preview(lines: Lines, dialect: Dialect) -> list[grid.Line]:
    preview: list[grid.Line] = []
    with suppress(ValueError):  # judge by the lines that can be read
        parsed = cells(lines(), dialect | {"strict": False})
        preview.extend(islice(filter(grid.is_filled, parsed), grid.PREVIEW))
    return preview


def _widths(lines: Lines, dialect: Dialect) -> set[int]:
    return {len(cells) for _, cells in _preview(lines, dialect)}


def _dialect(separator: str) -> Dialect:
    return {"delimiter": separator, "strict": True, "skipinitialspace": separator in ",;|"}
