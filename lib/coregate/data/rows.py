"""Any accepted form of `rows` as a list of dicts, and checked access to its texts and labels."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from datasets import Dataset

from coregate.readers.tables import read_table

Row = Mapping[str, Any]
Rows: TypeAlias = Iterable[Row] | pd.DataFrame | Dataset | str | os.PathLike[str]


def as_rows(rows: Rows) -> list[Row]:
    """Turn a list of dicts, a DataFrame, a Dataset or the path of a table into a list of dicts."""
    if isinstance(rows, str | os.PathLike):
        return list(read_table(Path(rows)))
    if isinstance(rows, pd.DataFrame):
        return rows.to_dict("records")
    if isinstance(rows, Dataset):
        return rows.to_list()
    if isinstance(rows, Iterable) and not isinstance(rows, Mapping):
        listed: list[Any] = list(rows)
        if all(isinstance(row, Mapping) for row in listed):
            return listed
    raise ValueError(
        "rows must be a list of dicts, a DataFrame, a datasets.Dataset or the path of a table. "
        "Put a single row in a list; for some rows of a Dataset, use its select method."
    )


def texts(rows: Sequence[Row], column: str) -> list[str]:
    """One column as stripped text."""
    return [str(value).strip() for value in _values(rows, column, "the template")]


def class_indices(rows: Sequence[Row], column: str, labels: Sequence[Any]) -> list[int]:
    """Each row's position in `labels`. A text file's "1" matches the label 1."""
    index = {str(label): i for i, label in enumerate(labels)}
    index |= {label: i for i, label in enumerate(labels)}
    indices = []
    for number, value in enumerate(_values(rows, column, "label_column")):
        found = index.get(value, index.get(str(value)))
        if found is None:
            raise ValueError(
                f"Row {number} has the label {value!r}, but label_words covers only "
                f"{list(labels)}. Give that label a word, or drop its rows."
            )
        indices.append(found)
    return indices


def _values(rows: Sequence[Row], column: str, asked_by: str) -> list[Any]:
    values = []
    for number, row in enumerate(rows):
        if column not in row:
            raise ValueError(
                f"Row {number} has no column {column!r}, which {asked_by} names. "
                f"Its columns are {list(row)}; correct {asked_by} or rename the column."
            )
        value = row[column]
        if not isinstance(value, str) and (not pd.api.types.is_scalar(value) or pd.isna(value)):
            raise ValueError(
                f"Row {number} holds {value!r} in column {column!r}, where one value is needed. "
                "Fill it in, or drop the row."
            )
        values.append(value)
    return values
