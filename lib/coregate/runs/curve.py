"""A run's scores on held-out rows while it trains. They never choose its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax

from coregate.checks import whole_number
from coregate.runs.record import array_to_json

ROW_SCORES = "held_out_scores"  # in the history, which a checkpoint keeps, until the run ends


@dataclass(frozen=True)
class Curve:
    """Score the test rows after every `every` steps and after the last, and any dev rows too."""

    every: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", whole_number("A curve's every", self.every))

    def measure(
        self, model: Any, step: int, test: Sequence[Any], dev: Sequence[Any] | None
    ) -> dict[str, Any]:
        """What to add to the history's entry for `step`."""
        if step % self.every and step < len(model.batches):
            return {}
        entry = {ROW_SCORES: model.label_scores(test).to_numpy().tolist()}
        if dev:
            log_probabilities = log_softmax(model.label_scores(dev).to_numpy(), axis=1)
            of_truth = log_probabilities[range(len(dev)), [row["label"] for row in dev]]
            entry["dev_log_loss"] = float(-of_truth.mean())
        return entry

    @staticmethod
    def collect(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A record's `probes["curve"]`: each label's score less the first label's, in fp16."""
        measured = [entry for entry in history if ROW_SCORES in entry]
        scores = np.array([entry[ROW_SCORES] for entry in measured])  # (steps, rows, labels)
        return {
            "steps": [entry["step"] for entry in measured],
            "log_odds": array_to_json(scores[..., 1:] - scores[..., :1], "float16"),
        }
