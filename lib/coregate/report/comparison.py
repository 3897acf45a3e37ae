"""Arms side by side: their scores, their paired differences, and the verdict on each.

A cell is one place where arms are compared, such as P-tuning on SST-2. An effect is a weighted sum
of a cell's arms, most often one arm minus the baseline.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from coregate.data.catalog import base_name, task_title
from coregate.report.metrics import METRIC_NAMES, by_row
from coregate.report.stats import Estimate, contrast, gain, score, unit_of
from coregate.report.tables import PROMPT_NAMES, readable, summary, varying_settings
from coregate.report.verdicts import MARGIN, Claim, as_text, learned, rule_scores, verdict
from coregate.runs.record import Record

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
        arms = self.arms.drop(columns="records")
        effects = self.effects.drop(columns=["terms", "learned", "as_published"])
        if "arm" not in effects:
            return pd.concat([arms, effects], ignore_index=True)
        return arms.merge(effects.drop(columns="effect"), how="left", on=[*self.by, "arm"])

    def paper_table(self) -> pd.DataFrame:
        """Mean scores as the papers print them: a row for each arm, a column for each task.

        Unless all rest on equally many seeds or splits, each is text with its count.
        """
        scores: list[Any] = [ours.mean for ours in self.arms[self.metric]]
        counts = self.arms[f"{self.unit}s"]
        if counts.nunique() > 1:
            scores = [f"{mean:.2f} (n = {n})" for mean, n in zip(scores, counts, strict=True)]
        means = self.arms.assign(
            score=scores,
            task=self.arms["task"].map(task_title),
            setting=[
                describe(arm, [k for k in self.by if k != "task"])
                for _, arm in self.arms.iterrows()
            ],
        )
        rows = ["setting", "arm"] if means["setting"].nunique() > 1 else ["arm"]
        return means.pivot_table("score", rows, "task", aggfunc="first", sort=False)

    def claims(
        self,
        question: str,
        effect: str,
        *,
        metric: str | None = None,
        margin: float = MARGIN,
        primary: Mapping[str, int] | None = None,
        pool: str | None = None,
        **where: Any,
    ) -> list[Claim]:
        """`question`, answered by one of the effects in each cell that was learned.

        Args:
            question: One that the paper answers with yes.
            effect: The name of the effect that is then above zero.
            metric: What to judge by, if not the comparison's own.
            margin: The size below which the effect counts as none.
            primary: The claim's number in the study, under the end of its cell's description.
            pool: A column of `by`, over whose cells the effect is averaged.
            where: The values that a cell must have.
        """
        metric, keys = metric or self.metric, [key for key in self.by if key != pool]
        effects = self.effects[(self.effects["effect"] == effect) & self.effects["learned"]]
        for key, value in where.items():
            effects = effects[effects[key] == value]
        claims = []
        for _, cells in effects.groupby(keys, sort=False):
            first = cells.iloc[0]
            if pool and len(cells) < 2:
                continue
            terms = [(w / len(cells), runs) for own in cells["terms"] for w, runs in own]
            theirs = cells["paper_gain"].mean(skipna=False)
            measure = f"points of {METRIC_NAMES[metric]}"
            if metric == "log_loss":  # where less is better, and the papers print nothing
                terms, theirs = [(-weight, runs) for weight, runs in terms], math.nan
                measure = "nats of log-loss saved"
            ours = _effect(terms, metric)
            how = {"as_published": first["as_published"], "unit": self.unit, "margin": margin}
            said = verdict(ours, theirs if metric == self.metric else math.nan, **how)
            place = describe(first, keys, terms[0][1][0])
            number = next((n for end, n in (primary or {}).items() if place.endswith(end)), None)
            note = "" if metric == self.metric else f"of {METRIC_NAMES[self.metric]}"
            claims.append(
                Claim(question, place, ours, said, measure, self.unit, margin, theirs, note, number)
            )
        return claims

    def disagreements(self, arm: str, other: str) -> pd.DataFrame:
        """The test rows on which two arms predict differently, the most often first.

        Each has its number, its label, and the share of the seeds under which the arms differ and
        under which each is right.
        """
        tables = []
        for cell, group in self.arms.groupby(self.by, sort=False):
            by_arm = dict(zip(group["arm"], group["records"], strict=True))
            if arm in by_arm and other in by_arm:
                theirs = {_pair_of(r): r.predictions for r in by_arm[other]}
                pairs = [
                    (r.predictions, theirs[_pair_of(r)])
                    for r in by_arm[arm]
                    if _pair_of(r) in theirs
                ]
                a, b = np.array(pairs).transpose(1, 0, 2)  # each (seeds, rows)
                labels = np.array(by_arm[arm][0].labels)
                rows = {"row": range(len(labels)), "label": labels, "differ": (a != b).mean(0)}
                rows |= {arm: (a == labels).mean(0), other: (b == labels).mean(0)}
                tables.append(pd.DataFrame(dict(zip(self.by, cell, strict=True)) | rows))
        if not tables:
            raise ValueError(
                f"No cell has both {arm!r} and {other!r}, among {set(self.arms['arm'])}."
            )
        table = pd.concat(tables, ignore_index=True).query("differ > 0")
        return table.sort_values("differ", ascending=False, kind="stable", ignore_index=True)

    def caveats(self) -> list[str]:
        """Lines of Markdown on unlearned cells, collapsed runs, and pairs in two precisions."""
        lines, unlearned = [], self.arms[~self.arms["learned"].astype(bool)]
        if len(unlearned):
            anywhere = self.arms.groupby("task")["learned"].any()
            places = (
                describe(arm, self.by if anywhere[arm["task"]] else ["task"])
                for _, arm in unlearned.iterrows()
            )
            lines.append(
                f"- **No verdict on {as_text('; '.join(dict.fromkeys(places)))}.** There the "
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
        columns = list(dict.fromkeys([self.metric, "paper", "accuracy", "auc", "log_loss"]))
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
        rules = pd.DataFrame(
            rule_scores(arm, "f1" if self.metric == "f1" else "accuracy")
            for arm in self.arms["records"]
        )
        what = self.arms[[*self.by, "arm", f"{self.unit}s", "backbone"]].assign(
            trained_parameters=self.arms["trained_parameters"].map("{:,.0f}".format, "ignore")
        )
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
    by, runs = list(by), _one_configuration_each(runs, by)
    cell_numbers = runs.groupby(by, sort=False, dropna=False).ngroup()
    runs = runs.iloc[cell_numbers.argsort(kind="stable")]  # a cell's arms stand together
    unit = "split" if "split" in runs else "seed"
    arms = summary(runs, [*by, "arm"]).drop(columns="seeds")
    firsts = runs.drop_duplicates([*by, "arm"]).to_dict("records")
    arms[f"{unit}s"] = [len(set(map(unit_of, records))) for records in arms["records"]]
    if unit == "split":  # each may have several repeats
        arms["runs"] = arms["records"].map(len)
    for name in dict.fromkeys([metric, "auc", "log_loss"]):
        arms[name] = [score(records, name) for records in arms["records"]]
    best = [
        next(iter(rule_scores(records, "f1" if metric == "f1" else "accuracy").items()))
        for records in arms["records"]
    ]
    arms[["best_rule", "best_rule_score"]] = pd.DataFrame(best)
    arms["backbone"] = ["trained" if first["train_backbone"] else "frozen" for first in firsts]
    arms["trained_parameters"] = [first.get("trained_parameters", math.nan) for first in firsts]
    arms["paper"] = [_printed_effect(printed, f, {f["arm"]: 1}) for f in firsts]

    rows = []
    for cell, group in arms.groupby(by, sort=False):
        records = dict(zip(group["arm"], group["records"], strict=True))
        # Always answering yes can have a high F1, and a constant answer has no AUC to beat.
        judged_by = "accuracy" if metric == "accuracy" else "balanced_accuracy"
        is_learned = learned(records.get(baseline, group["records"].iloc[0]), judged_by)
        arms.loc[group.index, "learned"] = is_learned
        first = firsts[group.index[0]]
        for name, weights, arm in _effects_of(list(records), baseline, favoured, effects):
            claimed = _printed_effect(printed, first, weights)
            terms = [(weight, records[own]) for own, weight in weights.items()]
            ours = _effect(terms, metric)
            how = {"learned": is_learned}
            how["as_published"] = first.get("as_published", False) and not math.isnan(claimed)
            others = [other for other in ("accuracy", "auc", "log_loss") if other != metric]
            rows.append(
                dict(zip(by, cell, strict=True))
                | ({"arm": arm} if arm else {})
                | {"effect": name, "gain": ours, "paper_gain": claimed}
                | {"verdict": verdict(ours, claimed, unit=unit, margin=margin, **how)}
                | {f"{other}_gain": _effect(terms, other) for other in others}
                | {"terms": terms, **how}
            )
    empty = [*by, "effect", "gain", "paper_gain", "verdict", "terms", "learned"]
    table = pd.DataFrame(rows, columns=None if rows else [*empty, "as_published"])
    return Comparison(runs, arms, table.astype({"learned": bool}), by, metric, unit)


def findings(comparison: Comparison) -> list[str]:
    """A Markdown list: each effect with its verdict, and then the cells that were not learned."""
    lines = [
        f"- {claim}"
        for effect in comparison.effects["effect"].unique()
        for claim in comparison.claims(f"{effect}: is it above zero?", effect)
    ]
    return lines + comparison.caveats()


def describe(cell: Any, keys: Sequence[str], run: Record | None = None) -> str:
    """A cell in words, such as "gpt2 on SST-2, P-tuning". `run` is one of its runs."""
    model = run.settings.model if run else cell["model"] if "model" in keys else ""
    task = task_title(cell["task"]) if "task" in keys else ""
    rest = [
        PROMPT_NAMES.get(cell[key], str(cell[key])) for key in keys if key not in ("model", "task")
    ]
    return ", ".join(filter(None, [" on ".join(filter(None, [PurePath(model).name, task])), *rest]))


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
    effects: list[tuple[str, Weights, str | None]]
    if named:
        effects = [(name, weights, None) for name, weights in named.items()]
    elif favoured:
        effects = [(f"{favoured} over {a}", {favoured: 1, a: -1}, a) for a in arms if a != favoured]
    else:
        effects = [(f"{a} over {baseline}", {a: 1, baseline: -1}, a) for a in arms if a != baseline]
    return [effect for effect in effects if effect[1].keys() <= set(arms)]


def _effect(terms: Sequence[tuple[float, Sequence[Record]]], metric: str) -> Estimate:
    """A weighted sum of arms, on the seeds, or the splits' repeats, that all of them have."""
    shared = set.intersection(*(set(map(_pair_of, runs)) for _, runs in terms))
    if not shared:
        raise ValueError("The arms of an effect have no seed in common to be compared on.")
    paired = [(w, [run for run in runs if _pair_of(run) in shared], metric) for w, runs in terms]
    if [weight for weight, _ in terms] == [1, -1]:
        return gain(paired[0][1], paired[1][1], metric)
    return contrast(paired)


def _pair_of(run: Record) -> tuple[int, int]:
    """What a run has in common with its partners in the other arms."""
    return unit_of(run), run.settings.seed


def _printed_effect(
    printed: pd.DataFrame | None, run: Mapping[str, Any], weights: Weights
) -> float:
    """The paper's value of an effect in this run's cell, or NaN if it does not print that cell."""
    if printed is None:
        return math.nan
    where = {key: run[key] for key in printed.columns.drop(["arm", "value"])}
    where["task"] = base_name(run["task"])
    rows = printed[(printed[list(where)] == pd.Series(where, dtype=object)).all(axis="columns")]
    scores = dict(zip(rows["arm"], rows["value"], strict=True))
    return sum(weight * scores.get(arm, math.nan) for arm, weight in weights.items())
