"""Lines of cells, from a text file or a spreadsheet: which is the header, and which are rows.

The limits on a table's size stand here too. They lie far above real use.
"""

import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

from coregate.utils.checks import normalized

Line = tuple[int, list[str]]  # its number in the file, and its cells
PREVIEW = 60  # the lines that decide where the header is
CHUNK = 256  # the rows that are held at a time
MAX_FILE_BYTES = 2_000_000_000  # once decompressed
MAX_FIELD_CHARACTERS = 10_000_000


@dataclass(frozen=True)
class Nameless:
    """The key of a column that has no header, such as one of row numbers."""

    index: int

    def __str__(self) -> str:
        return ""


def check_size(size: int) -> None:
    """Refuse a file that holds this many bytes."""
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes once decompressed; "
            "split it into several files"
        )


def check_length(length: int, what: str) -> None:
    """Refuse a field or a line of this length. `what` names it."""
    if length > MAX_FIELD_CHARACTERS:
        raise ValueError(
            f"{what} is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters. "
            "Shorten it; the model reads only its beginning."
        )


def in_chunks(rows: Iterable[Any]) -> Iterator[tuple[int, list[Any]]]:
    """A few rows at a time, with the number of the first."""
    remaining, first = iter(rows), 0
    while chunk := list(islice(remaining, CHUNK)):
        yield first, chunk
        first += len(chunk)


def is_filled(line: Line) -> bool:
    """Whether any cell holds more than spaces."""
    return any(cell.strip() for cell in line[1])


def names_all(line: Line, columns: Collection[str]) -> bool:
    """Whether `columns` are known, and all stand in this line."""
    return bool(columns) and set(map(normalized, columns)) <= set(map(normalized, line[1]))


def header_index(preview: Sequence[Line], columns: Collection[str]) -> int:
    """The first line that names all `columns`, or else the first that is no title.

    A title is set off by a blank line, or ends in a colon, or is at most half as wide as the table.
    """
    for index, line in enumerate(preview):
        if names_all(line, columns):
            return index
    filled = [[i for i, cell in enumerate(cells) if cell.strip()] for _, cells in preview]
    margin = min(indices[0] for indices in filled)
    widths = [indices[-1] + 1 - margin for indices in filled]
    usual = max(statistics.multimode(widths))
    first_full = next(index for index, width in enumerate(widths) if width >= usual)
    for index, (number, cells) in enumerate(preview[:-1]):
        set_off = preview[first_full][0] - number > first_full - index and index < first_full
        is_caption = cells[filled[index][0]].rstrip().endswith(":") and len(filled[index]) <= 2
        if 2 * widths[index] > usual and not (set_off or (is_caption and index < 3)):
            return index
    return first_full


def records(
    lines: Iterable[Line], columns: Collection[str], *, pad: bool
) -> Iterator[dict[Any, str]]:
    """The rows below the header, without blank lines and repeats of the header.

    With `pad`, a line may end early, as a spreadsheet's do.
    """
    ahead, lines = tee(lines)
    preview = list(islice(filter(is_filled, ahead), PREVIEW))
    if not preview:
        return
    del ahead  # or it would keep every later line
    start, header = preview[header_index(preview, columns)]
    header = [cell.strip() for cell in header]
    named = {i: name for i, name in enumerate(header) if name}
    _check_header(named, [cells for number, cells in preview if number > start], columns)
    width, spilled, rows = max(named) + 1, [], 0
    for number, cells in lines:
        empty_text = cells == [""] and len(header) == 1 and not pad  # written as a pair of quotes
        if number <= start or not (empty_text or is_filled((number, cells))):
            continue
        if not pad and (len(cells) < width or is_filled((number, cells[len(header) :]))):
            raise ValueError(
                f"line {number} has {len(cells)} cells, and the header {width}: {header[:width]}. "
                "Put quotation marks around a text that holds the separator, and remove any line "
                "that is no row"
            )
        cells = cells + [""] * (width + 1 - len(cells))
        if len(named) == 1 or any(cells[i].strip() != name for i, name in named.items()):
            rows += 1
            if cells[width].strip():
                spilled.append(number)
            yield {named.get(i, Nameless(i)): x for i, x in enumerate(cells) if i in named or x}
    if 0 < len(spilled) < rows:
        raise ValueError(
            f"line {spilled[0]} has text beyond the last column, {header[width - 1]!r}. If a text "
            "ran over its cell, put quotation marks around it; if not, give that column a name"
        )


def _check_header(named: dict[int, str], body: list[list[str]], columns: Collection[str]) -> None:
    names = list(named.values())
    if len(set(names)) < len(names):
        is_a_row = any(cells[i : i + 1] == [name] for cells in body for i, name in named.items())
        cause = "it has no header, and its first row" if is_a_row else "the header"
        raise ValueError(f"{cause} {names} names a column twice. Give each a name of its own")
    if columns and not body and not names_all((0, names), columns):
        raise ValueError(
            f"it has no header: its only line does not name {list(columns)}. Put a line of column "
            "names above the rows"
        )
