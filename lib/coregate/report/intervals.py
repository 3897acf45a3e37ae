"""95% intervals that cover both the seeds and the test rows.

Take the matrix of S seeds by n rows, with N = Sn entries, and let A, B and E be the mean squares of
its seeds, its rows and its residuals, as in a two-way analysis of variance. The half-width is

    sqrt( t²(S−1) · A / N  +  t²(n−1) · max(B − E, 0) / N )

The first term is the seeds' own spread, which includes the noise of each seed on each row. The
second is what all seeds share on a row, and would change with other test rows.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

FEW_ROWS = 10  # with fewer right or fewer wrong answers, a score is far from normally distributed


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds or splits with its 95% interval, in points. One alone has NaN bounds."""

    mean: float
    low: float
    high: float
    by_seed: tuple[float, ...]

    def __format__(self, spec: str) -> str:
        spec = re.sub(r"^(\+?)\.", r"\1z.", spec or ".1f")  # z: what rounds to zero has no minus
        if math.isnan(self.low):
            return format(self.mean, spec)
        return f"{self.mean:{spec}} [{_bound(self.low, spec)}, {_bound(self.high, spec)}]"

    def scaled(self, factor: float) -> "Estimate":
        """The same in another unit. `factor` is above zero, and taken to be exact."""
        by_seed = tuple(factor * value for value in self.by_seed)
        return Estimate(factor * self.mean, factor * self.low, factor * self.high, by_seed)

    def within(self, least: float, most: float) -> "Estimate":
        """The same, with its interval cut to the values that are possible."""
        low, high = np.clip([self.low, self.high], least, most).tolist()
        return Estimate(self.mean, low, high, self.by_seed)


def _bound(value: float, spec: str) -> str:
    """A verdict turns on a bound's side of zero, so one that would round to zero keeps a digit."""
    text = format(value, spec)
    if spec.endswith("f") and round(value, 9) and not re.search("[1-9]", text):
        return format(value, "+.1g" if spec.startswith("+") else ".1g")
    return text


def estimate(points: np.ndarray) -> Estimate:
    """The mean of a (seeds, rows) matrix."""
    return sum_over_tasks([np.asarray(points, float)])


def percentage(points: np.ndarray) -> Estimate:
    """The same for points from 0 to 100. With few right or few wrong answers, the interval also
    spans Wilson's binomial one, so that 8 right of 8 is not [100, 100]."""
    interval, rows = estimate(points).within(0, 100), np.shape(points)[1]
    if math.isnan(interval.low):  # there is one seed, or no score, as for AUC on a single class
        return interval
    right = round(interval.mean * rows / 100)
    if min(right, rows - right) >= FEW_ROWS:
        return interval
    binomial = wilson(right, rows)
    return replace(
        interval, low=min(interval.low, binomial.low), high=max(interval.high, binomial.high)
    )


def wilson(right: int, rows: int) -> Estimate:
    """One seed's percentage of right answers, with an interval that covers the rows alone."""
    low, high = stats.binomtest(right, rows).proportion_ci(method="wilson")
    return Estimate(100 * right / rows, 100 * low, 100 * high, (100 * right / rows,))


def over_seeds(values: Iterable[float]) -> Estimate:
    """The mean of one number for each seed, with Student's interval. It covers no test rows."""
    by_seed = np.array(list(values), float)
    seeds, mean, margin = len(by_seed), float(by_seed.mean()), math.nan
    if seeds > 1:
        margin = float(stats.t.ppf(0.975, seeds - 1) * stats.sem(by_seed))
    return Estimate(mean, mean - margin, mean + margin, tuple(by_seed.tolist()))


def sum_over_tasks(tasks: Sequence[np.ndarray]) -> Estimate:
    """The sum of the means of (seeds, rows) matrices, which share seeds but not rows."""
    across_seeds = over_seeds(np.sum([points.mean(1) for points in tasks], axis=0))
    if len(across_seeds.by_seed) < 2:
        return across_seeds
    mean = across_seeds.mean
    half_width = math.hypot(across_seeds.high - mean, *map(_half_width_of_rows, tasks))
    return replace(across_seeds, low=mean - half_width, high=mean + half_width)


def _half_width_of_rows(points: np.ndarray) -> float:
    seeds, rows = points.shape
    if rows < 2:
        return 0.0
    residuals = points - points.mean(0) - points.mean(1)[:, None] + points.mean()
    b = seeds * points.mean(0).var(ddof=1)
    e = np.square(residuals).sum() / ((seeds - 1) * (rows - 1))
    return float(stats.t.ppf(0.975, rows - 1) * math.sqrt(max(b - e, 0) / points.size))
