"""Which columns hold the texts and which the labels, and the rows with those alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from coregate.data.rows import Row, Rows, as_rows, single
from coregate.tables.writing import MOST_LABELS
from coregate.utils.checks import UNSPACED, alike, normalized, tidy

_LABEL_NAMES = {"label", "labels", "class", "category", "target", "y", "gold_label"}
_PARTS = {"train", "training", "dev", "val", "valid", "validation", "eval", "test", "testing"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_NEGATIVE = re.compile(r"(0|-1|n|false|neg|negative)$|(no|not|non)([\W_]|$)")


@dataclass(frozen=True, eq=False)
class Labelled:
    """Rows of stripped texts and one label, which has one spelling throughout."""

    rows: pd.DataFrame  # indexed by their place in the table, from 0
    text_columns: list[str]
    label_column: str
    notes: list[str]  # what was left out or respelled

    @property
    def labels(self) -> list[str]:
        """The labels: numbers by their value, then words in alphabetical order."""

        def order(label: str) -> tuple[float, str]:
            return float(label) if _NUMBER.fullmatch(label) else float("inf"), normalized(label)

        return sorted(set(self.rows[self.label_column]), key=order)

    @property
    def negative_label(self) -> str | None:
        """Of two labels, the one whose name says no, such as "0" or "not_duplicate"."""
        negatives = [label for label in self.labels if _NEGATIVE.match(normalized(label))]
        return negatives[0] if len(self.labels) == 2 and len(negatives) == 1 else None

    @property
    def positive_label(self) -> str | None:
        """Of two labels, the one whose F1 is reported: not the negative one, or else the rarer."""
        labels = self.labels
        if len(labels) != 2:
            return None
        other = self.negative_label or self.rows[self.label_column].mode()[0]
        return next(label for label in labels if label != other)


def labelled(
    rows: Rows, text_columns: Sequence[str] | None = None, label_column: str | None = None
) -> Labelled:
    """Find the columns that are not named, and keep the rows that have a text and a label.

    Where more than one column could be meant, ValueError lists them.
    """
    listed = as_rows(rows, [*(text_columns or ()), *filter(None, [label_column])])
    if not listed:
        raise ValueError("The table has no rows.")
    cells = _cells(listed)
    for name, feature in (getattr(rows, "features", None) or {}).items():
        classes = getattr(feature, "names", None)
        if classes:  # a Dataset's ClassLabel, where -1 is none
            cells[name] = [None if x is None or x < 0 else classes[x] for x in cells[name]]
    table = pd.DataFrame({name: list(map(_text, values)) for name, values in cells.items()})

    try:
        texts, label = _columns(table, text_columns, label_column)
    except ValueError as error:
        nested = [name for name in cells if isinstance(cells[name][0], Mapping)]
        if nested:
            raise ValueError(
                f"The values in {nested} are nested, as a labelling tool exports them. Export the "
                f"table as CSV, with a column for each text and one for the label. {error}"
            ) from None
        raise
    _check_single_values(cells, texts, label)

    notes: list[str] = []
    table[label] = _one_spelling(table[label], notes)
    whole = (table[label] != "") & (table[texts] != "").any(axis="columns")
    if not whole.all():
        notes.append(f"Left out for lack of a text or a label: {sum(~whole)} of {len(whole)} rows.")
    table = table.loc[whole, [*texts, label]]
    count = table[label].nunique()
    if not 2 <= count <= MOST_LABELS:
        raise ValueError(
            f"The rows with a text have {count} different labels in {label!r}, and a classifier "
            f"takes from 2 to {MOST_LABELS}. Check label_column and text_columns."
        )
    return Labelled(table, texts, label, notes)


def _columns(
    table: pd.DataFrame, text_columns: Sequence[Any] | None, label_column: Any
) -> tuple[list[str], str]:
    _check_header(table, label_column)
    texts = [_named(name, list(table), "text_columns") for name in text_columns or ()]
    if label_column is None:
        label = _find_label(table.drop(columns=texts))
    else:
        label = _named(label_column, list(table), "label_column")
    if label in texts:
        raise ValueError(f"The column {label!r} cannot be both a text and the label.")
    return texts or _find_texts(table.drop(columns=label), table[label]), label


def _check_header(table: pd.DataFrame, label_column: Any) -> None:
    """A first row that was taken for the header shows in its label, which other rows have too."""
    if label_column is not None and alike(label_column, list(table)):
        return
    for name in table:
        is_numbered = name == str(table.columns.get_loc(name)) and "0" in table  # as by pandas
        if (table[name] == name).any() and not is_numbered:
            raise ValueError(
                f"The table seems to have no header: {str(name)[:40]!r} heads one of its "
                f"{table.shape[1]} columns and is also a value in it. Add a line of column names, "
                "or confirm this one with label_column."
            )


def _check_single_values(cells: dict[str, list[Any]], texts: Sequence[str], label: str) -> None:
    for name in (label, *texts):
        for number, value in enumerate(cells[name]):
            if pd.api.types.is_list_like(value) and len(value):
                what = "several labels" if name == label else "several texts"
                raise ValueError(
                    f"Row {number} has {what} in {name!r}: {str(value)[:80]}. A classifier takes "
                    "one value for each row and column."
                )


def _cells(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Each column's values. A later row may spell its name in another case or with other spaces."""
    names = {name: str(name) for name in rows[0]}
    for name in dict.fromkeys(name for row in rows for name in row):
        names.setdefault(name, next(iter(alike(name, names.values())), str(name)))
    renamed = [{names[name]: single(value) for name, value in row.items()} for row in rows]
    return {name: [row.get(name) for row in renamed] for name in names.values()}


def _text(value: Any) -> str:
    return str(value).strip() if pd.api.types.is_scalar(value) and pd.notna(value) else ""


def _named(name: str, names: Sequence[str], parameter: str) -> str:
    matches = [name] if name in names else alike(name, names)
    if len(matches) != 1:
        raise ValueError(f"{parameter} names {name!r}, but the table's columns are {names}.")
    return matches[0]


def _find_label(table: pd.DataFrame) -> str:
    """The column called so, or else the only one with a few short values that repeat."""

    def could_be(column: pd.Series) -> bool:
        filled = column[column != ""].map(normalized)
        few = 2 <= filled.nunique() <= min(MOST_LABELS, len(filled) / 3)
        return few and filled.str.len().mean() <= 40 and not set(filled) <= _PARTS

    candidates = [name for name in table if normalized(name) in _LABEL_NAMES]
    candidates = [name for name in candidates if normalized(name) == "label"] or candidates
    candidates = candidates or [name for name in table if could_be(table[name])]
    if len(candidates) != 1:
        cause = _could_hold(candidates, table)
        raise ValueError(f"{cause} the labels. Name the column with label_column.")
    return candidates[0]


def _find_texts(table: pd.DataFrame, labels: pd.Series) -> list[str]:
    """The one column whose cells are mostly several words, or the two that are mostly sentences."""

    def mostly(name: str, pattern: str) -> bool:
        return table[name].head(2000).astype(object).str.contains(pattern).mean() >= 0.5

    candidates = [
        name
        for name in table
        if mostly(name, rf"[^\W\d]{{2}}.{{0,200}}\s|{UNSPACED}{{2}}")
        and not mostly(name, r"^.{0,30}\d:\d\d.{0,20}$")  # a date and time
        and table[name].groupby(labels).nunique().max() > 1  # not the label by another name
        and table[name].nunique() > min(len(table) / 20, MOST_LABELS)
    ]
    sentences = [name for name in candidates if mostly(name, rf"\s\S{{1,99}}\s|{UNSPACED}{{5}}")]
    if len(candidates) != 1 and not len(candidates) == len(sentences) == 2:
        cause = _could_hold(candidates, table)
        raise ValueError(f"{cause} the texts. Name the columns with text_columns.")
    return candidates


def _could_hold(candidates: list[str], table: pd.DataFrame) -> str:
    if candidates:
        return f"Any of {candidates} could hold"
    return f"None of {list(table)} seems to hold"


def _one_spelling(labels: pd.Series, notes: list[str]) -> pd.Series:
    """Labels that differ only in case or spaces take their commonest spelling."""
    tidied = labels.map(tidy)
    usual: dict[str, str] = {}
    for spelling, _ in Counter(tidied).most_common():
        if usual.setdefault(normalized(spelling), spelling) != spelling:
            notes.append(f"The label {spelling!r} is read as {usual[normalized(spelling)]!r}.")
    return tidied.map(lambda label: usual[normalized(label)])
