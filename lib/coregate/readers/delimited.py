"""CSV and its relatives: finding the separator, then leaving the parsing to `csv`."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from coregate.readers import grid, limits

SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a first line that Excel understands

Lines = Callable[[], Iterable[str]]


def find_dialect(lines: Lines, usual: str, columns: Collection[str]) -> dict[str, Any]:
    """The options for `csv.reader`. `usual` is the separator that the file's name suggests."""

    def fit(separator: str) -> tuple[bool, bool, float, bool]:
        preview: list[grid.Line] = []
        with suppress(ValueError):  # judge by the lines that can be read
            parsed = cells(lines(), _dialect(separator) | {"strict": False})
            preview.extend(islice(filter(grid.is_filled, parsed), grid.PREVIEW))
        if not preview:
            return False, False, 0, separator == usual
        table = preview[(place := grid.header_place(preview, columns)) :]
        width = len(table[0][1])
        agree = sum(len(line) >= width and not any(line[width:]) for _, line in table)
        as_named = place == 0 and separator == usual
        is_table = width > 1 and (as_named or 2 * agree >= len(preview) or 1 < agree == len(table))
        return grid.names_all(table[0], columns), is_table, agree / len(preview), separator == usual

    declared = _DECLARED.fullmatch(next(iter(lines()), ""))
    dialect = _dialect(declared[1] if declared else max(SEPARATORS, key=fit))
    if dialect["delimiter"] == "\t" and not _is_quoted(lines, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _is_quoted(lines: Lines, dialect: dict[str, Any]) -> bool:
    """Many programs write tab-separated files in which a quotation mark is just text."""
    try:
        spanning = [n for n, found in cells(lines(), dialect) if any("\n" in c for c in found)]
    except ValueError:
        return False
    tabs = {line.count("\t") for line in lines() if line.strip()} if spanning else {0}
    if len(tabs) == 1 and tabs != {0}:
        raise ValueError(
            f"the quotation mark in line {spanning[0]} may open a text of several lines, or each "
            "of those may be a row. Save the table as CSV or JSON Lines"
        )
    return True


def cells(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[grid.Line]:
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


def _dialect(separator: str) -> dict[str, Any]:
    return {"delimiter": separator, "strict": True, "skipinitialspace": separator != "\t"}
