"""Intervals that cover both the seeds and the test rows, and the verdict that follows from one.

The standard error comes from a two-level bootstrap, which draws seeds and rows with replacement.
The interval is Student's t with one degree of freedom fewer than there are seeds, since a
percentile interval is too narrow with a handful of them.

Few-shot runs have splits in the place of seeds, and the repeats on one split are averaged first.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from coregate.checks import one_of
from coregate.runs import Record

RESAMPLES = 4000
METRICS = ("accuracy", "f1")
OSGR_READINGS = ("ratio of sums", "mean of ratios")


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds or splits with its 95% interval, in points. One alone has NaN bounds."""

    mean: float
    low: float
    high: float
    by_seed: tuple[float, ...]

    def __format__(self, spec: str) -> str:
        spec = spec or ".1f"
        bounds = "" if math.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.mean:{spec}}{bounds}"

    def scaled(self, factor: float) -> "Estimate":
        """The same in another unit. `factor` is above zero, and taken to be exact."""
        by_seed = tuple(factor * value for value in self.by_seed)
        return Estimate(factor * self.mean, factor * self.low, factor * self.high, by_seed)

    def within(self, least: float, most: float) -> "Estimate":
        """The same, with its interval cut to the values that are possible."""
        low, high = np.clip([self.low, self.high], least, most).tolist()
        return Estimate(self.mean, low, high, self.by_seed)


def estimate(points: np.ndarray) -> Estimate:
    """The mean of a (seeds, rows) matrix. A resample uses the same rows for all of its seeds."""
    return _bootstrap(lambda weights: weights @ points.T / weights.sum(1)[:, None], points.shape[1])


def score(runs: Iterable[Record], metric: str) -> Estimate:
    """One configuration's "accuracy" or "f1" over its seeds, from the stored predictions."""
    groups = list(_by_seed(runs).values())
    found = _bootstrap(lambda weights: _scores(groups, metric, weights), len(groups[0][0].labels))
    return found.within(0, 100)


def accuracy(runs: Iterable[Record]) -> Estimate:
    """The accuracy of one configuration over its seeds."""
    return score(runs, "accuracy")


def gain(runs: Iterable[Record], baseline: Iterable[Record], metric: str = "accuracy") -> Estimate:
    """The score of `runs` less that of `baseline`, paired by seed and by test row."""
    ours, base = _by_seed(runs), _by_seed(baseline)
    if list(ours) != list(base):
        raise ValueError(
            f"A paired difference needs the same seeds, not {list(ours)} and {list(base)}."
        )
    a, b = list(ours.values()), list(base.values())
    check_same_data(run for group in a + b for run in group)
    return _bootstrap(
        lambda weights: _scores(a, metric, weights) - _scores(b, metric, weights),
        len(a[0][0].labels),
    )


def osgr(drops: Mapping[str, Sequence[float]], reading: str = "ratio of sums") -> float:
    """The one-step generalization ratio of a run's `probes["osgr"]`, by either of two readings."""
    validation, batch = np.array(drops["validation_drops"]), np.array(drops["batch_drops"])
    if one_of("reading", reading, OSGR_READINGS) == "ratio of sums":
        return float(validation.sum() / batch.sum())
    return float((validation / batch).mean())


def over_seeds(values: Iterable[float]) -> Estimate:
    """The mean of one number for each seed, with Student's interval. It covers no test rows."""
    by_seed = np.array(list(values), float)
    seeds, mean, margin = len(by_seed), float(by_seed.mean()), math.nan
    if seeds > 1:
        margin = float(stats.t.ppf(0.975, seeds - 1) * stats.sem(by_seed))
    return Estimate(mean, mean - margin, mean + margin, tuple(by_seed.tolist()))


def verdict(
    effect: Estimate, claimed: float, *, as_published: bool = False, unit: str = "seed"
) -> str:
    """What our interval says of a paper's `claimed` gain, which is NaN if the paper has none.

    `as_published` says that the model and the schedule are the paper's own. `unit` is what
    the interval is over, "seed" or "split".
    """
    if math.isnan(claimed):
        return "not in the paper"
    if len(effect.by_seed) < 2:
        return f"no verdict from one {unit}"
    if effect.low > 0:
        return "supported"
    if claimed <= 0:
        return "no gain claimed"
    if effect.high < claimed:
        return "contradicted" if as_published else "not seen at this scale"
    return "inconclusive"


def check_same_data(records: Iterable[Record]) -> None:
    """Refuse records made from different data. Few-shot splits must share their test rows."""
    seen: dict[object, set[str]] = {}
    for record in records:
        data = record.data
        shared = data.get("test_fingerprint", data["fingerprint"])
        for scope, fingerprint in (("all", shared), (record.split, data["fingerprint"])):
            seen.setdefault(scope, set()).add(f"{data['name']} ({fingerprint})")
    if found := next((names for names in seen.values() if len(names) > 1), None):
        raise ValueError(
            "These runs cannot be compared, because their data fingerprints differ: "
            f"{', '.join(sorted(found))}. Use one copy of the data, or another runs_dir for this "
            "one."
        )


def _bootstrap(scores: Callable[[np.ndarray], np.ndarray], rows: int) -> Estimate:
    """`scores` takes how often each resample holds each row, and gives (resamples, seeds)."""
    (by_seed,) = scores(np.ones((1, rows)))
    seeds, mean, margin = len(by_seed), float(by_seed.mean()), math.nan
    if seeds > 1:
        rng = np.random.default_rng(0)
        seed_counts = rng.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES)
        means = np.concatenate(
            [  # in parts, since QQP has 40,000 rows
                part * scores(rng.multinomial(rows, np.full(rows, 1 / rows), len(part)) * 1.0)
                for part in np.array_split(seed_counts, 10)
            ]
        ).mean(1)
        margin = float(stats.t.ppf(0.975, seeds - 1) * means.std(ddof=1))
    return Estimate(mean, mean - margin, mean + margin, tuple(by_seed.tolist()))


def _by_seed(runs: Iterable[Record]) -> dict[int, list[Record]]:
    listed = list(runs)
    if not listed or len({(run.split, run.settings.seed) for run in listed}) < len(listed):
        raise ValueError("Give the runs of one configuration: at least one, and each seed once.")
    check_same_data(listed)
    groups: dict[int, list[Record]] = {}
    for run in listed:
        groups.setdefault((run.split or run.settings).seed, []).append(run)
    return dict(sorted(groups.items()))


def _scores(groups: Sequence[Sequence[Record]], metric: str, weights: np.ndarray) -> np.ndarray:
    def of(run: Record) -> np.ndarray:
        predicted, true = np.array(run.predictions), np.array(run.labels)
        if one_of("metric", metric, METRICS) == "accuracy":
            return 100 * (weights @ (predicted == true)) / len(true)
        if "f1" not in run.metrics:
            raise ValueError(f"F1 needs two classes, and {run.data['name']} has more.")
        return 200 * (weights @ (predicted * true)) / (weights @ (predicted + true)).clip(min=1)

    return np.stack([np.mean([of(run) for run in group], axis=0) for group in groups], axis=1)
