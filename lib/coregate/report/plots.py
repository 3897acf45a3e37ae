"""One look for every figure: our estimates solid with intervals, a paper's values hollow."""

import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coregate.report.comparison import Comparison
from coregate.report.effects import describe
from coregate.report.intervals import Estimate
from coregate.report.metrics import METRIC_NAMES
from coregate.runs.record import Record

STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "figure.constrained_layout.use": True,
    "figure.titleweight": "bold",
    "legend.frameon": False,
    "text.parse_math": False,  # text between dollar signs stays text
}
# From the colour-blind-safe Okabe-Ito palette.
COLOURS = {"baseline": "#0072B2", "core": "#D55E00", "igate": "#009E73", "both": "#CC79A7"}
_MARKERS = {"baseline": "o", "core": "s", "igate": "^", "both": "P"}
_SERIES_COLOURS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "0.2", "#009E73", "#D55E00", "0.6")
_SPARE_COLOURS = ("#E69F00", "#56B4E9", "0.2")
_SERIES_MARKERS = "os^vPDXh"
# The line that marks the majority class, or no gain.
REFERENCE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}


def use_style() -> None:
    """Give all later figures the look of this module's, as the notebooks do."""
    mpl.rcParams.update(STYLE)


@mpl.rc_context(STYLE)
def comparison_plot(comparison: Comparison, title: str) -> Figure:
    """For each cell, the arms' scores on the left and the effects on the right.

    Cells that differ only in their prompt share a row. `figure.axes` lists the panels row by row.
    """
    metric, keys = comparison.metric, [key for key in comparison.by if key != "prompt"]
    name, panels = METRIC_NAMES[metric], comparison.arm_table.groupby(keys, sort=False)
    effects_of = dict(iter(comparison.effect_table.groupby(keys, sort=False)))
    heights = [0.95 + 0.34 * max(len(arms), len(effects_of.get(cell, ()))) for cell, arms in panels]
    figure = plt.figure(figsize=(10, sum(heights) + 0.8))
    axes = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights)
    for (left, right), (cell, arms) in zip(axes, panels, strict=True):
        runs, first = [comparison.arms[row].records[0] for row in arms.index], arms.iloc[0]
        methods = list(map(_method, runs))
        rule, rule_score = (
            ("chance", 50) if metric == "auc" else first[["best_rule", "best_rule_score"]]
        )
        interval_plot(left, _labels(arms, "arm"), arms[metric], methods, arms["paper"], rule_score)
        left.set_title(describe(first, keys, runs[0]))
        left.set_xlabel(f"{name[0].upper()}{name[1:]} (%); dashed: {rule}")

        effects = effects_of.get(cell, comparison.effect_table[:0])
        methods = [_method(comparison.effects[row].first.records[0]) for row in effects.index]
        labels = _labels(effects, "effect")
        interval_plot(right, labels, effects["gain"], methods, effects["paper_gain"], 0)
        right.set_xlabel(f"Paired difference in {name} (points)")
        if not arms["learned"].any():
            right.set_title("Not learned, so no verdict", color="0.4")
            right.set_facecolor("0.95")
    handles = legend_handles(comparison.unit, comparison.effect_table["paper_gain"].notna().any())
    figure.suptitle(title)
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


@mpl.rc_context(STYLE)
def curve_plot(
    curves: pd.DataFrame,
    by: Sequence[str],
    panels: Mapping[str, str],
    title: str,
    levels: pd.DataFrame | None = None,
) -> Figure:
    """A row for each cell of `curves`, with a line and its band of intervals for each arm.

    `panels` maps the columns of estimates that are to be drawn to their axes' labels.
    `levels` has further arms without a curve, such as early stopping, which become dotted lines.
    """
    cells, arms = curves.groupby(list(by), sort=False), list(curves["arm"].unique())
    size = (max(8, 2.9 * len(panels)), 0.9 + 2.7 * len(cells))
    figure, axes = plt.subplots(len(cells), len(panels), figsize=size, squeeze=False)
    colours = [COLOURS["baseline"], COLOURS["core"], *_SERIES_COLOURS[2:]] * len(arms)
    for row, (key, cell) in zip(axes, cells, strict=True):
        for ax, (column, label) in zip(row, panels.items(), strict=True):
            for arm, line in cell.dropna(subset=column).groupby("arm", sort=False):
                mean, low, high = np.array([(x.mean, x.low, x.high) for x in line[column]]).T
                colour = colours[arms.index(arm)]
                ax.plot(line["step"], mean, ".-", color=colour, label=arm)
                ax.fill_between(line["step"], low, high, color=colour, alpha=0.15, linewidth=0)
            if levels is not None and column in levels:
                in_cell = (levels[list(by)] == list(key)).all(axis="columns")
                for _, level in levels[in_cell].iterrows():
                    ax.axhline(level[column].mean, color="0.1", linestyle=":", label=level["arm"])
            if column.endswith("_gain"):
                ax.axhline(0, **REFERENCE)
            ax.set(xlabel="Step", ylabel=label)
        row[0].annotate(
            describe(cell.iloc[0], by), (0, 1.05), xycoords="axes fraction", in_layout=False
        )
        row[0].set_title(" ")  # room for that, which may be wider than its panel
    figure.suptitle(title)
    entries = axes[0, min(1, len(panels) - 1)].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=4)
    return figure


def heatmap(ax: Axes, values: Any, label: str, **options: Any) -> None:
    """A matrix in colours, with a labelled colour bar. `options` are those of `imshow`."""
    image = ax.imshow(values, aspect="auto", cmap=options.pop("cmap", "cividis"), **options)
    ax.figure.colorbar(image, ax=ax, label=label)


def interval_plot(
    ax: Axes,
    labels: Sequence[str],
    estimates: Sequence[Estimate],
    methods: Sequence[str],
    paper: Sequence[float],
    reference: float,
) -> None:
    """One line for each label: our mean, interval and seeds, and the paper's value if not NaN.

    `methods` choose the colours, as in `series_style`. `reference` is a value to mark.
    """
    ax.axvline(reference, **REFERENCE)
    for y, (ours, method, theirs) in enumerate(zip(estimates, methods, paper, strict=True)):
        colour, marker = series_style(method).values()
        ax.plot([ours.low, ours.high], [y, y], color=colour, linewidth=1.8)
        ax.plot(ours.mean, y, marker, color=colour, markersize=7)
        dots = ours.by_seed if len(ours.by_seed) > 1 else ()
        below = np.full(len(dots), y + 0.22)
        ax.plot(dots, below, ".", color=colour, alpha=0.55, markersize=7, markeredgewidth=0)
        ax.plot(theirs, y - 0.22, "D", color="0.1", fillstyle="none", markersize=6)
    ax.set_yticks(range(len(labels)), list(labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)


def legend_handles(unit: str = "seed", with_paper: bool = True) -> list[Line2D]:
    """What the marks of `interval_plot` mean. `unit` is what its intervals are over."""
    hollow: dict[str, Any] = {"color": "0.1", "marker": "D", "fillstyle": "none", "linestyle": ""}
    return [
        Line2D([], [], color="0.3", marker="s", label="our mean, with its 95% interval"),
        Line2D([], [], color="0.5", marker=".", linestyle="", label=f"one {unit}"),
        *([Line2D([], [], **hollow, label="the paper")] if with_paper else []),
    ]


def series_style(series: int | str) -> dict[str, str]:
    """The colour and marker of a method, or of the n-th among lines that are no methods.

    A method that is not in COLOURS gets a spare colour, the same one in every figure.
    """
    if isinstance(series, str):
        if series in COLOURS:
            return {"color": COLOURS[series], "marker": _MARKERS[series]}
        spare = zlib.crc32(series.encode()) % len(_SPARE_COLOURS)
        return {"color": _SPARE_COLOURS[spare], "marker": "vXh"[spare]}
    number = series % len(_SERIES_COLOURS)
    return {"color": _SERIES_COLOURS[number], "marker": _SERIES_MARKERS[number]}


def interval_line(
    ax: Axes, x: Iterable[float], estimates: Iterable[Estimate], **style: Any
) -> None:
    """Our means along `x`, each with its interval if it has one. `style` is a line's."""
    x = list(x)
    means, lows, highs = np.array([(e.mean, e.low, e.high) for e in estimates]).T
    (line,) = ax.plot(x, means, **style)
    ax.vlines(x, lows, highs, color=line.get_color(), linewidth=1.5, alpha=0.5)


def _labels(rows: pd.DataFrame, column: str) -> list[str]:
    labels = list(rows[column])
    if "prompt" in rows:
        labels = [f"{describe(row, ['prompt'])}: {row[column]}" for _, row in rows.iterrows()]
    return [textwrap.fill(label, 30) for label in labels]


def _method(run: Record) -> str:
    """Whose colour an arm takes. An arm with an entry of the user's own gets a spare one."""
    own = run.config.get("registered")
    if own:
        return " ".join(own)
    if run.settings.gate != "none":
        return "both" if run.settings.sequence_size > 1 else "igate"
    return "core" if run.settings.sequence_size > 1 else "baseline"
