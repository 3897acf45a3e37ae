"""Arms side by side: their scores, their paired differences, and the verdict on each.

A cell is one place where arms are compared, such as P-tuning on SST-2. An effect is a weighted sum
of a cell's arms, most often one arm minus the baseline.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from coregate.report.metrics import Metric, by_row
from coregate.report.stats import Estimate, contrast, gain, score, unit_of
from coregate.report.tables import readable, summary, varying_settings
from coregate.report.verdicts import MARGIN, learned, rule_scores, verdict
from coregate.runs import Record

Weights = Mapping[str, float]


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. `arms` has a row for each arm of each cell, and `effects` likewise."""

    runs: pd.DataFrame
    arms: pd.DataFrame
    effects: pd.DataFrame
    by: list[str]
    metric: str
    unit: str

    @property
    def table(self) -> pd.DataFrame:
        """All of it as one table, for a file. An arm's own effect stands in that arm's row."""
        arms, effects = self.arms.drop(columns="records"), self.effects.drop(columns="paper_note")
        if "arm" not in effects:
            return pd.concat([arms, effects], ignore_index=True)
        return arms.merge(effects.drop(columns="effect"), how="left", on=[*self.by, "arm"])

    def scores(self) -> pd.DataFrame:
        """For display: each arm's scores, and the paper's where it prints one."""
        columns = [*dict.fromkeys([self.metric, "paper", "accuracy"]), "auc", "log_loss"]
        shown = self._indexed(self.arms, "arm")[[*columns, f"{self.unit}s", "collapsed"]]
        return readable(shown.dropna(axis="columns", how="all"))

    def gains(self) -> pd.DataFrame:
        """For display: each effect with its verdict, and the same effect in other metrics."""
        columns = ["gain", "paper_gain", "verdict", "accuracy_gain", "auc_gain", "log_loss_gain"]
        shown = self._indexed(self.effects, "effect").filter(columns)
        shown = shown.rename(columns={"log_loss_gain": "rise_in_log_loss"})  # a rise is no gain
        return readable(shown.dropna(axis="columns", how="all"))

    def baselines(self) -> pd.DataFrame:
        """For display: what each arm trained, beside the scores of the simple rules."""
        rules = pd.DataFrame(rule_scores(arm, self.metric) for arm in self.arms["records"])
        what = self.arms[[*self.by, "arm", "backbone"]].assign(
            trained_parameters=self.arms["trained_parameters"].map("{:,.0f}".format, "ignore")
        )
        return readable(self._indexed(what.join(rules), "arm"), decimals=1)

    def check(self) -> None:
        """Assert what must hold whichever arm wins, and say so."""
        for run in self.runs["record"]:
            assert np.isfinite([step["loss"] for step in run.history]).all(), run
            assert np.isclose(by_row(run, "accuracy").mean(), run.metrics["accuracy"]), run
        same_seed = [*self.by, "seed", *["split"] * (self.unit == "split")]
        for seed, arms in self.runs.groupby(same_seed):
            assert len({run.data["fingerprint"] for run in arms["record"]}) == 1, seed
            for _, alike in arms.groupby(["sampling", "batch_size"]):
                orders = {(len(run.history), run.probes["order"]) for run in alike["record"]}
                assert len(orders) == len(dict(orders)), seed
        print(
            f"All {len(self.runs)} runs have finite losses, and scores that follow from their "
            "predictions.\nThe arms of one seed had the same rows and, under the same sampler and "
            "schedule, the same batches."
        )

    def _indexed(self, table: pd.DataFrame, last: str) -> pd.DataFrame:
        """A column that is the same in every row, such as the only model, is left out."""
        varying = [key for key in self.by if key == "task" or self.arms[key].nunique() > 1]
        return table.set_index([*varying, last]).drop(columns=self.by, errors="ignore")


def compare(
    runs: pd.DataFrame,
    by: Sequence[str],
    baseline: str,
    *,
    favoured: str | None = None,
    effects: Mapping[str, Weights] | None = None,
    printed: pd.DataFrame | None = None,
    metric: str = "accuracy",
    margin: float = MARGIN,
    keep: Sequence[str] = (),
) -> Comparison:
    """Compare the arms within each cell, paired by seed and by test row.

    Args:
        runs: From `results`, with a column "arm". Runs of one arm and seed that differ in further
            settings become arms of their own.
        by: The columns that make a cell, "task" among them.
        baseline: The arm that must beat the simple rules, or else its cell is "not learned". By
            default, the effects are each other arm minus this one.
        favoured: An arm that is claimed to beat all others. The effects are then it minus each.
        effects: In place of either, named weights for arms.
        printed: The paper's scores: columns "arm" and "value", and any of `runs`' to match on. On a
            task that it does not print, an effect is set beside its mean over those that it does.
        metric: What the verdicts are about, "accuracy" or "f1". AUC and log-loss are shown too.
        margin: The size below which an effect counts as none.
        keep: Further columns of `runs` for the table, which are the same throughout an arm.
    """
    by, runs = list(by), _one_configuration_each(runs, by)
    unit = "split" if "split" in runs else "seed"
    arms = summary(runs, [*by, "arm"]).drop(columns="seeds")
    firsts = runs.drop_duplicates([*by, "arm"]).to_dict("records")
    for column in keep:
        arms[column] = [first[column] for first in firsts]
    arms[f"{unit}s"] = [len(set(map(unit_of, records))) for records in arms["records"]]
    if unit == "split":  # each may have several repeats
        arms["runs"] = arms["records"].map(len)
    for name in (metric, "auc", "log_loss"):
        arms[name] = [score(records, name) for records in arms["records"]]
    best = [next(iter(rule_scores(records, metric).items())) for records in arms["records"]]
    arms[["best_rule", "best_rule_score"]] = pd.DataFrame(best)
    arms["backbone"] = ["trained" if first["train_backbone"] else "frozen" for first in firsts]
    arms["trained_parameters"] = [first.get("trained_parameters", math.nan) for first in firsts]
    arms["paper"] = [_printed_effect(printed, f, {f["arm"]: 1}, False) for f in firsts]

    found = []
    for cell, group in arms.groupby(by, sort=False):
        records = dict(zip(group["arm"], group["records"], strict=True))
        is_learned = learned(records.get(baseline, group["records"].iloc[0]), metric)
        arms.loc[group.index, "learned"] = is_learned
        first = firsts[group.index[0]]
        for name, weights, arm in _effects_of(list(records), baseline, favoured, effects):
            on_task = _printed_effect(printed, first, weights, over_tasks=False)
            claimed = _printed_effect(printed, first, weights, over_tasks=math.isnan(on_task))
            ours = _effect(records, weights, metric)
            how: dict[str, Any] = {"unit": unit, "margin": margin, "learned": is_learned}
            how["as_published"] = first.get("as_published", False) and not math.isnan(on_task)
            others = [other for other in ("accuracy", "auc", "log_loss") if other != metric]
            found.append(
                dict(zip(by, cell, strict=True))
                | ({"arm": arm} if arm else {})
                | {"effect": name, "gain": ours, "paper_gain": claimed}
                | {"paper_note": "mean over its own tasks" * math.isnan(on_task)}
                | {"verdict": verdict(ours, claimed, **how)}
                | {f"{other}_gain": _effect(records, weights, other) for other in others}
            )
    columns = None if found else [*by, "effect", "gain", "paper_gain", "paper_note", "verdict"]
    return Comparison(runs, arms, pd.DataFrame(found, columns=columns), by, metric, unit)


def _one_configuration_each(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """A further configuration within an arm is named by how it differs from the arm's first."""
    runs = runs[~runs.assign(record=runs["record"].map(_identity)).duplicated(["arm", "record"])]
    runs = runs.reset_index(drop=True)
    for _, arm in runs.groupby([*by, "arm"]):
        settings = arm[varying_settings(arm, by)].map(str)
        for row, own in settings.iterrows():
            changed = own[own != settings.iloc[0]]
            runs.loc[row, "arm"] += "".join(f", {name}={x}" for name, x in changed.items())
    return runs


def _identity(record: Record) -> str:
    return str((record.config, record.data["fingerprint"]))


def _effects_of(
    arms: list[str], baseline: str, favoured: str | None, named: Mapping[str, Weights] | None
) -> list[tuple[str, Weights, str | None]]:
    """Each effect that a cell has the arms for: its name, its weights, and whose it is."""
    found: list[tuple[str, Weights, str | None]]
    if named:
        found = [(name, weights, None) for name, weights in named.items()]
    elif favoured:
        found = [(f"{favoured} over {a}", {favoured: 1, a: -1}, a) for a in arms if a != favoured]
    else:
        found = [(f"{a} over {baseline}", {a: 1, baseline: -1}, a) for a in arms if a != baseline]
    return [effect for effect in found if effect[1].keys() <= set(arms)]


def _effect(records: Mapping[str, Sequence[Record]], weights: Weights, metric: Metric) -> Estimate:
    """An effect on the seeds that all of its arms have."""
    shared = set.intersection(*(set(map(unit_of, records[arm])) for arm in weights))
    if not shared:
        raise ValueError(f"The arms {list(weights)} have no seed in common to be compared on.")
    paired = [[run for run in records[arm] if unit_of(run) in shared] for arm in weights]
    if list(weights.values()) == [1, -1]:
        return gain(paired[0], paired[1], metric)
    return contrast(zip(weights.values(), paired, [metric] * len(paired), strict=True))


def _printed_effect(
    printed: pd.DataFrame | None, run: Mapping[str, Any], weights: Weights, over_tasks: bool
) -> float:
    """The paper's value of an effect in this run's cell, or its mean over the paper's tasks."""
    if printed is None:
        return math.nan
    where = {key: run[key] for key in printed.columns.drop(["arm", "value", "task"])}
    if not over_tasks:
        where["task"] = run["task"].partition("@")[0]
    rows = printed[(printed[list(where)] == pd.Series(where, dtype=object)).all(axis="columns")]
    by_task = rows.pivot(index="task", columns="arm", values="value").reindex(columns=list(weights))
    return float((by_task * pd.Series(weights)).sum(axis="columns", skipna=False).mean())
