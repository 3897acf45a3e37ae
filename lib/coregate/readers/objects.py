"""JSON and JSON Lines. Either may stand under the other's name."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any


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
            raise ValueError("each row must be a JSON object")
        yield row


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1} is not JSON ({error.msg})"
        ) from error


def _rows_of(document: Any) -> list[Any]:
    """A list of rows, the same under one key, a mapping of columns, or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    tables = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) > 1:
        raise ValueError(f"it holds several lists of rows, among {list(document)}; keep one")
    if tables:
        return tables[0]
    if values and all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        values = [[column[key] for key in values[0]] for column in values]  # as pandas writes them
    if values and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]
