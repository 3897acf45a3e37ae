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
    sample = sample[:_SAMPLE_CHARACTERS].replace("\0", "")  # which CleverCSV refuses
    found = clevercsv.Detector().detect(sample, delimiters=list(SEPARATORS))
    separator = (found and found.delimiter) or ("," if suffix == ".csv" else "\t")
    dialect = _dialect(_by_the_header(lines, separator, columns, warn))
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


def _by_the_header(lines: Lines, found: str, columns: Collection[str], warn: grid.Warn) -> str:
    """The separator that the header has. One that stands only in the rows is part of a text."""
    previews = {s: _preview(lines, _dialect(s)) for s in (found, *SEPARATORS)}
    for names in (columns, ["label"]):
        named = {
            separator: max(len(line[1]) * grid.names_all(line, names) for line in preview[:4])
            for separator, preview in previews.items()
            if preview
        }
        if widest := max(named.values(), default=0):
            return max(named, key=named.__getitem__) if widest > 1 else ONE_COLUMN
    for separator, preview in previews.items():
        index = grid.header_index(preview, columns) if preview else 0
        widths = {len(cells) for _, cells in preview[index:]}
        if preview and len(preview[index][1]) > 1 and (separator == found or len(widths) == 1):
            return ONE_COLUMN if _heads_prose(lines, preview, index, separator, warn) else separator
    return ONE_COLUMN


def _heads_prose(
    lines: Lines, preview: list[grid.Line], index: int, separator: str, warn: grid.Warn
) -> bool:
    """Whether a lone cell above the supposed header is the real one, over texts like "Yes, ok"."""
    (start, header), (above_number, above) = preview[index], preview[index - 1]
    if index != 1 or len(above) > 1 or above_number != start - 1:
        return False
    if f"{separator} " not in next(islice(lines(), start - 1, None)):
        return False
    if grid.names_all((start, header), ["text"]) or grid.names_all(preview[0], ["text"]):
        return grid.names_all(preview[0], ["text"])
    is_a_name = len(above[0].split()) == 1
    warn(
        f"line {above_number} may be a title, or the header of a single column. It is read as "
        f"{'the header' if is_a_name else 'a title'}; if that is wrong, name the columns"
    )
    return is_a_name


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
