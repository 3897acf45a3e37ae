"""One look for every figure: our estimates solid with intervals, a paper's values hollow."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from coregate.report.stats import Estimate

# From the colour-blind-safe Okabe-Ito palette.
COLOURS = {"baseline": "#0072B2", "core": "#D55E00", "igate": "#009E73", "both": "#CC79A7"}
_MARKERS = {"baseline": "o", "core": "s", "igate": "^", "both": "P"}
_SERIES_COLOURS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "0.2", "#009E73", "#D55E00", "0.6")
_SPARE_COLOURS = ("#E69F00", "#56B4E9", "0.2")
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

    `methods` choose the colours, as in `series_style`. `reference` is a value to mark, such as the
    majority class, and its name. `unit` is what the intervals are over. Returns the handles for a
    legend, of which the last two are the paper's and the reference's.
    """
    line = ax.axvline(reference[0], **REFERENCE, label=reference[1])
    several = any(len(ours.by_seed) > 1 for ours in estimates)
    for y, (ours, method, theirs) in enumerate(zip(estimates, methods, paper, strict=True)):
        colour, marker = series_style(method).values()
        ax.plot([ours.low, ours.high], [y, y], color=colour, linewidth=1.8)
        ax.plot(ours.mean, y, marker, color=colour, markersize=7)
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
