"""Scores in percent, computed from class indices alone, so that any record can be checked."""

from collections.abc import Sequence

import numpy as np


def classification_metrics(
    predictions: Sequence[int], labels: Sequence[int], classes: int
) -> dict[str, float]:
    """Accuracy, macro-averaged F1, and the accuracy of always giving the commonest label.

    With two classes, also the second one's F1, and the F1 of always answering with it.
    """
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (labels, predictions), 1)
    sizes = confusion.sum(0) + confusion.sum(1)
    f1 = 2 * confusion.diagonal() / sizes.clip(min=1)
    metrics = {
        "accuracy": float(100 * confusion.trace() / len(labels)),
        "macro_f1": float(100 * f1[sizes > 0].mean()),
        "majority": float(100 * confusion.sum(1).max() / len(labels)),
    }
    if classes == 2:
        positives = confusion[1].sum()
        metrics["f1"] = float(100 * f1[1])
        metrics["f1_always_yes"] = float(200 * positives / (positives + len(labels)))
    return metrics
