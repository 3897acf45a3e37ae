"""Lines of cells, from a text file or a spreadsheet: which is the header, and which are rows."""

import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice, tee

from coregate.spelling import fold

Line = tuple[int, list[str]]  # its number in the file, and its cells
Warn = Callable[[str], None]  # tells the user of a doubt about the file
PREVIEW = 60  # the lines that decide where the header is


def is_filled(line: Line) -> bool:
    """Whether any cell holds more than spaces."""
    return any(cell.strip() for cell in line[1])


def names_all(line: Line, columns: Collection[str]) -> bool:
    """Whether `columns` are known, and all stand in this line."""
    return bool(columns) and set(map(fold, columns)) <= set(map(fold, line[1]))


def header_index(preview: Sequence[Line], columns: Collection[str]) -> int:
    """The first line that names all `columns`, or a label column, or else that is no title.

    A title is narrower than the table: at most half as wide, or set off by a blank line.
    """
    for index, line in enumerate(preview):
        if names_all(line, columns):
            return index
    labelled = [i for i, line in enumerate(preview) if names_all(line, ["label"]) and line[1][1:]]
    if len(labelled) == 1 and labelled[0] <= 3:  # most tables have it, and hardly any title
        return labelled[0]
    filled = [[i for i, cell in enumerate(cells) if cell.strip()] for _, cells in preview]
    margin = min(indices[0] for indices in filled)
    widths = [indices[-1] + 1 - margin for indices in filled]
    usual = max(statistics.multimode(widths))
    first_full = next(index for index, width in enumerate(widths) if width >= usual)
    for index in range(first_full):
        set_off = preview[first_full][0] - preview[index][0] > first_full - index
        if not set_off and 2 * widths[index] > usual:
            return index
    return first_full


def records(
    lines: Iterable[Line], columns: Collection[str], warn: Warn, *, pad: bool
) -> Iterator[dict[str, str]]:
    """The rows below the header. Blank lines, a repeated header and nameless columns are left out.

    With `pad`, a line may end early, as a spreadsheet's do.
    """
    ahead, lines = tee(lines)
    if not (preview := list(islice(filter(is_filled, ahead), PREVIEW))):
        return
    del ahead  # or it would keep every later line
    start, header = preview[header_index(preview, columns)]
    header = [cell.strip() for cell in header]
    named = {i: name for i, name in enumerate(header) if name}
    if len(set(named.values())) < len(named):
        raise ValueError(f"the header {header} names a column twice")
    width, nameless, has_rows = max(named) + 1, [], False
    for number, cells in lines:
        empty_text = cells == [""] and len(header) == 1 and not pad  # written as a pair of quotes
        if number <= start or not (empty_text or is_filled((number, cells))):
            continue
        if pad:
            cells = cells + [""] * (width - len(cells))
        elif len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"line {number} has {len(cells)} cells, and the header {width}: {header[:width]}. "
                "Put quotation marks around a text that holds the separator, and remove any line "
                "that is no row"
            )
        if len(named) == 1 or any(cells[i].strip() != name for i, name in named.items()):
            has_rows = True
            lost = [c for i, c in enumerate(cells) if i not in named and c.strip()]
            if lost and not (0 not in named and lost == cells[:1] and lost[0].isdecimal()):
                nameless.append(number)  # unless it is a row number, as pandas writes one
            yield {name: cells[i] for i, name in named.items()}
    if columns and not has_rows and not names_all((start, header), columns):
        raise ValueError(
            f"it has no header: its only line does not name {list(columns)}. Put a line of column "
            "names above the rows"
        )
    if nameless:
        warn(
            f"line {nameless[0]} has text in a column without a name, which is left out "
            f"({len(nameless):,} such in all). If a text ran over its cell, put quotation marks "
            "around it; to keep the column, name it in the header"
        )
