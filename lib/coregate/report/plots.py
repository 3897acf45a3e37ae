"""One look for every figure: our estimates solid with intervals, a paper's values hollow."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coregate.export.tables import spreadsheet_safe
from coregate.report.stats import Estimate

# From the colour-blind-safe Okabe-Ito palette.
COLOURS = {"baseline": "#0072B2", "core": "#D55E00", "igate": "#009E73", "both": "#CC79A7"}
_MARKERS = {"baseline": "o", "core": "s", "igate": "^", "both": "P"}
_SERIES_COLOURS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "0.2", "#009E73", "#D55E00", "0.6")
_SERIES_MARKERS = "os^vPDXh"
# The line that marks the majority class, or no gain.
REFERENCE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}


def use_style() -> None:
    """Set the project's style. Text between dollar signs stays text."""
    sns.set_theme("notebook", "ticks", font="DejaVu Sans", font_scale=0.9)
    mpl.rcParams.update(
        {
            "axes.spines.right": False,
            "axes.spines.top": False,
            "figure.constrained_layout.use": True,
            "legend.frameon": False,
            "text.parse_math": False,
        }
    )


def interval_plot(
    ax: Axes,
    labels: Sequence[str],
    estimates: Sequence[Estimate],
    methods: Sequence[str],
    paper: Sequence[float],
    reference: tuple[float, str],
    unit: str = "seed",
) -> list[Line2D]:
    """One line for each label: our mean, interval and seeds, and the paper's value if not NaN.

    `methods` are keys of COLOURS. `reference` is a value to mark, such as the majority class, and
    its name. `unit` is what the intervals are over. Returns the handles for a legend, of which the
    last two are the paper's and the reference's.
    """
    line = ax.axvline(reference[0], **REFERENCE, label=reference[1])
    several = any(len(ours.by_seed) > 1 for ours in estimates)
    for y, (ours, method, theirs) in enumerate(zip(estimates, methods, paper, strict=True)):
        colour = COLOURS[method]
        ax.plot([ours.low, ours.high], [y, y], color=colour, linewidth=1.8)
        ax.plot(ours.mean, y, _MARKERS[method], color=colour, markersize=7)
        dots = ours.by_seed if several else ()
        below = np.full(len(dots), y + 0.22)
        ax.plot(dots, below, ".", color=colour, alpha=0.55, markersize=7, markeredgewidth=0)
        ax.plot(theirs, y - 0.22, "D", color="0.1", fillstyle="none", markersize=6)
    ax.set_yticks(range(len(labels)), list(labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    handles = [Line2D([], [], color="0.3", marker="o", linestyle="", label=f"ours, one {unit}")]
    if several:
        handles = [
            Line2D([], [], color="0.3", marker="s", label="our mean, 95% interval"),
            Line2D([], [], color="0.5", marker=".", linestyle="", label=f"one {unit}"),
        ]
    return [
        *handles,
        Line2D([], [], color="0.1", marker="D", fillstyle="none", linestyle="", label="the paper"),
        line,
    ]


def series_style(series: int | str) -> dict[str, str]:
    """The colour and marker of a key of COLOURS, or of the n-th among lines that are no methods."""
    if isinstance(series, str):
        return {"color": COLOURS[series], "marker": _MARKERS[series]}
    place = series % len(_SERIES_COLOURS)
    return {"color": _SERIES_COLOURS[place], "marker": _SERIES_MARKERS[place]}


def interval_line(
    ax: Axes, x: Iterable[float], estimates: Iterable[Estimate], **style: Any
) -> None:
    """Our means along `x`, each with its interval if it has one. `style` is a line's."""
    places = list(x)
    means, lows, highs = np.array([(e.mean, e.low, e.high) for e in estimates]).T
    (line,) = ax.plot(places, means, **style)
    ax.vlines(places, lows, highs, color=line.get_color(), linewidth=1.5, alpha=0.5)


def save_figure(figure: Figure, table: pd.DataFrame, stem: Path) -> None:
    """Write `stem` as PDF, PNG and a CSV of the plotted numbers, the same bytes on every run.

    A column of estimates becomes its mean, `_low`, `_high` and `_by_seed`.
    """
    columns: dict[str, dict[Any, Any]] = {}
    for name, values in table.items():
        found = {row: value for row, value in values.items() if isinstance(value, Estimate)}
        if found:
            columns[name] = {row: value.mean for row, value in found.items()}
            columns[f"{name}_low"] = {row: value.low for row, value in found.items()}
            columns[f"{name}_high"] = {row: value.high for row, value in found.items()}
            columns[f"{name}_by_seed"] = {
                row: np.round(value.by_seed, 4).tolist() for row, value in found.items()
            }
        else:
            columns[name] = values.to_dict()
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = spreadsheet_safe(pd.DataFrame(columns, table.index).round(4))
    numbers.to_csv(f"{stem}.csv", index=False)
    figure.savefig(f"{stem}.png", dpi=150, metadata={"Software": None})
    figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
