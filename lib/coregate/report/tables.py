"""Records as DataFrames, and the papers' printed tables likewise."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from coregate.classifier.settings import Settings
from coregate.data.catalog import task_title
from coregate.report.intervals import Estimate, over_seeds
from coregate.report.stats import check_same_data, gain, score
from coregate.runs.jobs import digest
from coregate.runs.record import Record
from coregate.utils.checks import one_of

PROMPT_NAMES = {"p-tuning": "P-tuning", "softprompt": "Softprompt", "prefix": "Prefix"}
VALUES = ("value", "std")  # of a printed table; its other columns say where they stand
_PAPERS = Path(__file__).parent / "papers"
# For each arm, by its name: the settings that make a run one of that arm.
Arms = Mapping[str, Mapping[str, Any]]


def results(records: Sequence[Record], arms: Arms | None = None) -> pd.DataFrame:
    """One row for each run: its task, settings, metrics and the record itself.

    With `arms`, the column "arm" names the one whose settings a run has, or of several the one that
    states the most. Refuses one model's runs on one task, if their data fingerprints differ.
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
    for _, same_task in runs.groupby(["task", "model"]):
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
        .assign(accuracy=lambda groups: groups["records"].map(lambda x: score(x, "accuracy")))
        .reset_index()
    )


def rescored(
    runs: pd.DataFrame, arm: str, name: str, how: Callable[[Record], Record]
) -> pd.DataFrame:
    """`runs` with one more arm, `name`: the runs of `arm` as `how` scores them.

    `how` is such as `Record.early_stopped` or `Record.with_another_gate`.
    """
    added = runs[runs["arm"] == arm].assign(arm=name)
    added["record"] = [how(record) for record in added["record"]]
    return pd.concat([runs, added], ignore_index=True)


def curves(runs: pd.DataFrame, by: Sequence[str], baseline: str) -> pd.DataFrame:
    """For each cell, arm and step of the runs' held-out curves, the scores with their intervals.

    `auc_gain` is the paired difference from `baseline`, and `training_loss` the mean since the last
    point.
    """
    rows = []
    for cell, in_cell in runs.groupby(list(by), sort=False):
        arms = {name: list(arm["record"]) for name, arm in in_cell.groupby("arm", sort=False)}
        for name, records in arms.items():
            for before, step in pairwise([0, *records[0].curve_steps]):
                then = [record.at(step) for record in records]
                losses = ([x["loss"] for x in record.history[before:step]] for record in records)
                row = dict(zip(by, cell, strict=True)) | {"arm": name, "step": step}
                row["training_loss"] = over_seeds(map(fmean, losses))
                row |= {metric: score(then, metric) for metric in ("log_loss", "auc", "accuracy")}
                if name != baseline:
                    row["auc_gain"] = gain(then, [run.at(step) for run in arms[baseline]], "auc")
                rows.append(row)
    return pd.DataFrame(rows)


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


def gate_swaps(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """For each group of gated runs: how much the gate varies, and whether a row needs its own.

    `spread` is a weight's standard deviation between test rows. The counts are the predictions that
    change under another row's gate, under the mean gate, and in bf16 runs by rounding alone.
    """
    controls = {"swapped": "another_gate", "averaged": "mean_gate", "jittered": "rounding_alone"}
    rows = []
    for cell, group in runs.groupby(list(by), sort=False):
        gates = [record.probes["gate"] for record in group["record"]]
        row = dict(zip(by, cell, strict=True))
        row["mean_weight"] = np.mean([gate["mean"] for gate in gates])
        row["spread"] = np.mean([gate["std"] for gate in gates])
        row["predictions"] = sum(len(record.labels) for record in group["record"])
        for control, name in controls.items():
            changed = [
                np.not_equal(gate[control]["predictions"], record.predictions).sum()
                for gate, record in zip(gates, group["record"], strict=True)
                if control in gate
            ]
            row[name] = int(sum(changed)) if changed else None
        rows.append(row)
    columns = [*by, "mean_weight", "spread", "predictions", *controls.values()]
    return pd.DataFrame(rows, columns=columns, dtype=object).set_index(list(by))


def published(table: str) -> pd.DataFrame:
    """A table that a paper prints, such as "core_table1", with one value in each row."""
    one_of("table", table, sorted(path.stem for path in _PAPERS.glob("*.csv")))
    return pd.read_csv(_PAPERS / f"{table}.csv")


def printed_arms(arms: Mapping[str, Any], *tables: str, column: str | None = None) -> pd.DataFrame:
    """Printed scores as `compare` takes them: each under the name of the arm that it belongs to.

    `arms` gives each arm's settings, which must all be columns of the tables. With `column`, it
    maps that column's values to arms' names instead.
    """
    rows = pd.concat(map(published, tables), ignore_index=True)
    if "statistic" in rows:
        place = [key for key in rows if key not in ("statistic", "value")]
        spreads = rows.loc[rows["statistic"] == "std", [*place, "value"]]
        rows = rows[rows["statistic"] == "mean"].merge(
            spreads.rename(columns={"value": "std"}), how="left"
        )
    if column:
        names = rows.pop(column).map(dict(arms))
    else:
        names = pd.Series(None, rows.index, dtype=object)
        for name, settings in arms.items():
            if settings.keys() <= set(rows):
                names[(rows[list(settings)] == pd.Series(settings)).all(axis="columns")] = name
    rows = rows.rename(columns={"model": "paper_model", "method": "prompt"}).assign(arm=names)
    return rows.filter(["paper_model", "task", "prompt", "arm", *VALUES]).dropna(subset="arm")


def readable(table: pd.DataFrame, decimals: int = 2) -> pd.DataFrame:
    """A table for display: scores rounded, estimates with their intervals, gaps blank.

    In the index, tasks get their usual spelling, and models lose their owner's name unless it is
    needed to tell them apart.
    """

    def cell(value: object) -> object:
        if isinstance(value, Estimate | float):
            mean = value.mean if isinstance(value, Estimate) else value
            return "" if pd.isna(mean) else f"{value:.{decimals}f}"
        return "" if value is None else value

    if "model" in table.index.names:
        short = {name: PurePath(name).name or name for name in table.index.unique("model")}
        if len(set(short.values())) == len(short):
            table = table.rename(index=short, level="model")
    if "task" in table.index.names:
        table = table.rename(index=task_title, level="task")
    return table.map(cell).rename(columns=lambda name: str(name).replace("_", " "))
