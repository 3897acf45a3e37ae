"""A comparison as a figure and as sentences."""

import math
import re
from pathlib import PurePath
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from coregate.data.tasks import task_title
from coregate.report.comparison import Comparison
from coregate.report.metrics import METRIC_NAMES
from coregate.report.plots import interval_plot
from coregate.report.verdicts import NOT_LEARNED
from coregate.runs import Record

PROMPT_NAMES = {"p-tuning": "P-tuning", "softprompt": "Softprompt", "prefix": "Prefix"}


def comparison_plot(comparison: Comparison, title: str) -> Figure:
    """For each model and task, the arms' scores on the left and the effects on the right."""
    metric, keys = comparison.metric, [key for key in comparison.by if key != "prompt"]
    panels = comparison.arms.groupby(keys, sort=False)
    heights = [0.95 + 0.36 * len(arms) for _, arms in panels]
    figure = plt.figure(figsize=(10, sum(heights) + 0.8))
    axes = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights)
    legends = []
    for (left, right), (cell, arms) in zip(axes, panels, strict=True):
        methods = [_method(records[0]) for records in arms["records"]]
        rule = arms.iloc[0]
        reference = (rule["best_rule_score"], "best simple rule; no gain")
        labels = _labels(comparison, arms, "arm")
        scores = list(arms[metric]), methods, list(arms["paper"])
        legends.append(interval_plot(left, labels, *scores, reference, comparison.unit))
        left.set_title(_where(rule, keys, with_model=True), loc="left")
        name = METRIC_NAMES[metric]
        left.set_xlabel(f"{name[0].upper()}{name[1:]} (%); dashed: {rule['best_rule']}")

        effects = comparison.effects[(comparison.effects[keys] == list(cell)).all(axis="columns")]
        claimed = max(methods, key=lambda method: method != "baseline")
        by_arm = {arm: m for arm, m in zip(arms["arm"], methods, strict=True) if m != "baseline"}
        methods = [by_arm.get(effect.get("arm"), claimed) for _, effect in effects.iterrows()]
        labels = [label.replace(" over ", "\nover ") if len(label) > 28 else label
                  for label in _labels(comparison, effects, "effect")]  # fmt: skip
        interval_plot(right, labels, effects["gain"], methods, effects["paper_gain"], (0, ""))
        right.set_xlabel(f"Paired difference in {name} (points)")
        if not arms["learned"].any():
            right.set_title("Not learned, so no verdict", loc="left", color="0.4")
            right.set_facecolor("0.95")

    handles = max(legends, key=len)  # of a panel with intervals, if there is one
    if comparison.effects["paper_gain"].isna().all():
        del handles[-2]
    figure.suptitle(title, fontweight="bold")
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def findings(comparison: Comparison) -> list[str]:
    """A Markdown list: each effect with its verdict, and then the cells that were not learned."""
    lines, effects, unit = [], comparison.effects, comparison.unit
    several_models = comparison.runs["model"].nunique() > 1
    for _, effect in effects[effects["verdict"] != NOT_LEARNED].iterrows():
        count, name = len(effect["gain"].by_seed), METRIC_NAMES[comparison.metric]
        # A symbol, as in "s = 2", keeps its case.
        title = re.sub(r"^.(?! =)", lambda first: first[0].upper(), effect["effect"])
        line = (
            f"- **{as_text(title)}** "
            f"({as_text(_where(effect, comparison.by, several_models))}): "
            f"{effect['gain']:+.1f} points of {name} over {count} {unit}{'s' * (count > 1)}"
        )
        if not math.isnan(effect["paper_gain"]):
            theirs = (
                f"the paper's {effect['paper_note']} is"
                if effect["paper_note"]
                else "the paper has"
            )
            line += f"; {theirs} {effect['paper_gain']:+z.1f}"
        lines.append(f"{line}. Verdict: **{effect['verdict']}**.")
    unlearned = comparison.arms[~comparison.arms["learned"].astype(bool)]
    if len(unlearned):
        whole = comparison.arms.groupby("task")["learned"].any()
        cells = {
            _where(arm, comparison.by if whole[arm["task"]] else ["task"], several_models): None
            for _, arm in unlearned.iterrows()
        }
        lines.append(
            f"- **Not learned:** {as_text('; '.join(cells))}. The baseline does not clearly beat "
            "the best rule that uses no language model, so there is no verdict."
        )
    if collapsed := comparison.runs["collapsed"].sum():
        lines.append(
            f"- {collapsed} of the {len(comparison.runs)} runs gave one class for every row."
        )
    return lines


def as_text(text: str) -> str:
    """`text` for Markdown, where a user's name for a task or an arm must not become markup."""
    escaped = re.sub(r"([\\`*_\[\]|~])", r"\\\1", " ".join(str(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("$", "<span>$</span>")


def _where(row: Any, keys: list[str], with_model: bool) -> str:
    """Such as "SST-2, P-tuning"."""
    names: dict[str, Any] = {
        "task": task_title,
        "prompt": lambda prompt: PROMPT_NAMES.get(prompt, prompt),
    }
    parts = [names.get(key, str)(row[key]) for key in keys if key != "model"]
    if with_model and ("model" in row or "records" in row):
        model = row["model"] if "model" in row else row["records"][0].settings.model
        parts[0] = f"{PurePath(model).name} on {parts[0]}"
    return ", ".join(parts)


def _labels(comparison: Comparison, rows: pd.DataFrame, column: str) -> list[str]:
    if "prompt" not in comparison.by:
        return list(rows[column])
    return [f"{_where(row, ['prompt'], False)}: {row[column]}" for _, row in rows.iterrows()]


def _method(run: Record) -> str:
    """Whose colour an arm takes. An arm with an entry of the user's own gets a spare one."""
    settings = run.settings
    if own := run.config.get("registered"):
        return " ".join(own)
    packed, gated = settings.sequence_size > 1, settings.gate != "none"
    return [["baseline", "igate"], ["core", "both"]][packed][gated]
