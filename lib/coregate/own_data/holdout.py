"""Training, dev and test rows with the same mix of labels, and no text in two of them."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from coregate.checks import number_within, whole_number
from coregate.own_data.columns import Labelled
from coregate.spelling import fold

SMALL_TABLE = 300  # rows; a fifth of fewer would be too few to test on
FOLDS = 4


class Fold(NamedTuple):
    """Rows to learn from, rows to choose by if there are any, and rows to be scored on."""

    train: pd.DataFrame
    dev: pd.DataFrame | None
    test: pd.DataFrame


def hold_out(
    data: Labelled, share: float = 0.2, most: int = 1000, seed: int = 0
) -> dict[str, pd.DataFrame]:
    """The parts "train", "dev" and "test". Each of the last two takes `share` of every label's
    texts, up to about `most` rows in all, and at least one of each label.

    Rows are duplicates if their texts differ only in case, spaces or the order of the columns. All
    of a set stay in training, or one of it is held out and the others are dropped.
    """
    share, most = number_within("The held-out share", share, 0.01, 0.45), whole_number("most", most)
    rows, label = data.rows, data.label_column
    sets = _duplicate_sets(data)
    firsts = rows[~sets.duplicated()]
    share = min(share, most / len(firsts))

    rng = np.random.default_rng(seed)
    held: dict[str, list[int]] = {"dev": [], "test": []}
    for name in data.labels:
        indices = rng.permutation(firsts.index[firsts[label] == name])
        count = min(max(1, round(share * len(indices))), (len(indices) - 1) // 2)
        held["dev"] += list(indices[:count])
        held["test"] += list(indices[count : 2 * count])
    train = rows[~sets.isin(sets[held["dev"] + held["test"]])]
    return {"train": train} | {part: rows.loc[sorted(indices)] for part, indices in held.items()}


def cross_validation(data: Labelled, folds: int = FOLDS, seed: int = 0) -> list[Fold]:
    """Stratified folds in which every text is tested once. Duplicates stay in one fold."""
    from sklearn.model_selection import StratifiedKFold  # slow to import

    rows, sets = data.rows, _duplicate_sets(data)
    firsts = rows[~sets.duplicated()]
    folds = min(
        whole_number("folds", folds, minimum=2), firsts[data.label_column].value_counts().max()
    )
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a rare label
        tests = [firsts.iloc[test] for _, test in splitter.split(firsts, firsts[data.label_column])]
    return [Fold(rows[~sets.isin(sets[test.index])], None, test) for test in tests]


def _duplicate_sets(data: Labelled) -> pd.Series:
    """For each row, a number that its duplicates share. Each label must have three such sets."""
    rows = data.rows
    keys = ["\n".join(sorted(map(fold, texts))) for texts in rows[data.text_columns].to_numpy()]
    sets = pd.Series(pd.factorize(np.array(keys, object))[0], rows.index)
    counts = rows.loc[~sets.duplicated(), data.label_column].value_counts()
    for name in data.labels:
        if (count := counts.get(name, 0)) < 3:
            raise ValueError(
                f"The label {name!r} has {count} different texts, and needs at least 3: one "
                "each for training, dev and test. Add rows, merge it with another, or drop it."
            )
    return sets
