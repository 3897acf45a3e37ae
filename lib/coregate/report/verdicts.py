"""What an interval says of a claim, and whether a task was learned well enough to test one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from coregate.checks import one_of
from coregate.report.metrics import by_row
from coregate.report.stats import Estimate, check_same_data
from coregate.runs import Record

MARGIN = 2.0  # points; an effect that is known to be smaller than this counts as none
# The claimed effect, where a paper claims a gain and prints no size for it.
UNSIZED = math.ulp(0)
NOT_LEARNED = "not learned"


def verdict(
    effect: Estimate,
    claimed: float,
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


def above_chance(runs: Iterable[Record]) -> bool:
    """Whether these runs, taken together, tell a task's classes apart at all.

    Their mean recall over the classes must pass chance by more than the noise of the runs and of
    the test rows, at 95%. Accuracy would not do: a constant answer can have a high one.
    """
    listed = list(runs)
    check_same_data(listed)
    labels = np.array(listed[0].labels)
    right = np.array([np.equal(run.predictions, labels) for run in listed])
    by_class = [right[:, labels == label] for label in np.unique(labels)]  # each (runs, rows)
    leads = np.sum([c.mean(1) for c in by_class], axis=0) - 1  # a guesser's recalls sum to 1
    variance = leads.var() / len(leads) + sum(c.mean(0).var() / c.shape[1] for c in by_class)
    return bool(leads.mean().round(9) > stats.norm.ppf(0.975) * math.sqrt(variance))


def _rules(runs: Sequence[Record], metric: str) -> dict[str, np.ndarray]:
    """Each rule's points on each test row, averaged over the runs' training sets."""
    one_of("metric for the simple rules", metric, ("accuracy", "f1"))  # they give no scores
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
