"""95% intervals that cover both the seeds and the test rows.

Take the matrix of S seeds by n rows, with N = Sn entries, and let A, B and E be the mean squares of
its seeds, its rows and its residuals, as in a two-way analysis of variance. The half-width is

    sqrt( t²(S−1) · A / N  +  t²(n−1) · max(B − E, 0) / N )

The first term is the seeds' own spread, which includes the noise of each seed on each row. The
second is what all seeds share on a row, and would change with other test rows.

Few-shot runs have splits in the place of seeds, and the repeats on one split are averaged first.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from coregate.report.metrics import Metric, by_row
from coregate.runs.record import Record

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
    return _sum_over_tasks([np.asarray(points, float)])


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


def score(runs: Iterable[Record], metric: str) -> Estimate:
    """One configuration's "accuracy", "f1", "auc" or "log_loss" over its seeds."""
    points = _points(_by_seed(runs), metric)
    return estimate(points).within(0, math.inf) if metric == "log_loss" else percentage(points)


def gain(
    runs: Iterable[Record], baseline: Iterable[Record], metric: Metric = "accuracy"
) -> Estimate:
    """The score of `runs` minus that of `baseline`, paired by seed and by test row."""
    runs, baseline = list(runs), list(baseline)
    check_same_data(runs + baseline)
    difference = contrast([(1, runs, metric), (-1, baseline, metric)])
    return difference.within(-100, 100) if metric in ("accuracy", "f1", "auc") else difference


def contrast(terms: Iterable[tuple[float, Iterable[Record], Metric]]) -> Estimate:
    """A weighted sum of configurations' scores: a mean gain, say, or one gain minus another.

    Each term is a weight, one configuration's runs, and their metric. All terms are paired by seed,
    and those on one task by test row. The tasks' rows are independent of each other.
    """
    by_task: dict[str, np.ndarray] = {}
    by_name: dict[str, list[Record]] = {}
    seeds: list[int] = []
    for weight, runs, metric in terms:
        listed = list(runs)
        groups = _by_seed(listed)
        seeds = seeds or list(groups)
        if list(groups) != seeds:
            raise ValueError(
                f"A paired difference needs the same seeds, not {seeds} and {list(groups)}."
            )
        data = listed[0].data
        rows = _rows_of(data)
        by_task[rows] = by_task.get(rows, 0) + weight * _points(groups, metric)
        by_name.setdefault(data["name"], []).extend(listed)
    for same_task in by_name.values():
        check_same_data(same_task)
    return _sum_over_tasks(list(by_task.values()))


def over_seeds(values: Iterable[float]) -> Estimate:
    """The mean of one number for each seed, with Student's interval. It covers no test rows."""
    by_seed = np.array(list(values), float)
    seeds, mean, margin = len(by_seed), float(by_seed.mean()), math.nan
    if seeds > 1:
        margin = float(stats.t.ppf(0.975, seeds - 1) * stats.sem(by_seed))
    return Estimate(mean, mean - margin, mean + margin, tuple(by_seed.tolist()))


def check_same_data(records: Iterable[Record]) -> None:
    """Refuse records made from different data. Splits and draws must share their test rows."""
    seen: dict[object, set[str]] = {}
    for record in records:
        data = record.data
        own_rows = record.split or record.draw
        for scope, fingerprint in (("all", _rows_of(data)), (own_rows, data["fingerprint"])):
            seen.setdefault(scope, set()).add(f"{data['name']} ({fingerprint})")
    differing = next((names for names in seen.values() if len(names) > 1), None)
    if differing:
        raise ValueError(
            "These runs cannot be compared, because their data fingerprints differ: "
            f"{', '.join(sorted(differing))}. Use one copy of the data, or another runs_dir for "
            "this one."
        )


def _rows_of(data: Mapping[str, Any]) -> str:
    return data.get("test_fingerprint", data["fingerprint"])


def _sum_over_tasks(tasks: Sequence[np.ndarray]) -> Estimate:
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


def unit_of(run: Record) -> int:
    """What pairs a run with another: its few-shot split's seed, or else its own."""
    return run.split.seed if run.split else run.config["settings"]["seed"]


def _by_seed(runs: Iterable[Record]) -> dict[int, list[Record]]:
    listed = list(runs)
    if not listed or len({(run.split, run.settings.seed) for run in listed}) < len(listed):
        raise ValueError("Give the runs of one configuration: at least one, and each seed once.")
    check_same_data(listed)
    groups: dict[int, list[Record]] = {}
    for run in listed:
        groups.setdefault(unit_of(run), []).append(run)
    return dict(sorted(groups.items()))


def _points(by_seed: Mapping[int, Sequence[Record]], metric: Metric) -> np.ndarray:
    """(seeds, rows), with the repeats on one split averaged."""
    return np.array(
        [np.mean([by_row(r, metric) for r in runs], axis=0) for runs in by_seed.values()]
    )
