"""Contenders scored on the same rows: their table, the one that is chosen, and what can be said."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from coregate.own_data.columns import Labelled
from coregate.own_data.holdout import Fold
from coregate.report.intervals import Estimate, estimate, percentage, wilson
from coregate.utils.metrics import classification_metrics

MAJORITY = "majority class"
_WIDE = 10  # points: a gain whose interval reaches this high has not been ruled out


class Trial:
    """Collects each contender's predictions for every fold. Add the simplest contender first."""

    def __init__(self, data: Labelled, folds: Sequence[Fold]) -> None:
        self.data = data
        self.test = pd.concat([fold.test for fold in folds]).sort_index()
        self.truth = self.test[data.label_column]
        self._folds = [self.test.index.isin(fold.test.index) for fold in folds]
        self.histories: dict[str, list[list[dict[str, Any]]]] = defaultdict(list)
        self._predicted: dict[str, dict[int, list[pd.DataFrame]]] = defaultdict(dict)
        self._dev: dict[str, dict[int, float]] = defaultdict(dict)

    def add(self, name: str, model: Any, fold: Fold, seed: int = 0) -> None:
        """Score a model that has learned from `fold.train` alone."""
        labels = self.data.labels
        probabilities = model.predict_proba(fold.test).reindex(columns=labels, fill_value=0)
        if name == MAJORITY:  # the same for every fold, whose own majority is the others' minority
            commonest = self.data.rows[self.data.label_column].mode()[0]
            probabilities[:] = [[float(label == commonest) for label in labels]] * len(fold.test)
        self._predicted[name].setdefault(seed, []).append(probabilities)
        if fold.dev is not None:
            right = model.predict(fold.dev) == fold.dev[self.data.label_column]
            self._dev[name][seed] = 100 * right.mean()
        history = getattr(model, "history", None)
        if history:
            self.histories[name].append(history)

    def best(self, among: Sequence[str] | None = None, rows: Any = slice(None)) -> str:
        """The most accurate on the dev rows, or else across the folds. A tie goes to the first."""

        def merit(name: str) -> float:
            by_seed = list(self._dev[name].values()) or self._right(name)[:, rows]
            return round(float(np.mean(by_seed)), 6)

        return max(among or self._predicted, key=merit)

    def honest_accuracy(self) -> Estimate:
        """The accuracy to expect of `best()`, from rows that had no part in choosing it.

        Under cross-validation, each fold is scored by the contender that wins on the other folds.
        """
        right = np.zeros((1, len(self.test)))
        for in_fold in self._folds:
            name = self.best(rows=~in_fold)
            seed = list(self._predicted[name]).index(self.best_seed(name))
            right[0, in_fold] = self._right(name)[seed, in_fold]
        return _accuracy(right)

    def best_seed(self, name: str) -> int:
        """The seed that did best on the dev rows or, without any, the first."""
        return max(self._predicted[name], key=lambda seed: self._dev[name].get(seed, 0))

    def probabilities(self, name: str, seed: int | None = None) -> pd.DataFrame:
        """Each test row's probabilities, by default under the best seed."""
        by_fold = self._predicted[name][self.best_seed(name) if seed is None else seed]
        return pd.concat(by_fold).sort_index()

    def accuracy(self, name: str) -> Estimate:
        """One contender's accuracy. The highest of several is a little optimistic."""
        return _accuracy(self._right(name))

    def gain(self, name: str, over: str) -> Estimate:
        """One contender's accuracy minus another's, paired by row and by seed."""
        differences = self._right(name) - self._right(over)
        paired = estimate(differences)
        # Agresti and Min's interval for paired proportions covers the rows, and is never a point.
        rows = len(self.test)
        wins, losses = (differences > 0).mean(0).sum(), (differences < 0).mean(0).sum()
        centre = (wins - losses) / (rows + 2)
        half = 1.96 * math.sqrt((wins + losses + 1) / (rows + 2) - centre**2) / math.sqrt(rows + 2)
        low = np.fmin(paired.low, min(100 * (centre - half), paired.mean))
        high = np.fmax(paired.high, max(100 * (centre + half), paired.mean))
        return replace(paired, low=float(low), high=float(high)).within(-100, 100)

    def table(self) -> pd.DataFrame:
        """One row for each contender, in percent. Two labels also get `f1` and `auc`."""
        return pd.DataFrame([self._row(name) for name in self._predicted], dtype=object)

    def findings(self, chosen: str | None = None) -> list[str]:
        """Which contender to use and how good it is, in lines of Markdown.

        `chosen` is one that was named beforehand, to be described whether or not it won.
        """
        name, chance = chosen or self.best(), self.accuracy(MAJORITY).mean
        ours = self.accuracy(chosen) if chosen else self.honest_accuracy()
        lines = [
            f"- **{'Kept' if chosen else 'Recommended'}: {name}.** Expect it to get "
            f"**{ours:.1f}%** of new rows right, where always giving the commonest label gets "
            f"{chance:.1f}%. That score is from {len(self.test):,} rows that neither trained nor "
            "chose the model that labelled them."
        ]
        if ours.low <= chance and ours.high >= chance + _WIDE:
            lines.append(
                "- **There are too few rows to tell** whether it does better than the commonest "
                "label. Label more rows."
            )
        elif ours.low <= chance:
            lines.append(
                "- **It does no better than the commonest label.** Try more steps, other label "
                "words, or a larger `model`."
            )
        return lines

    def _right(self, name: str) -> np.ndarray:
        """(seeds, rows): 100 where the prediction is right, and else 0."""
        by_seed = (self.probabilities(name, seed) for seed in self._predicted[name])
        return 100.0 * np.stack([p.idxmax(axis="columns") == self.truth for p in by_seed])

    def _row(self, name: str) -> dict[str, Any]:
        from sklearn.metrics import roc_auc_score  # slow to import

        labels = sorted(self.data.labels, key=lambda label: label == self.data.positive_label)
        truth = self.truth.map(labels.index).to_numpy()
        by_seed: list[dict[str, float]] = []
        for seed in self._predicted[name]:
            probabilities = self.probabilities(name, seed)
            predicted = probabilities.idxmax(axis="columns").map(labels.index).to_numpy()
            metrics = classification_metrics(predicted, truth, len(labels))
            by_seed.append({key: metrics[key] for key in ("macro_f1", "f1") if key in metrics})
            if len(labels) == 2:
                by_seed[-1]["auc"] = 100 * roc_auc_score(truth, probabilities[labels[1]])
            by_seed[-1]["collapsed"] = len(set(predicted)) == 1
        scores = pd.DataFrame(by_seed)
        row = {"arm": name, "test_accuracy": self.accuracy(name)}
        row |= scores.drop(columns="collapsed").mean().to_dict()
        dev = np.mean(list(self._dev[name].values()) or [math.nan])
        return row | {"dev_accuracy": dev, "collapsed": int(scores["collapsed"].sum())}


def _accuracy(right: np.ndarray) -> Estimate:
    """With one seed, the interval is Wilson's, and covers the rows alone."""
    return percentage(right) if len(right) > 1 else wilson(int(np.count_nonzero(right)), right.size)
