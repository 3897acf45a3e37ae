"""Intervals that cover both the seeds and the test rows, and the verdict that follows from one.

The standard error comes from a two-level bootstrap, which draws seeds and rows with replacement.
The interval is Student's t with one degree of freedom fewer than there are seeds, since a
percentile interval is too narrow with a handful of them.

Few-shot runs have splits in the place of seeds, and the repeats on one split are averaged first.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, stats

from coregate.checks import one_of
from coregate.runs import Record

RESAMPLES = 4000
METRICS = ("accuracy", "f1")
OSGR_READINGS = ("ratio of sums", "mean of ratios")
POWER = 0.8
# The claimed effect, where a paper claims a gain and prints no size for it.
UNSIZED = math.ulp(0)

# One of METRICS, or a function that gives a run's points on each test row.
Metric = str | Callable[[Record], np.ndarray]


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
        mean = round(self.mean, 12) + 0.0  # or differences that cancel could print as -0.0
        return f"{mean:{spec}}{bounds}"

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
    return _bootstrap(
        lambda weights: weights @ points.T / weights.sum(1)[:, None], [points.shape[1]]
    )


def score(runs: Iterable[Record], metric: str) -> Estimate:
    """One configuration's "accuracy" or "f1" over its seeds, from the stored predictions."""
    return contrast([(1, runs, metric)]).within(0, 100)


def accuracy(runs: Iterable[Record]) -> Estimate:
    """The accuracy of one configuration over its seeds."""
    return score(runs, "accuracy")


def gain(
    runs: Iterable[Record], baseline: Iterable[Record], metric: Metric = "accuracy"
) -> Estimate:
    """The score of `runs` less that of `baseline`, paired by seed and by test row."""
    runs, baseline = list(runs), list(baseline)
    check_same_data(runs + baseline)
    return contrast([(1, runs, metric), (-1, baseline, metric)])


def contrast(terms: Iterable[tuple[float, Iterable[Record], Metric]]) -> Estimate:
    """A weighted sum of configurations' scores: a mean gain, say, or one gain less another.

    Each term is a weight, one configuration's runs, and their metric. All terms are paired by seed,
    and those on one task by test row. Each task's rows are resampled apart.
    """
    by_rows: dict[str, list[tuple[float, list[list[Record]], Metric]]] = {}
    by_name: dict[str, list[Record]] = {}
    seeds: list[int] = []
    for weight, runs, metric in terms:
        groups = _by_seed(listed := list(runs))
        if list(groups) != (seeds := seeds or list(groups)):
            raise ValueError(
                f"A paired difference needs the same seeds, not {seeds} and {list(groups)}."
            )
        data = listed[0].data
        by_rows.setdefault(_rows_of(data), []).append((weight, list(groups.values()), metric))
        by_name.setdefault(data["name"], []).extend(listed)
    for same_task in by_name.values():
        check_same_data(same_task)
    tasks = list(by_rows.values())

    def scores(*counts: np.ndarray) -> np.ndarray:
        parts = zip(tasks, counts, strict=True)
        return np.sum([w * _scores(arm, m, n) for task, n in parts for w, arm, m in task], axis=0)

    return _bootstrap(scores, [len(arm[0][0].labels) for (_, arm, _), *_ in tasks])


def detectable(effect: Estimate) -> float:
    """The smallest true effect that an interval like this would support four times in five."""
    if (freedom := len(effect.by_seed) - 1) < 1 or effect.low == effect.high:
        return math.nan
    critical = stats.t.ppf(0.975, freedom)
    errors = optimize.brentq(lambda x: stats.nct.sf(critical, freedom, x) - POWER, 0, 2 * critical)
    return float(errors * (effect.high - effect.mean) / critical)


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


def osgr(drops: Mapping[str, Sequence[float]], reading: str = "ratio of sums") -> float:
    """The one-step generalization ratio of a run's `probes["osgr"]`, by either of two readings."""
    validation, batch = np.array(drops["validation_drops"]), np.array(drops["batch_drops"])
    if one_of("reading", reading, OSGR_READINGS) == "ratio of sums":
        return float(validation.sum() / batch.sum())
    return float((validation / batch).mean())


def osgr_by_row(run: Record) -> np.ndarray:
    """Each validation row's part in the ratio of sums, which is their mean: a `Metric`.

    In a record without `row_drops` all rows have the same part, so they add nothing to an interval.
    """
    drops = run.probes["osgr"]
    rows = drops.get("row_drops", [sum(drops["validation_drops"])] * len(run.labels))
    return np.divide(rows, sum(drops["batch_drops"]))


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
    if effect.low == effect.high == 0:
        return "no verdict: the arms never differ"
    if effect.low > 0:
        return "supported" if claimed > 0 else "a gain, where the paper has none"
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
        for scope, fingerprint in (("all", _rows_of(data)), (record.split, data["fingerprint"])):
            seen.setdefault(scope, set()).add(f"{data['name']} ({fingerprint})")
    if found := next((names for names in seen.values() if len(names) > 1), None):
        raise ValueError(
            "These runs cannot be compared, because their data fingerprints differ: "
            f"{', '.join(sorted(found))}. Use one copy of the data, or another runs_dir for this "
            "one."
        )


def _rows_of(data: Mapping[str, Any]) -> str:
    return data.get("test_fingerprint", data["fingerprint"])


def _bootstrap(scores: Callable[..., np.ndarray], rows: Sequence[int]) -> Estimate:
    """`scores` takes, for each task, how often each resample holds each of its `rows`, and gives
    (resamples, seeds)."""
    (by_seed,) = scores(*(np.ones((1, n)) for n in rows))
    seeds, mean, margin = len(by_seed), float(by_seed.mean()), math.nan
    if seeds > 1:
        rng = np.random.default_rng(0)

        def counts(n: int, resamples: int) -> np.ndarray:
            return rng.multinomial(n, np.full(n, 1 / n), resamples) * 1.0

        means = np.concatenate(
            [  # in parts, since QQP has 40,000 rows
                part * scores(*(counts(n, len(part)) for n in rows))
                for part in np.array_split(counts(seeds, RESAMPLES), 10)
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


def _scores(groups: Sequence[Sequence[Record]], metric: Metric, weights: np.ndarray) -> np.ndarray:
    def of(run: Record) -> np.ndarray:
        if callable(metric):
            return weights @ metric(run) / len(run.labels)
        predicted, true = np.array(run.predictions), np.array(run.labels)
        if one_of("metric", metric, METRICS) == "accuracy":
            return 100 * (weights @ (predicted == true)) / len(true)
        if "f1" not in run.metrics:
            raise ValueError(f"F1 needs two classes, and {run.data['name']} has more.")
        return 200 * (weights @ (predicted * true)) / (weights @ (predicted + true)).clip(min=1)

    return np.stack([np.mean([of(run) for run in group], axis=0) for group in groups], axis=1)
