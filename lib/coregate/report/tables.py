"""Records as DataFrames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from coregate.checks import one_of
from coregate.data.tasks import task_title
from coregate.report.stats import Estimate, accuracy, check_same_data, contrast
from coregate.runs import Record, digest
from coregate.settings import Settings

# For each arm, by its name: the settings that make a run one of that arm.
Arms = Mapping[str, Mapping[str, Any]]


def results(records: Sequence[Record], arms: Arms | None = None) -> pd.DataFrame:
    """One row for each run: its task, settings, metrics and the record itself.

    With `arms`, the column "arm" names the one whose settings a run has, or of several the one that
    states the most. Refuses to mix runs on one task whose data fingerprints differ.
    """
    runs = pd.DataFrame(
        {
            "task": record.data["name"],
            **({"split": record.split.seed} if record.split else {}),
            **record.settings.to_json(),
            **record.metrics,
            "collapsed": record.collapsed,
            "record": record,
        }
        for record in records
    )
    for _, same_task in runs.groupby("task"):
        check_same_data(same_task["record"])
    if arms:
        runs["arm"] = [_arm_of(record, arms) for record in records]
    return runs


def _arm_of(record: Record, arms: Arms) -> str:
    own = vars(record.settings)
    fitting = [name for name, settings in arms.items() if settings.items() <= own.items()]
    stated = dict.fromkeys(setting for settings in arms.values() for setting in settings)
    unlisted = ", ".join(f"{setting}={own[setting]}" for setting in stated)
    return max(fitting, key=lambda name: len(arms[name]), default=unlisted)


def varying_settings(runs: pd.DataFrame, by: Sequence[str]) -> list[str]:
    """The settings, beyond `by`, that differ between two runs of one group and one seed."""
    same = [*by, "seed", *["split"] * ("split" in runs)]
    settings = [field.name for field in fields(Settings) if field.name not in same]
    most = runs[settings].map(str).groupby([runs[key] for key in same]).nunique().max()
    return [setting for setting in settings if most[setting] > 1]


def summary(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """One row for each group of `results`, in their order: the accuracy over seeds, as an
    `Estimate`, with the majority class and the number of runs that predict a single class.

    A group that holds several configurations is split by the settings in which they differ.
    """
    further = varying_settings(runs, by)
    return (
        runs.astype(dict.fromkeys({"label_words"} & set(further), str))
        .groupby([*by, *further], sort=False, dropna=False)
        .agg(
            records=("record", tuple),
            seeds=("seed", "size"),
            majority=("majority", "first"),
            collapsed=("collapsed", "sum"),
        )
        .assign(accuracy=lambda groups: groups["records"].map(accuracy))
        .reset_index()
    )


def effects(
    arms: pd.DataFrame, weights: Mapping[str, Mapping[str, float]], by: Sequence[str]
) -> pd.DataFrame:
    """For each group of a `summary`, each named weighted sum of the accuracies in column "arm"."""
    found = []
    for cell, group in arms.groupby(list(by), sort=False):
        records = dict(zip(group["arm"], group["records"], strict=True))
        for name, terms in weights.items():
            gain = contrast((weight, records[arm], "accuracy") for arm, weight in terms.items())
            found.append((*cell, name, gain))
    return pd.DataFrame(found, columns=[*by, "effect", "gain"])


def best_on_dev(records: Iterable[Record]) -> list[Record]:
    """Of few-shot runs that tried several settings, each split's best by its dev rows.

    A setting is judged by its mean over the repeats, all of which are returned. The first of two
    equal settings wins.
    """
    tried: dict[object, dict[str, list[Record]]] = {}
    for record in records:
        setting = digest(record.settings.to_json() | {"seed": None})
        tried.setdefault(record.split, {}).setdefault(setting, []).append(record)

    def dev_score(repeats: list[Record]) -> float:
        return fmean(record.metrics["dev_score"] for record in repeats)

    return [record for split in tried.values() for record in max(split.values(), key=dev_score)]


def changed_by(records: Iterable[Record], control: str) -> float:
    """The predictions, in an average gated run, that change under a control of `probes["gate"]`.

    "swapped" and "averaged" replace a row's own gate. "jittered" shows what bf16's rounding does
    by itself. Runs in fp32 do not take it, and if all are, the answer is NaN.
    """
    one_of("control", control, ("swapped", "averaged", "jittered"))
    changed = [
        np.not_equal(record.probes["gate"][control]["predictions"], record.predictions).sum()
        for record in records
        if control in record.probes["gate"]
    ]
    return fmean(changed) if changed else np.nan


def readable(table: pd.DataFrame, decimals: int = 2) -> pd.DataFrame:
    """A table for display: scores rounded, estimates with their intervals, gaps blank.

    In the index, tasks get their usual spelling, and models lose their owner's name unless it is
    needed to tell them apart.
    """

    def cell(value: object) -> object:
        if isinstance(value, Estimate | float):
            mean = value.mean if isinstance(value, Estimate) else value
            return "" if pd.isna(mean) else f"{value:.{decimals}f}"
        return value

    if "model" in table.index.names:
        short = {name: PurePath(name).name or name for name in table.index.unique("model")}
        if len(set(short.values())) == len(short):
            table = table.rename(index=short, level="model")
    if "task" in table.index.names:
        table = table.rename(index=task_title, level="task")
    return table.map(cell).rename(columns=lambda name: name.replace("_", " "))
