"""Which columns hold the texts and which the labels, and the rows with those alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from coregate.data.rows import Row, Rows, as_rows
from coregate.spelling import alike, fold, tidy

MOST_LABELS = 100
_LABEL_NAMES = {"label", "labels", "class", "category", "target", "y", "gold_label"}
_UNSPACED = "[\u0e00-\u0eff\u3040-\u9fff]"  # scripts that put no spaces between words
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
            return float(label) if _NUMBER.fullmatch(label) else float("inf"), fold(label)

        return sorted(set(self.rows[self.label_column]), key=order)

    @property
    def negative_label(self) -> str | None:
        """Of two labels, the one whose name says no, such as "0" or "not_duplicate"."""
        found = [label for label in self.labels if _NEGATIVE.match(fold(label))]
        return found[0] if len(self.labels) == 2 and len(found) == 1 else None

    @property
    def positive_label(self) -> str | None:
        """Of two labels, the one whose F1 is reported: not the negative one, or else the rarer."""
        if len(labels := self.labels) != 2:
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
    names = _column_names(listed)
    cells = _cells(listed, names)
    table = pd.DataFrame({name: list(map(_text, values)) for name, values in cells.items()})

    _check_header(table, label_column)
    texts = [_named(name, names, "text_columns") for name in text_columns or ()]
    if label_column:
        label = _named(label_column, names, "label_column")
    else:
        label = _find_label(table.drop(columns=texts))
    if label in texts:
        raise ValueError(f"The column {label!r} cannot be both a text and the label.")
    texts = texts or _find_texts(table.drop(columns=label), table[label])
    _check_single_values(cells, texts, label)

    notes: list[str] = []
    table[label] = _one_spelling(table[label], notes)
    whole = (table[label] != "") & (table[texts] != "").any(axis="columns")
    if not whole.all():
        notes.append(f"Left out for lack of a text or a label: {sum(~whole)} of {len(whole)} rows.")
    table = table.loc[whole, [*texts, label]]
    if not 2 <= (count := table[label].nunique()) <= MOST_LABELS:
        raise ValueError(
            f"The rows with a text have {count} different labels in {label!r}, and a classifier "
            f"takes from 2 to {MOST_LABELS}. Check label_column and text_columns."
        )
    return Labelled(table, texts, label, notes)


def _check_header(table: pd.DataFrame, label_column: str | None) -> None:
    """A first row that was taken for the header shows in its label, which other rows have too."""
    if label_column and alike(label_column, list(table)):
        return
    for name in table:
        if (table[name] == name).any():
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


def _column_names(rows: Sequence[Row]) -> list[str]:
    """The first row's, and any that a later row adds which is no respelling of those."""
    names = list(rows[0])
    seen = set(map(fold, names))
    for name in dict.fromkeys(name for row in rows for name in row):
        if fold(name) not in seen:
            names.append(name)
            seen.add(fold(name))
    return names


def _cells(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Any]]:
    """Each column's values, under whichever spelling of its name a row has."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(name for row in rows for name in row):
        spellings[fold(name)].append(name)

    def cell(row: Row, name: str, others: list[str]) -> Any:
        if name in row:
            return row[name]
        return next((row[other] for other in alike(name, filter(row.__contains__, others))), None)

    columns = {name: spellings[fold(name)] for name in names}
    return {name: [cell(row, name, others) for row in rows] for name, others in columns.items()}


def _text(value: Any) -> str:
    return str(value).strip() if pd.api.types.is_scalar(value) and pd.notna(value) else ""


def _named(name: str, names: Sequence[str], parameter: str) -> str:
    found = [name] if name in names else alike(name, names)
    if len(found) != 1:
        raise ValueError(f"{parameter} names {name!r}, but the table's columns are {names}.")
    return found[0]


def _find_label(table: pd.DataFrame) -> str:
    """The column called so, or else the only one with a few short values that repeat."""

    def could_be(column: pd.Series) -> bool:
        filled = column[column != ""].map(fold)
        few = 2 <= filled.nunique() <= min(MOST_LABELS, len(filled) / 3)
        return few and filled.str.len().mean() <= 40

    found = [name for name in table if fold(name) in _LABEL_NAMES]
    found = [name for name in found if fold(name) == "label"] or found
    found = found or [name for name in table if could_be(table[name])]
    if len(found) != 1:
        cause = f"Any of {found} could hold" if found else f"None of {list(table)} seems to hold"
        raise ValueError(f"{cause} the labels. Name the column with label_column.")
    return found[0]


def _find_texts(table: pd.DataFrame, labels: pd.Series) -> list[str]:
    """The one column whose cells are mostly several words, or the two that are mostly sentences."""

    def mostly(name: str, pattern: str) -> bool:
        return table[name].head(2000).astype(object).str.contains(pattern).mean() >= 0.5

    found = [
        name
        for name in table
        if mostly(name, rf"[^\W\d]{{2}}.{{0,200}}\s|{_UNSPACED}{{2}}")
        and not mostly(name, r"^.{0,30}\d:\d\d.{0,20}$")  # a date and time
        and table[name].groupby(labels).nunique().max() > 1  # not the label by another name
        and table[name].nunique() > min(len(table) / 20, MOST_LABELS)
    ]
    sentences = [name for name in found if mostly(name, rf"\s\S{{1,99}}\s|{_UNSPACED}{{5}}")]
    if len(found) != 1 and not len(found) == len(sentences) == 2:
        cause = f"Any of {found} could hold" if found else f"None of {list(table)} seems to hold"
        raise ValueError(f"{cause} the texts. Name the columns with text_columns.")
    return found


def _one_spelling(labels: pd.Series, notes: list[str]) -> pd.Series:
    """Labels that differ only in case or spaces take their commonest spelling."""
    tidied = labels.map(tidy)
    usual: dict[str, str] = {}
    for spelling, _ in Counter(tidied).most_common():
        if usual.setdefault(fold(spelling), spelling) != spelling:
            notes.append(f"The label {spelling!r} is read as {usual[fold(spelling)]!r}.")
    return tidied.map(lambda label: usual[fold(label)])
