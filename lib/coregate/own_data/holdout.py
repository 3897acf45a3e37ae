"""Rows to learn from and rows to be scored on, with no text or near-duplicate on both sides."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from coregate.own_data.columns import Labelled
from coregate.utils.checks import normalized, number_within, whole_number, words_of

_ALIKE = 0.8  # the cosine of two rows' TF-IDF weights from which they are near-duplicates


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

    All of a set of duplicates stay in training, or one is held out and the others are dropped.
    """
    share, most = number_within("The held-out share", share, 0.01, 0.45), whole_number("most", most)
    rng = np.random.default_rng(seed)
    sets, scorable = _duplicate_sets(data, rng, wanted=2 * most)
    share = min(share, most / sets.nunique())
    held: dict[str, list[int]] = {"dev": [], "test": []}
    for name in data.labels:
        indices = rng.permutation(scorable.index[scorable[data.label_column] == name])
        texts = sets[data.rows[data.label_column] == name].nunique()
        count = min(max(1, round(share * texts)), (len(indices) - 1) // 2)
        held["dev"] += list(indices[:count])
        held["test"] += list(indices[count : 2 * count])
    train = data.rows[~sets.isin(sets[held["dev"] + held["test"]])]
    return {"train": train} | {part: data.rows.loc[sorted(rows)] for part, rows in held.items()}


def cross_validation(data: Labelled, folds: int = 4, seed: int = 0) -> list[Fold]:
    """Stratified folds in which every text is tested once. Duplicates stay in one fold."""
    from sklearn.model_selection import StratifiedKFold  # slow to import

    sets, scorable = _duplicate_sets(data, np.random.default_rng(seed), wanted=len(data.rows))
    labels = scorable[data.label_column]
    folds = min(whole_number("folds", folds, minimum=2), labels.value_counts().max())
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a rare label
        tests = [scorable.iloc[test] for _, test in splitter.split(scorable, labels)]
    return [Fold(data.rows[~sets.isin(sets[test.index])], None, test) for test in tests]


def _duplicate_sets(
    data: Labelled, rng: np.random.Generator, wanted: int
) -> tuple[pd.Series, pd.DataFrame]:
    """For each row a number that its duplicates share, and one row of each set to be scored.

    That row has the label that most rows of its very text have. In a large table, only a sample of
    a few times `wanted` texts is compared with all others, and only those can be scored.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    rows, labels = data.rows, data.rows[data.label_column]
    fields = [
        sorted(map(normalized, row), key=lambda x: (len(x), x))
        for row in rows[data.text_columns].to_numpy()
    ]
    same, distinct = pd.factorize(pd.Series(map(tuple, fields)))
    votes = rows.groupby([same, labels])[data.label_column].transform("size")
    winners = votes.reset_index(drop=True).groupby(same).idxmax().to_numpy()  # one for each text

    share = min(1, 3 * wanted / len(distinct))
    sample = _sample_by_label(labels.to_numpy()[winners], share, rng)
    tf_idf = TfidfVectorizer(analyzer=lambda text: words_of(text) or [text], binary=True)
    columns = [tf_idf.fit_transform(column) for column in zip(*distinct, strict=True)]
    vectors = sparse.hstack(columns, format="csr")  # the product of two is their cosines' sum
    groups = np.arange(len(distinct))
    for some in np.array_split(sample, len(sample) // 100 + 1):
        # The groups are merged at once, since all pairs of a form letter would fill the memory.
        these, those = (vectors[some] @ vectors.T >= _ALIKE * len(columns)).nonzero()
        ends = groups[some[these]], groups[those]
        graph = sparse.coo_array((np.ones(len(these)), ends), (len(distinct),) * 2)
        groups = sparse.csgraph.connected_components(graph, directed=False)[1][groups]

    one_of_each = sample[np.unique(groups[sample], return_index=True)[1]]
    scorable = rows.iloc[np.sort(winners[one_of_each])]
    counts = scorable[data.label_column].value_counts()
    for name in data.labels:
        count = counts.get(name, 0)
        if count < 3:
            raise ValueError(
                f"The label {name!r} has {count} different texts, and needs at least 3: one each "
                "for training, dev and test. Texts that are nearly the same count as one. Add "
                "rows, merge it with another label, or drop it."
            )
    return pd.Series(groups[same], rows.index), scorable


def _sample_by_label(labels: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Row numbers in a random order: `share` of each label's, and all of a rare one's."""
    order = pd.Series(rng.permutation(len(labels)))
    of_label = order.groupby(labels[order])
    return order[of_label.cumcount() < 50 + share * of_label.transform("size")].to_numpy()
