"""Scores in percent, computed from class indices alone, so that any record can be checked."""

from collections.abc import Sequence

import numpy as np


def classification_metrics(
    predictions: Sequence[int], labels: Sequence[int], classes: int
) -> dict[str, float]:
    """Accuracy, macro-averaged F1, and the accuracy of always giving the commonest label."""
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (labels, predictions), 1)
    sizes = confusion.sum(0) + confusion.sum(1)
    f1 = 2 * confusion.diagonal()[sizes > 0] / sizes[sizes > 0]
    return {
        "accuracy": float(100 * confusion.trace() / len(labels)),
        "macro_f1": float(100 * f1.mean()),
        "majority": float(100 * confusion.sum(1).max() / len(labels)),
    }
