"""A run's score as one number for each test row, whose mean is the score.

That is the form which the intervals need. F1 and AUC are not means, so they are linearized: each
row gets the score plus its own influence on it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import special, stats

from coregate.models.osgr import ratio_of_sums
from coregate.runs.record import Record
from coregate.utils.checks import one_of

METRICS = ("accuracy", "balanced_accuracy", "f1", "auc", "log_loss")
METRIC_NAMES = {"accuracy": "accuracy", "f1": "F1", "auc": "AUC", "log_loss": "log-loss"}
_OSGR_READINGS = ("ratio of sums", "mean of ratios")

# One of METRICS, or a function that gives a run's points on each test row.
Metric = str | Callable[[Record], np.ndarray]


def by_row(run: Record, metric: Metric) -> np.ndarray:
    """(rows,): percent for accuracy, F1 and AUC, and nats among the labels for log-loss."""
    if callable(metric):
        return np.asarray(metric(run), float)
    predicted, true = np.array(run.predictions), np.array(run.labels)
    match one_of("metric", metric, METRICS):
        case "accuracy":
            return 100.0 * (predicted == true)
        case "balanced_accuracy":  # the mean over the classes of each one's accuracy
            counts = np.bincount(true)
            return 100.0 * (predicted == true) * len(true) / counts[true] / np.count_nonzero(counts)
        case "f1":
            if "f1" not in run.metrics:
                raise ValueError(f"F1 needs two classes, and {run.data['name']} has more.")
            return 100 * _f1(predicted, true)
        case "auc":
            return 100 * _auc(run.scores, true)
    losses = -special.log_softmax(run.scores, axis=1)[np.arange(len(true)), true]
    # Where only rounded probabilities were stored, the mean is still known exactly.
    return losses if "scores" in run.probes else losses + run.metrics["log_loss"] - losses.mean()


def _f1(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    size = np.mean(predicted + true)
    if not size:
        return np.zeros(len(true))
    f1 = 2 * np.mean(predicted * true) / size
    return f1 + (2 * predicted * true - f1 * (predicted + true)) / size


def _auc(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Each class against the rest, averaged. A row's influence is DeLong's: the share of the other
    side's rows that it is ranked correctly against."""
    classes = np.unique(true)
    if len(classes) < 2:
        return np.full(len(true), np.nan)
    by_class = []
    for label in classes:
        log_odds = scores[:, label] - special.logsumexp(np.delete(scores, label, 1), axis=1)
        log_odds = log_odds.round(9)  # or ties would hang on the processor's last bit
        positive, ranks, correct = true == label, stats.rankdata(log_odds), np.empty(len(true))
        for side in (positive, ~positive):
            correct[side] = (ranks[side] - stats.rankdata(log_odds[side])) / np.sum(~side)
        correct[~positive] = 1 - correct[~positive]
        auc = correct[positive].mean()
        share = np.where(positive, positive.mean(), (~positive).mean())
        by_class.append(auc + (correct - auc) / share)
    return np.mean(by_class, axis=0)


def osgr(drops: Mapping[str, Sequence[float]], reading: str = "ratio of sums") -> float:
    """The one-step generalization ratio of a run's `probes["osgr"]`, by either of two readings."""
    validation, batch = np.array(drops["validation_drops"]), np.array(drops["batch_drops"])
    if one_of("reading", reading, _OSGR_READINGS) == "ratio of sums":
        return ratio_of_sums(validation, batch)
    return float((validation / batch).mean())


def osgr_by_row(run: Record) -> np.ndarray:
    """Each validation row's part in the ratio of sums, which is their mean: a `Metric`.

    In a record without `row_drops` all rows have the same part, so they add nothing to an interval.
    """
    drops = run.probes["osgr"]
    rows = drops.get("row_drops", [sum(drops["validation_drops"])] * len(run.labels))
    return np.divide(rows, sum(drops["batch_drops"]))
