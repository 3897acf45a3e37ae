"""What an interval says of a claim, and whether a task was learned well enough to test one."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import stats

from coregate.report.intervals import Estimate
from coregate.report.metrics import by_row
from coregate.report.stats import check_same_data
from coregate.runs.record import Record
from coregate.utils.checks import one_of

MARGIN = 2.0  # points; an effect that is known to be smaller than this counts as none
NOT_LEARNED = "not learned"
# Each verdict as the answer to a question of the form "Does it help?".
ANSWERS = {
    "supported": "Yes",
    "supported, below the paper's size": "Yes, but less than in the paper",
    "a gain, where the paper has none": "Yes",
    "harm": "No, the opposite",
    "no effect": "No",
    "contradicted": "No",
    "not seen at this scale": "Not at this scale",
    "inconclusive": "These runs cannot tell",
    NOT_LEARNED: "These runs cannot tell, since the baseline does not beat a simple rule",
}


@dataclass(frozen=True)
class Claim:
    """A question that a paper answers with yes, and what we measured. Above zero means yes."""

    question: str
    where: str  # the model, the task and the setup
    ours: Estimate
    verdict: str
    measure: str = "points of accuracy"
    unit: str = "seed"
    margin: float = MARGIN
    paper: float = math.nan
    paper_note: str = ""  # how the paper's number differs in kind from ours
    # Its `effect`, `metric`, `profile` and cell, by which the study's plan knows it.
    about: dict[str, Any] = field(default_factory=dict)
    primary: int | None = None  # its number in docs/study.md, if it was named before its runs

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """A claim as a notebook has stored it, with null for NaN."""
        ours: Any = {name: math.nan if x is None else x for name, x in values["ours"].items()}
        paper = math.nan if values["paper"] is None else values["paper"]
        return replace(cls(**values), ours=Estimate(**ours), paper=paper)

    @property
    def answer(self) -> str:
        """The verdict as an answer to the question."""
        return ANSWERS.get(self.verdict, self.verdict.capitalize())

    @property
    def effect(self) -> str:
        """Our mean with its interval."""
        return f"{self.ours:+.{self._digits}f}"

    @property
    def _digits(self) -> int:
        return 1 if self.margin >= 0.5 else 2 if self.margin >= 0.05 else 3

    def __str__(self) -> str:
        """The answer and its numbers, in Markdown."""
        count, digits = len(self.ours.by_seed), self._digits
        text = (
            f"**{as_text(self.question)} {self.answer}.** With {as_text(self.where)}, the effect "
            f"is {self.effect} {self.measure} over {count} {self.unit}{'s' * (count > 1)}"
        )
        if not math.isnan(self.paper):
            text += f"; the paper has {self.paper:+z.{digits}f} {self.paper_note}".rstrip()
        if self.verdict == "inconclusive" and self.ours.high - self.ours.mean > self.margin > 0:
            needed = float(f"{_seeds_needed(self.ours, self.margin):.2g}")
            text += (
                f". An interval of ±{self.margin:g} would take at least {needed:,.0f} {self.unit}s"
            )
            if self.unit == "split":
                text += ", with no more repeats on each"
        return f"{text}."


def _seeds_needed(ours: Estimate, half_width: float) -> int:
    """The fewest seeds that give this half-width, if they differ as much as the present ones."""

    def factor(seeds: int) -> float:  # Student's t falls too as seeds are added
        return float(stats.t.ppf(0.975, seeds - 1)) / math.sqrt(seeds)

    deviation = (ours.high - ours.mean) / factor(len(ours.by_seed))
    seeds = max(len(ours.by_seed), int((stats.norm.ppf(0.975) * deviation / half_width) ** 2))
    while factor(seeds) * deviation > half_width:
        seeds += 1
    return seeds


def as_text(text: str) -> str:
    """`text` for Markdown, where a user's name for a task or an arm must not become markup."""
    escaped = re.sub(r"([\\`*_\[\]|~])", r"\\\1", " ".join(str(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("$", "<span>$</span>")


def verdict(
    effect: Estimate,
    claimed: float = math.nan,
    *,
    as_published: bool = False,
    unit: str = "seed",
    margin: float = MARGIN,
    learned: bool = True,
) -> str:
    """What our interval says of a `claimed` gain, which is NaN if no paper gives its size.

    `as_published` says that the model and the schedule are the paper's own. `unit` is what the
    interval is over, "seed" or "split". `learned` is what the function of that name says.
    """
    if not learned:
        return NOT_LEARNED
    if len(effect.by_seed) < 2:
        return f"no verdict from one {unit}"
    if effect.low == effect.high == 0:
        return "no verdict: the arms never differ"
    if effect.low > 0:
        if claimed <= 0:
            return "a gain, where the paper has none"
        return "supported, below the paper's size" if effect.high < claimed else "supported"
    if effect.high < 0:
        return "harm"
    if -margin <= effect.low and effect.high <= margin:
        return "no effect"
    if effect.high < claimed:
        return "contradicted" if as_published else "not seen at this scale"
    return "inconclusive"


def rule_scores(runs: Iterable[Record], metric: str = "accuracy") -> dict[str, float]:
    """The mean score of each simple rule on these runs' rows, the best first."""
    scores = {name: float(points.mean()) for name, points in _rules(list(runs), metric).items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def learned(baseline: Iterable[Record], metric: str = "accuracy") -> bool:
    """Whether these runs beat the best simple rule by more than the test rows' noise, at 95%.

    The question is about the runs in hand, so the number of seeds does not enter.
    """
    runs = list(baseline)
    check_same_data(runs)
    best = max(_rules(runs, metric).values(), key=np.mean)
    lead = np.mean([by_row(run, metric) for run in runs], axis=0) - best  # (rows,)
    if len(lead) < 2:
        return False
    return bool(lead.mean().round(9) > stats.t.ppf(0.975, len(lead) - 1) * stats.sem(lead))


def _rules(runs: Sequence[Record], metric: str) -> dict[str, np.ndarray]:
    """Each rule's points on each test row, averaged over the runs' training sets."""
    one_of("metric for the simple rules", metric, ("accuracy", "balanced_accuracy", "f1"))
    labels = runs[0].labels
    constants = {"majority class": int(np.bincount(labels).argmax())}
    if metric == "f1" and constants["majority class"] != 1:
        constants["always yes"] = 1
    constant = {name: [label] * len(labels) for name, label in constants.items()}
    each = [constant | run.probes.get("rules", {}) for run in runs]
    return {
        name: np.mean([by_row(replace(runs[0], predictions=r[name]), metric) for r in each], axis=0)
        for name in each[0]
        if all(name in rules for rules in each)
    }
