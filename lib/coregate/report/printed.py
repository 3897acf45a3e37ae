"""The numbers that the papers print, as data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from coregate.checks import one_of

_FOLDER = Path(__file__).parent / "papers"


def published(table: str) -> pd.DataFrame:
    """One printed table, such as "core_table1" or "igate_table2", with one value in each row."""
    one_of("table", table, sorted(path.stem for path in _FOLDER.glob("*.csv")))
    return pd.read_csv(_FOLDER / f"{table}.csv")


def printed_arms(
    arms: Mapping[str, Any], *tables: str, column: str | None = None, **same: Any
) -> pd.DataFrame:
    """Printed scores as `compare` takes them: each under the name of the arm that it belongs to.

    `arms` gives each arm's settings, which must all be columns of the tables. With `column`, it
    maps that column's values to arms' names instead. `same` adds columns that every row shares.
    """
    rows = pd.concat(map(published, tables), ignore_index=True)
    if "statistic" in rows:
        rows = rows[rows["statistic"] == "mean"]
    if column:
        names = rows.pop(column).map(dict(arms))
    else:
        names = pd.Series(None, rows.index, dtype=object)
        for name, settings in arms.items():
            if settings.keys() <= set(rows):
                names[(rows[list(settings)] == pd.Series(settings)).all(axis="columns")] = name
    rows = rows.rename(columns={"model": "paper_model", "method": "prompt"}).assign(
        arm=names, **same
    )
    return rows.filter(["paper_model", "task", "prompt", "arm", "value"]).dropna(subset="arm")
