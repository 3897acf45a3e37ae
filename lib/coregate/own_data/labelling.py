"""Writing a table again with a model's prediction beside each row."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from coregate.data.rows import in_chunks
from coregate.export.tables import check_target, write_chunks
from coregate.readers.tables import Table

if TYPE_CHECKING:
    from coregate.classifier import PromptClassifier
    from coregate.own_data.simple import SimpleClassifier


def label_table(
    model: "PromptClassifier | SimpleClassifier", table: Table, output: str | os.PathLike[str]
) -> int:
    """Write `table` to `output` with the prediction and each label's probability. Returns the rows.

    The table's own columns stay as they are, with a workbook's numbers and dates as such. Only the
    predictions are held in memory, unless the output is Parquet or JSON.
    """
    path = Path(output).expanduser()
    if path.resolve() == table.path.resolve():
        raise ValueError(f"{path} is the table to be labelled; write the predictions to another.")
    columns: dict[str, None] = {}
    for first, rows in in_chunks(table):  # so that nothing fails after the scoring
        check_target(path, frame := pd.DataFrame(rows, dtype=object), rows_before=first)
        columns |= dict.fromkeys(frame)
    if not columns:
        raise ValueError(f"{table.path} has no rows to label.")

    found = model.predict_proba(table)
    added = found.round(6).add_prefix("probability of ")
    added.insert(0, "prediction", found.idxmax(axis="columns"))
    while added.columns.isin(columns).any():
        added = added.add_prefix("new ")

    def chunks() -> Iterator[pd.DataFrame]:
        for first, rows in in_chunks(table.typed() if path.suffix.lower() == ".xlsx" else table):
            index = range(first, first + len(rows))
            yield pd.DataFrame(rows, index, list(columns), dtype=object).join(added)

    write_chunks(chunks(), path)
    return len(found)
