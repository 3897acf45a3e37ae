"""The one-step generalization ratio (CoRe Section 5.4): how much of what a step gains on its own
batch it also gains on the validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from coregate.checks import whole_number
from coregate.data.rows import Row
from coregate.settings import Settings

if TYPE_CHECKING:
    from coregate.classifier import PromptClassifier

ROW_LOSSES = "row_losses"  # in the history, at both ends of the window


@dataclass(frozen=True)
class Osgr:
    """Which steps to measure. The defaults are the paper's."""

    steps: int = 100
    after_epochs: int = 3

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, whole_number(f"OSGR's {name}", value))

    def window(self, settings: Settings, rows: int) -> range:
        """The measured steps, counted from 1, on a training set of this size."""
        before = self.after_epochs * settings.steps_per_epoch(rows)
        total = settings.steps_for(rows)
        if not settings.trains or before + self.steps > total:
            raise ValueError(
                f"OSGR over {self.steps} steps after {self.after_epochs} epochs needs "
                f"{before + self.steps} steps, and this run takes {total * settings.trains}. "
                "Train for longer, or measure fewer steps."
            )
        return range(before + 1, before + self.steps + 1)

    def measure(
        self, model: "PromptClassifier", step: int, train: Sequence[Row], validation: Sequence[Row]
    ) -> dict[str, Any]:
        """The losses after `step` that it, or the next step, needs. Every row is read alone."""
        window = self.window(model.settings, len(train))
        found: dict[str, Any] = {}
        for name, measured in (("batch_loss", step), ("next_batch_loss", step + 1)):
            if measured in window:
                found[name] = model.loss([train[i] for i in model.batches[measured - 1]])
        if found:
            losses = model.losses(validation)
            found["validation_loss"] = float(losses.mean())
            if step in (window[0] - 1, window[-1]):
                found[ROW_LOSSES] = losses.tolist()
        return found

    @staticmethod
    def drops(history: Sequence[dict[str, Any]]) -> dict[str, list[float]]:
        """Each measured step's number and how far it lowered the two losses, and how far the whole
        window lowered each validation row's."""
        steps = [(before, after) for before, after in pairwise(history) if "batch_loss" in after]
        found = {
            "steps": [after["step"] for _, after in steps],
            "batch_drops": [a["next_batch_loss"] - b["batch_loss"] for a, b in steps],
            "validation_drops": [a["validation_loss"] - b["validation_loss"] for a, b in steps],
        }
        if ROW_LOSSES in (first := steps[0][0]):
            ends = zip(first[ROW_LOSSES], steps[-1][1][ROW_LOSSES], strict=True)
            found["row_drops"] = [round(before - after, 7) for before, after in ends]
        return found
