"""The numbers that the papers print, as data."""

from pathlib import Path

import pandas as pd

from coregate.checks import one_of

_FOLDER = Path(__file__).parent / "papers"


def published(table: str) -> pd.DataFrame:
    """One printed table, such as "core_table1" or "igate_table2", with one value in each row."""
    one_of("table", table, sorted(path.stem for path in _FOLDER.glob("*.csv")))
    return pd.read_csv(_FOLDER / f"{table}.csv")
