"""Claims that span many cells, each judged on whatever runs of it are recorded.

A claim is about one or more cells, such as "CoRe minus its baseline, with P-tuning on SST-2". Its
effect is the mean over its cells, signed so that the claim says "above zero".
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePath
from typing import Any

import pandas as pd

from coregate.data.tasks import task_title
from coregate.report.metrics import Metric
from coregate.report.stats import contrast, detectable
from coregate.report.verdicts import MARGIN, NOT_LEARNED, UNSIZED, learned, verdict
from coregate.runs import Record, Run, RunStore, SimpleRules
from coregate.runs.rules import with_rules

COLUMNS = ["paper", "claim", "primary", "notebook", "source", "papers_effect", "on_our_cells"]
COLUMNS += ["ours", "margin", "seeds", "planned_seeds", "scale", "detectable", "verdict"]

# For a profile, the runs of one configuration: a list for each seed or split, in their order.
Runs = Callable[[str], Iterable[Sequence[Run]]]


@dataclass(frozen=True, eq=False)
class Arm:
    """One configuration: what its paper prints, our runs of it, and how they are scored."""

    printed: float
    runs: Runs
    baseline: Runs  # of its cell, which must beat the simple rules
    task_metric: str = "accuracy"  # by which it must beat them
    metric: Metric | None = None  # what the claim is about, if not that
    find: Callable[[RunStore, Run, str], Record | None] = lambda store, run, scale: store.get(run)


@dataclass(frozen=True)
class Cell:
    """A weighted sum of arms. Cells can be subtracted and negated."""

    terms: tuple[tuple[float, Arm], ...]

    @classmethod
    def of(cls, arm: Arm) -> "Cell":
        """One arm alone."""
        return cls(((1, arm),))

    def __neg__(self) -> "Cell":
        return Cell(tuple((-weight, arm) for weight, arm in self.terms))

    def __sub__(self, other: "Cell") -> "Cell":
        return Cell(self.terms + (-other).terms)

    @property
    def printed(self) -> float:
        """The paper's value, or NaN."""
        return sum(weight * arm.printed for weight, arm in self.terms)

    def read_as(self, printed: float = math.nan, **how: Any) -> "Cell":
        """The same runs with other fields of `Arm`, to be found or scored in another way."""
        return Cell(tuple((w, replace(arm, printed=printed, **how)) for w, arm in self.terms))


@dataclass(frozen=True)
class Claim:
    """One claim of a paper. It is primary if the study planned its number of seeds beforehand."""

    words: str
    source: str
    notebook: str | None
    cells: Sequence[Cell]
    judged: bool = True  # False where the claim has no effect that could fail to be above zero
    our_reading: bool = False  # the paper leaves the setup or the effect open
    planned_seeds: int | None = None
    margin: float = MARGIN
    size: float | None = None  # the paper's effect, where none of the cells is printed
    as_published: bool = False  # its cells have the paper's model and schedule at every scale


@dataclass(frozen=True)
class Scorecard:
    """Judges claims on a store. Of `scales`, a claim takes the first that has two seeds of it.

    A primary claim always takes the last, which is the one that was planned.
    """

    store: RunStore
    scales: Sequence[str]
    learned_only: bool = True  # False also counts the cells whose task was not learned
    _found: dict[Any, Any] = field(default_factory=dict, repr=False)

    def table(self, claims: dict[str, Sequence[Claim]]) -> pd.DataFrame:
        """A row for each claim of each paper, the primary ones first."""
        rows = [
            {"paper": paper} | self.judge(c) for paper, listed in claims.items() for c in listed
        ]
        table = pd.DataFrame(rows, columns=[*COLUMNS, "judged", "models"])
        return table.sort_values("primary", ascending=False, kind="stable", ignore_index=True)

    def judge(self, claim: Claim) -> dict[str, Any]:
        """One row of `table`."""
        papers_effect = _papers_effect(claim.cells) if claim.size is None else claim.size
        row = {
            "claim": claim.words + " †" * claim.our_reading,
            "primary": claim.planned_seeds is not None,
            "notebook": claim.notebook,
            "source": claim.source,
            "papers_effect": papers_effect,
            "margin": claim.margin,
            "planned_seeds": claim.planned_seeds,
            "judged": claim.judged and bool(claim.cells),
        }
        scales = self.scales[-1:] if claim.planned_seeds else self.scales
        scale = max(scales, key=lambda scale: min(2, self._evidence(claim, scale)[1]))
        cells, seeds = self._evidence(claim, scale)
        if not cells:
            enough = all if claim.planned_seeds else any  # a primary claim needs all its cells
            ran = any(enough(self._seeds(cell, s) for cell in claim.cells) for s in scales)
            absent = "not run" if claim.cells else "not tested here"
            absent = "planned, not run yet" if claim.planned_seeds else absent
            return row | {"verdict": NOT_LEARNED if ran else absent}

        weights: dict[Arm, float] = {}
        for weight, arm in (term for cell in cells for term in cell.terms):
            weights[arm] = weights.get(arm, 0) + weight / len(cells)
        runs = {arm: _flat(self._recorded(arm, scale)[:seeds]) for arm in weights}
        ours = contrast((w, runs[arm], arm.metric or arm.task_metric) for arm, w in weights.items())

        every = _flat(runs.values())
        unit, claimed = "split" if every[0].split else "seed", _papers_effect(cells)
        as_published = (scale == "paper" or claim.as_published) and not claim.our_reading
        if math.isnan(claimed):
            # The paper prints none of these cells, so they cannot contradict it.
            claimed, as_published = papers_effect, False
        how: dict[str, Any] = {"as_published": as_published, "unit": unit, "margin": claim.margin}
        said = verdict(ours, UNSIZED if math.isnan(claimed) else claimed, **how)
        models = list(dict.fromkeys(PurePath(run.settings.model).name for run in every))
        return row | {
            "on_our_cells": claimed,
            "ours": ours,
            "seeds": seeds,
            "models": models,
            "scale": f"{scale}: {', '.join(models)}, {_describe(every)}; "
            f"{seeds} {unit}{'s' * (seeds > 1)}; {len(cells)} of {len(claim.cells)} cells",
            "detectable": detectable(ours) if claim.judged else math.nan,
            "verdict": said if claim.judged else "described, not judged",
        }

    def _evidence(self, claim: Claim, scale: str) -> tuple[list[Cell], int]:
        """The cells that a claim rests on at this scale, and the number of seeds that they share.

        A primary claim needs all its cells, and takes no more seeds than were planned. Another
        takes the number that keeps the most runs, and two or more if it can.
        """
        wanted = self.learned_only and claim.judged
        cells = [cell for cell in claim.cells if not wanted or self._learned(cell, scale)]
        counts = [self._seeds(cell, scale) for cell in cells]
        seeds = max({0, *counts}, key=lambda n: (n > 1, n * sum(c >= n for c in counts), n))
        if claim.planned_seeds:
            seeds = min(claim.planned_seeds, *(self._seeds(cell, scale) for cell in claim.cells))
        kept = [cell for cell, count in zip(cells, counts, strict=True) if count >= seeds > 0]
        return kept, seeds * bool(kept)

    def _seeds(self, cell: Cell, scale: str) -> int:
        return min(len(self._recorded(arm, scale)) for _, arm in cell.terms)

    def _recorded(self, arm: Arm, scale: str) -> list[list[Any]]:
        """Seeds count from the first up to one that is missing, so that nobody can pick them."""
        if (key := (arm.runs, arm.find, scale)) not in self._found:
            units = ([arm.find(self.store, run, scale) for run in unit] for unit in arm.runs(scale))
            self._found[key] = list(takewhile(all, units))
        return self._found[key]

    def _learned(self, cell: Cell, scale: str) -> bool:
        def is_learned(arm: Arm) -> bool:
            if (key := (arm.baseline, scale)) not in self._found:
                units = self._recorded(
                    Arm(math.nan, arm.baseline, arm.baseline, find=_ruled), scale
                )
                self._found[key] = bool(units) and learned(_flat(units), arm.task_metric)
            return self._found[key]

        return self._seeds(cell, scale) > 0 and all(is_learned(arm) for _, arm in cell.terms)


def tally(table: pd.DataFrame) -> str:
    """How many of these claims have each verdict, such as "3 inconclusive; 1 supported"."""
    return "; ".join(f"{n} {said}" for said, n in Counter(table["verdict"]).most_common())


def _ruled(store: RunStore, run: Run, scale: str) -> Record | None:
    record = store.get(run)
    return record and with_rules(record, store.get(SimpleRules.beside(run)))


def _flat(lists: Iterable[Sequence[Record]]) -> list[Record]:
    return [record for records in lists for record in records]


def _papers_effect(cells: Sequence[Cell]) -> float:
    return float(pd.Series([cell.printed for cell in cells], dtype=float).mean())


def _describe(runs: Sequence[Record]) -> str:
    backbones = dict.fromkeys("trained" if r.settings.train_backbone else "frozen" for r in runs)
    lengths = [len(run.history) for run in runs]
    steps = " to ".join(f"{n:,}" for n in sorted({min(lengths), max(lengths)}))
    precisions = " and ".join(sorted({run.provenance["precision"] for run in runs}))
    tasks = ", ".join(dict.fromkeys(task_title(run.data["name"]) for run in runs))
    return f"{' or '.join(backbones)}, {steps} steps in {precisions}; {tasks}"
