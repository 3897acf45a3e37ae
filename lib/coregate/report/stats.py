"""Intervals that cover both the seeds and the test rows, and the verdict that follows from one.

The standard error comes from a two-level bootstrap, which draws seeds and rows with replacement.
The interval is Student's t with one degree of freedom fewer than there are seeds, since a
percentile interval is too narrow with a handful of them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from coregate.runs import Record

RESAMPLES = 4000


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds with its 95% interval, in points. With one seed the bounds are NaN."""

    mean: float
    low: float
    high: float
    by_seed: tuple[float, ...]

    def __format__(self, spec: str) -> str:
        spec = spec or ".1f"
        bounds = "" if math.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.mean:{spec}}{bounds}"


def estimate(points: np.ndarray) -> Estimate:
    """The mean of a (seeds, rows) matrix. A resample uses the same rows for all of its seeds."""
    seeds, rows = points.shape
    mean, margin = float(points.mean()), math.nan
    if seeds > 1:
        rng = np.random.default_rng(0)
        seed_weights, row_weights = (
            rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in (seeds, rows)
        )
        means = (seed_weights * (row_weights @ points.T)).sum(1)  # (RESAMPLES,)
        margin = float(stats.t.ppf(0.975, seeds - 1) * means.std(ddof=1))
    return Estimate(mean, mean - margin, mean + margin, tuple(points.mean(1).tolist()))


def accuracy(runs: Iterable[Record]) -> Estimate:
    """The accuracy of one configuration over its seeds, from the stored predictions."""
    found = estimate(_points(_by_seed(runs)))
    low, high = np.clip([found.low, found.high], 0, 100).tolist()
    return Estimate(found.mean, low, high, found.by_seed)


def gain(runs: Iterable[Record], baseline: Iterable[Record]) -> Estimate:
    """The accuracy of `runs` less that of `baseline`, paired by seed and by test row."""
    ours, base = _by_seed(runs), _by_seed(baseline)
    if list(ours) != list(base):
        raise ValueError(
            f"A paired difference needs the same seeds, not {list(ours)} and {list(base)}."
        )
    check_same_data([*ours.values(), *base.values()])
    return estimate(_points(ours) - _points(base))


def verdict(effect: Estimate, claimed: float, *, as_published: bool = False) -> str:
    """What our interval says of a paper's `claimed` gain, which is NaN if the paper has none.

    `as_published` says that the model and the schedule are the paper's own.
    """
    if math.isnan(claimed):
        return "not in the paper"
    if len(effect.by_seed) < 2:
        return "no verdict from one seed"
    if effect.low > 0:
        return "supported"
    if claimed <= 0:
        return "no gain claimed"
    if effect.high < claimed:
        return "contradicted" if as_published else "not seen at this scale"
    return "inconclusive"


def check_same_data(records: Iterable[Record]) -> None:
    """Refuse records that were made from different data."""
    found = sorted({f"{r.data['name']} ({r.data['fingerprint']})" for r in records})
    if len(found) > 1:
        raise ValueError(
            f"These runs cannot be compared, because their data fingerprints differ: "
            f"{', '.join(found)}. Use one copy of the data, or another runs_dir for this one."
        )


def _by_seed(runs: Iterable[Record]) -> dict[int, Record]:
    listed = sorted(runs, key=lambda run: run.settings.seed)
    by_seed = {run.settings.seed: run for run in listed}
    if not listed or len(by_seed) < len(listed):
        raise ValueError("Give the runs of one configuration: at least one, and each seed once.")
    check_same_data(listed)
    return by_seed


def _points(runs: dict[int, Record]) -> np.ndarray:
    return np.array([100.0 * np.equal(run.predictions, run.labels) for run in runs.values()])
