"""Any accepted form of `rows` as dicts, and checked access to their texts and labels."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from coregate.tables import Table
from coregate.tables.grid import CHUNK, check_length
from coregate.utils.checks import alike, whole_characters

Row = Mapping[str, Any]
Rows: TypeAlias = Iterable[Row] | Iterable[str] | pd.DataFrame | str | os.PathLike[str]


def source(rows: Rows, columns: Collection[str] = ()) -> Iterable[Row]:
    """`rows` as dicts that can be gone through many times, without a copy of them all.

    `columns` are some that a file is known to have. If there is just one, plain texts are rows too.
    """
    if isinstance(rows, str | os.PathLike):
        return Table(rows, columns)
    if isinstance(rows, Table):
        return rows
    if isinstance(rows, pd.DataFrame):
        return _FrameRows(rows)
    if hasattr(rows, "with_format") and not isinstance(rows, Mapping):  # a datasets.Dataset
        return rows.with_format(None)
    if isinstance(rows, Iterable) and not isinstance(rows, Mapping):
        listed: list[Any] = list(rows)
        if all(isinstance(row, Mapping) for row in listed):
            return listed
        if all(isinstance(row, str) or is_missing(row) for row in listed):
            if len(columns) == 1:
                return [dict.fromkeys(columns, text) for text in listed]
            if columns:
                raise ValueError(
                    f"Plain texts can fill one column, and the template reads {list(columns)}. "
                    "Give a list of dicts, or a DataFrame."
                )
    raise ValueError(
        "rows must be a list of dicts, a DataFrame, a datasets.Dataset or the path of a table. "
        "Put a single row in a list; for some rows of a Dataset, use its select method."
    )


def is_missing(value: Any) -> bool:
    """Whether `value` is None, NaN or one of pandas' marks for a gap."""
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))


def single(value: Any) -> Any:
    """The one item of a list that holds just one, as labelling tools export a label."""
    is_one = isinstance(value, list | tuple | np.ndarray) and len(value) == 1
    return value[0] if is_one else value


def holds_labels(rows: Any) -> bool:
    """Whether this is a plain sequence of values, such as scikit-learn's `y`, and not rows."""
    is_sequence = isinstance(rows, list | tuple | np.ndarray | pd.Series)
    return is_sequence and len(rows) > 0 and all(map(pd.api.types.is_scalar, rows))


def checked_weights(weights: ArrayLike, rows: int) -> list[float]:
    """One finite weight of at least zero for each row."""
    given = np.asarray(weights, float)
    usable = np.isfinite(given).all() and (given >= 0).all() and given.any()
    if given.shape != (rows,) or not usable:
        raise ValueError(f"weights must be {rows} finite numbers, none negative and not all zero.")
    return given.tolist()


def as_rows(rows: Rows, columns: Collection[str] = ()) -> list[Row]:
    """Turn a list of dicts, a DataFrame, a Dataset or the path of a table into a list of dicts."""
    return list(source(rows, columns))


def texts(rows: Sequence[Row], column: str, first: int = 0) -> list[str]:
    """One column as stripped text. Errors count the rows from `first`."""
    cells = values(rows, column, "the template", first)
    return [whole_characters(str(value)).strip() for value in cells]


def class_indices(rows: Sequence[Row], column: str, labels: Sequence[Any]) -> list[int]:
    """Each row's position in `labels`. A text file's "1" matches the label 1, and " Yes" "yes"."""
    index = {str(label): i for i, label in enumerate(labels)}
    index |= {label: i for i, label in enumerate(labels)}
    indices = []
    for number, value in enumerate(values(rows, column, "label_column")):
        position = index.get(value, index.get(str(value)))
        if position is None:
            meant = alike(value, labels)
            if len(meant) > 1:
                raise ValueError(
                    f"Row {number} has the label {value!r}, which may mean any of {meant}. "
                    "Spell it as one of them."
                )
            if not meant:
                raise ValueError(
                    f"Row {number} has the label {value!r}, but label_words covers only "
                    f"{list(labels)}. Give that label a word, or drop its rows."
                )
            position = index[value] = index[meant[0]]
        indices.append(position)
    return indices


def values(rows: Sequence[Row], column: str, asked_by: str, first: int = 0) -> list[Any]:
    """One column, under its own name or one that differs in case and spaces."""
    cells = []
    for number, row in enumerate(rows, first):
        names = [column] if column in row else alike(column, row)
        if len(names) != 1:
            raise ValueError(
                f"Row {number} has no column {column!r}, which {asked_by} names. "
                f"Its columns are {[str(name)[:40] for name in row]}; correct {asked_by}, rename "
                "the column, or add a header if the file has none."
            )
        value = single(row[names[0]])
        if isinstance(value, str):
            check_length(len(value), f"Row {number}'s {column!r}")
        elif not pd.api.types.is_scalar(value) or pd.isna(value):
            raise ValueError(
                f"Row {number} holds {value!r} in column {column!r}, where one value is needed. "
                "Fill it in, or drop the row."
            )
        cells.append(value)
    return cells


@dataclass(frozen=True)
class _FrameRows:
    frame: pd.DataFrame

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self.frame), CHUNK):
            yield from self.frame.iloc[start : start + CHUNK].to_dict("records")
