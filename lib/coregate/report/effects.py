"""The arms of a cell, and the effects that are made of them.

A cell is one place where arms are compared, such as P-tuning on SST-2. An effect is a weighted sum
of a cell's arms, most often one arm minus the baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from coregate.data.catalog import task_title
from coregate.report.intervals import Estimate
from coregate.report.stats import contrast, gain, pair_of
from coregate.report.tables import PROMPT_NAMES
from coregate.report.verdicts import verdict
from coregate.runs.record import Record


@dataclass(frozen=True)
class Arm:
    """One method's runs in one cell."""

    cell: dict[str, Any]
    name: str
    records: tuple[Record, ...]
    paper: float  # its printed score, or NaN
    learned: bool  # whether the cell's baseline beats the simple rules
    as_published: bool  # whether the model and the schedule are the paper's
    profile: str


@dataclass(frozen=True)
class Effect:
    """A weighted sum of arms. With a single rival, `arm` names the one in whose row it stands."""

    name: str
    terms: Sequence[tuple[float, Arm]]
    arm: str | None = None

    @property
    def first(self) -> Arm:
        """Its first arm, whose cell is the effect's."""
        return self.terms[0][1]

    @property
    def paper(self) -> float:
        """The same sum of the printed scores, which is NaN if one is not printed."""
        return sum(weight * arm.paper for weight, arm in self.terms)

    def estimate(self, metric: str) -> Estimate:
        """Its value on the seeds, or the splits' repeats, that all of its arms have."""
        shared = set.intersection(*(set(map(pair_of, arm.records)) for _, arm in self.terms))
        if not shared:
            raise ValueError("The arms of an effect have no seed in common to be compared on.")
        paired = [
            (weight, [run for run in arm.records if pair_of(run) in shared], metric)
            for weight, arm in self.terms
        ]
        if [weight for weight, _ in self.terms] == [1, -1]:
            return gain(paired[0][1], paired[1][1], metric)
        return contrast(paired)

    def verdict(self, ours: Estimate, paper: float, margin: float, unit: str) -> str:
        """What `ours` says of it, where the paper claims `paper`."""
        about = {"as_published": self.first.as_published, "learned": self.first.learned}
        return verdict(ours, paper, margin=margin, unit=unit, **about)


def describe(cell: Any, keys: Sequence[str], run: Record | None = None) -> str:
    """A cell in words, such as "gpt2 on SST-2, P-tuning". `run` is one of its runs."""
    model = cell["model"] if "model" in keys else ""
    model = PurePath(run.settings.model if run else model).name
    task = task_title(cell["task"]) if "task" in keys else ""
    rest = [
        PROMPT_NAMES.get(cell[key], str(cell[key])) for key in keys if key not in ("model", "task")
    ]
    return ", ".join(filter(None, [" on ".join(filter(None, [model, task])), *rest]))
