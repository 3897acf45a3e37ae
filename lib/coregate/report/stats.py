"""From records to the arrays that intervals.py takes, paired by seed and by test row.

Few-shot runs have splits in the place of seeds, and the repeats on one split are averaged first.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from coregate.report.intervals import Estimate, estimate, percentage, sum_over_tasks
from coregate.report.metrics import Metric, by_row
from coregate.runs.record import Record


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
    return sum_over_tasks(list(by_task.values()))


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


def unit_of(run: Record) -> int:
    """What pairs a run with another: its few-shot split's seed, or else its own."""
    return run.split.seed if run.split else run.config["settings"]["seed"]


def pair_of(run: Record) -> tuple[int, int]:
    """What a run has in common with its partners in the other arms."""
    return unit_of(run), run.settings.seed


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
