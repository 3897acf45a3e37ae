"""Arms side by side: their scores, their paired differences, and the verdict on each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from coregate.data.catalog import base_name
from coregate.report.effects import Arm, Effect, describe
from coregate.report.metrics import METRIC_NAMES, by_row
from coregate.report.printed import side_by_side
from coregate.report.stats import pair_of, score, unit_of
from coregate.report.tables import VALUES, readable, varying_settings
from coregate.report.verdicts import MARGIN, Claim, as_text, learned, rule_scores

Weights = Mapping[str, float]
SHOWN_METRICS = ("accuracy", "auc", "log_loss")


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. `by` names the columns of `runs` that make a cell."""

    runs: pd.DataFrame
    arms: list[Arm]
    effects: list[Effect]
    by: list[str]
    metric: str
    margin: float
    printed: pd.DataFrame

    @property
    def unit(self) -> str:
        """What the intervals are over."""
        return "split" if "split" in self.runs else "seed"

    @cached_property
    def arm_table(self) -> pd.DataFrame:
        """A row of scores for each of `arms`."""
        return pd.DataFrame(map(self._row_of_arm, self.arms))

    @cached_property
    def effect_table(self) -> pd.DataFrame:
        """A row for each of `effects`, with its verdict and the same effect in other metrics."""
        rows = []
        for effect in self.effects:
            ours = effect.estimate(self.metric)
            row = effect.first.cell | ({"arm": effect.arm} if effect.arm else {})
            row |= {"effect": effect.name, "gain": ours, "paper_gain": effect.paper}
            row["verdict"] = effect.verdict(ours, effect.paper, self.margin, self.unit)
            others = [metric for metric in SHOWN_METRICS if metric != self.metric]
            rows.append(row | {f"{metric}_gain": effect.estimate(metric) for metric in others})
        empty = [*self.by, "effect", "gain", "paper_gain", "verdict"]
        return pd.DataFrame(rows, columns=None if rows else empty)

    @property
    def table(self) -> pd.DataFrame:
        """All of it as one table, for a file. An arm's own effect stands in that arm's row."""
        arms, effects = self.arm_table, self.effect_table
        if "arm" not in effects:
            return pd.concat([arms, effects], ignore_index=True)
        return arms.merge(effects.drop(columns="effect"), how="left", on=[*self.by, "arm"])

    def paper_table(self, model: str = "") -> pd.DataFrame:
        """The paper's table with our scores beside it. `model` names the paper's own."""
        return side_by_side(self.runs, self.by, self.metric, self.printed, model)

    def claims(
        self,
        question: str,
        effect: str,
        *,
        metric: str | None = None,
        margin: float | None = None,
        pool: str | None = None,
        **where: Any,
    ) -> list[Claim]:
        """`question`, answered by one of the effects in each cell that was learned.

        Args:
            question: One that the paper answers with yes.
            effect: The name of the effect that is then above zero.
            metric: What to judge by, if not the comparison's own.
            margin: The size below which the effect counts as none, likewise.
            pool: A column of `by`, over whose cells the effect is averaged.
            where: The values that a cell must have.
        """
        metric, margin = metric or self.metric, self.margin if margin is None else margin
        keys = [key for key in self.by if key != pool]
        by_cell: dict[tuple[Any, ...], list[Effect]] = {}
        for own in self.effects:
            if own.name == effect and own.first.learned and where.items() <= own.first.cell.items():
                by_cell.setdefault(tuple(own.first.cell[key] for key in keys), []).append(own)

        is_loss = metric == "log_loss"  # where less is better, and the papers print nothing
        measure = "nats of log-loss saved" if is_loss else f"points of {METRIC_NAMES[metric]}"
        note = "" if metric == self.metric else f"of {METRIC_NAMES[self.metric]}"
        claims = []
        for cell, parts in by_cell.items():
            if pool and len(parts) < 2:
                continue
            share = (-1 if is_loss else 1) / len(parts)
            mean = Effect(effect, [(share * w, arm) for part in parts for w, arm in part.terms])
            ours, paper = mean.estimate(metric), math.nan if is_loss else mean.paper
            verdict = mean.verdict(ours, math.nan if note else paper, margin, self.unit)
            place = describe(mean.first.cell, keys, mean.first.records[0])
            about = dict(zip(keys, cell, strict=True))
            about |= {"effect": effect, "metric": metric, "profile": mean.first.profile}
            claims.append(
                Claim(
                    question, place, ours, verdict, measure, self.unit, margin, paper, note, about
                )
            )
        return claims

    def disagreements(self, arm: str, other: str) -> pd.DataFrame:
        """The test rows on which two arms predict differently, the most often first.

        Each has its number, its label, and the share of the seeds under which the arms differ and
        under which each is right.
        """
        tables = []
        for first, second in product(self.arms, repeat=2):
            if (first.name, second.name) == (arm, other) and first.cell == second.cell:
                partners = {pair_of(run): run for run in second.records}
                paired = [run for run in first.records if pair_of(run) in partners]
                a = np.array([run.predictions for run in paired])  # (seeds, rows)
                b = np.array([partners[pair_of(run)].predictions for run in paired])
                labels = np.array(paired[0].labels)
                rows = {"row": range(len(labels)), "label": labels, "differ": (a != b).mean(0)}
                rows |= {arm: (a == labels).mean(0), other: (b == labels).mean(0)}
                tables.append(pd.DataFrame(first.cell | rows))
        if not tables:
            names = {own.name for own in self.arms}
            raise ValueError(f"No cell has both {arm!r} and {other!r}, among {names}.")
        table = pd.concat(tables, ignore_index=True).query("differ > 0")
        return table.sort_values("differ", ascending=False, kind="stable", ignore_index=True)

    def caveats(self) -> list[str]:
        """Lines of Markdown on unlearned cells, collapsed runs, and pairs in two precisions."""
        lines, learned_tasks = [], {arm.cell["task"] for arm in self.arms if arm.learned}
        unlearned = [
            describe(arm.cell, self.by if arm.cell["task"] in learned_tasks else ["task"])
            for arm in self.arms
            if not arm.learned
        ]
        if unlearned:
            lines.append(
                f"- **No verdict on {as_text('; '.join(dict.fromkeys(unlearned)))}.** There the "
                "baseline does not clearly beat the best rule that uses no language model."
            )
        collapsed = self.runs["collapsed"].sum()
        if collapsed:
            lines.append(
                f"- {collapsed} of the {len(self.runs)} runs gave one class for every row."
            )
        precisions = self.runs["record"].map(lambda run: run.provenance.get("precision"))
        in_pair = precisions.groupby([self.runs[key] for key in self._pair_keys]).transform(
            "nunique"
        )
        mixed = [describe(run, self.by) for _, run in self.runs[in_pair > 1].iterrows()]
        if mixed:
            lines.append(
                f"- On {as_text('; '.join(dict.fromkeys(mixed)))}, some arms were trained in bf16 "
                "and their partners in fp32, so they differ in precision as well as in method."
            )
        return lines

    def scores(self) -> pd.DataFrame:
        """For display: each arm's scores, and the paper's where it prints one."""
        columns = list(dict.fromkeys([self.metric, "paper", *SHOWN_METRICS]))
        shown = self._indexed(self.arm_table, "arm")[[*columns, f"{self.unit}s", "collapsed"]]
        return readable(shown.dropna(axis="columns", how="all"))

    def gains(self) -> pd.DataFrame:
        """For display: each effect with its verdict, and the same effect in other metrics."""
        shown = self._indexed(self.effect_table, "effect").drop(columns="arm", errors="ignore")
        shown = shown.rename(columns={"log_loss_gain": "rise_in_log_loss"})  # a rise is no gain
        return readable(shown.dropna(axis="columns", how="all"))

    def baselines(self) -> pd.DataFrame:
        """For display: what each arm trained, beside the scores of the simple rules."""
        what = self.arm_table[[*self.by, "arm", f"{self.unit}s", "backbone"]].assign(
            trained_parameters=self.arm_table["trained_parameters"].map("{:,.0f}".format, "ignore")
        )
        rules = pd.DataFrame(map(self._rule_scores, self.arms))
        return readable(self._indexed(what.join(rules), "arm"), decimals=1)

    def check(self) -> None:
        """Assert what must hold whichever arm wins, and say so."""
        for run in self.runs["record"]:
            assert np.isfinite([step["loss"] for step in run.history]).all(), run
            assert np.isclose(by_row(run, "accuracy").mean(), run.metrics["accuracy"]), run
        for seed, arms in self.runs.groupby(self._pair_keys):
            assert len({run.data["fingerprint"] for run in arms["record"]}) == 1, seed
            for _, alike in arms.groupby(["sampling", "batch_size"]):
                orders = {(len(run.history), run.probes["order"]) for run in alike["record"]}
                assert len(orders) == len(dict(orders)), seed
        print(
            f"All {len(self.runs)} runs have finite losses, and scores that follow from their "
            "predictions.\nThe arms of one seed had the same rows and, under the same sampler and "
            "schedule, the same batches."
        )

    @property
    def _pair_keys(self) -> list[str]:
        """The columns in which a run agrees with its partners in the other arms."""
        return [*self.by, "seed", "split"] if self.unit == "split" else [*self.by, "seed"]

    def _rule_scores(self, arm: Arm) -> dict[str, float]:
        return rule_scores(arm.records, "f1" if self.metric == "f1" else "accuracy")

    def _row_of_arm(self, arm: Arm) -> dict[str, Any]:
        records, first = arm.records, arm.records[0]
        row = arm.cell | {"arm": arm.name, "majority": first.metrics["majority"]}
        row["collapsed"] = sum(record.collapsed for record in records)
        row["accuracy"] = score(records, "accuracy")
        row[f"{self.unit}s"] = len(set(map(unit_of, records)))
        if self.unit == "split":  # each may have several repeats
            row["runs"] = len(records)
        row |= {metric: score(records, metric) for metric in (self.metric, "auc", "log_loss")}
        row["best_rule"], row["best_rule_score"] = next(iter(self._rule_scores(arm).items()))
        row["backbone"] = "trained" if first.settings.train_backbone else "frozen"
        row["trained_parameters"] = first.metrics.get("trained_parameters", math.nan)
        return row | {"paper": arm.paper, "learned": arm.learned}

    def _indexed(self, table: pd.DataFrame, last: str) -> pd.DataFrame:
        """A column that is the same in every row, such as the only model, is left out."""
        varying = [key for key in self.by if key == "task" or self.runs[key].nunique() > 1]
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
        printed: The paper's scores: columns "arm" and "value", and any of `runs`' to match on.
            A task that the paper lacks gets no number of the paper's.
        metric: What the verdicts are about, "accuracy", "f1" or "auc". The others are shown too.
        margin: The size below which an effect counts as none.
    """
    runs = _one_configuration_each(runs, by)
    if printed is None:
        printed = pd.DataFrame(columns=["task", "arm", "value"])
    arms: list[Arm] = []
    found: list[Effect] = []
    for values, in_cell in runs.groupby(list(by), sort=False, dropna=False):
        by_name = dict(iter(in_cell.groupby("arm", sort=False)))
        # Always answering yes can have a high F1, and a constant answer has no AUC to beat.
        judged_by = "accuracy" if metric == "accuracy" else "balanced_accuracy"
        judged = by_name.get(baseline, next(iter(by_name.values())))
        is_learned = learned(judged["record"], judged_by)
        cell, named = dict(zip(by, values, strict=True)), {}
        for name, own in by_name.items():
            first = own.iloc[0]
            scale = bool(first.get("as_published", False)), first.get("profile", "")
            paper = _printed_score(printed, first)
            named[name] = Arm(cell, name, tuple(own["record"]), paper, is_learned, *scale)
        arms += named.values()
        found += _effects_of(named, baseline, favoured, effects)
    return Comparison(runs, arms, found, list(by), metric, margin, printed)


def findings(comparison: Comparison) -> list[str]:
    """A Markdown list: each effect with its verdict, and then the cells that were not learned."""
    lines = [
        f"- {claim}"
        for effect in dict.fromkeys(effect.name for effect in comparison.effects)
        for claim in comparison.claims(f"{effect}: is it above zero?", effect)
    ]
    return lines + comparison.caveats()


def _one_configuration_each(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """A further configuration within an arm is named by how it differs from the arm's first."""
    requests = [str((record.config, record.data["fingerprint"])) for record in runs["record"]]
    runs = runs[~runs.assign(request=requests).duplicated([*by, "arm", "request"])]
    runs = runs.reset_index(drop=True)
    for _, arm in runs.groupby([*by, "arm"]):
        settings = arm[varying_settings(arm, by)].map(str)
        for row, own in settings.iterrows():
            changed = own[own != settings.iloc[0]]
            runs.loc[row, "arm"] += "".join(f", {name}={x}" for name, x in changed.items())
    return runs


def _effects_of(
    arms: Mapping[str, Arm],
    baseline: str,
    favoured: str | None,
    named: Mapping[str, Weights] | None,
) -> list[Effect]:
    """Each effect that a cell has the arms for."""
    wanted: list[tuple[str, Weights, str | None]]
    if named:
        wanted = [(name, weights, None) for name, weights in named.items()]
    elif favoured:
        wanted = [(f"{favoured} over {a}", {favoured: 1, a: -1}, a) for a in arms if a != favoured]
    else:
        wanted = [(f"{a} over {baseline}", {a: 1, baseline: -1}, a) for a in arms if a != baseline]
    return [
        Effect(name, [(weight, arms[arm]) for arm, weight in weights.items()], whose)
        for name, weights, whose in wanted
        if weights.keys() <= arms.keys()
    ]


def _printed_score(printed: pd.DataFrame, run: pd.Series) -> float:
    """What the paper prints for this run's arm and cell, or NaN."""
    where = {key: run[key] for key in printed.columns if key not in VALUES}
    where["task"] = base_name(run["task"])
    rows = printed[(printed[list(where)] == pd.Series(where, dtype=object)).all(axis="columns")]
    return float(rows["value"].mean())
