"""A scorecard's table as a figure and as Markdown."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coregate.report.plots import REFERENCE, series_style

_HOLLOW: dict[str, Any] = {"marker": "D", "color": "0.1", "fillstyle": "none", "linestyle": ""}
_TICKS = [-50, -20, -10, -5, -2, 0, 2, 5, 10, 20, 50]
_EDGE = 80  # points; on a longer axis, the ticks' labels would run together


def claims_plot(claims: pd.DataFrame, title: str, *, large: bool = False) -> Figure:
    """One line for each claim, with its margin shaded. `large` suits a few claims in a README.

    The axis is stretched around zero, where the papers' effects lie. An arrowhead marks an interval
    that runs past its edge.
    """
    size, pitch = (11, 0.55) if large else (9, 0.3)
    figure, ax = plt.subplots(figsize=(9 if large else 10, 1.5 + pitch * max(len(claims), 1)))
    reach = 7.0
    for y, claim in enumerate(claims.itertuples()):
        ax.axhspan(y - 0.5, y + 0.5, color="0.96" if y % 2 else "1", linewidth=0, zorder=0)
        ax.barh(y, 2 * claim.margin, 1, -claim.margin, color="#56B4E9", alpha=0.16, linewidth=0)
        if ran := pd.notna(claim.ours):
            style: dict[str, Any] = series_style(claim.paper.lower())
            ax.plot([claim.ours.low, claim.ours.high], [y, y], color=style["color"], linewidth=2.2)
            ax.plot(claim.ours.mean, y, **style, markersize=size - 3)
            ends = (claim.ours.low, claim.ours.mean, claim.ours.high)
            for edge, end, arrowhead in ((-_EDGE, ends[0], "<"), (_EDGE, ends[2], ">")):
                if end / edge > 1:
                    ax.plot(edge, y, marker=arrowhead, color=style["color"], clip_on=False)
            reach = max(reach, *(1.15 * abs(end) for end in ends if not math.isnan(end)))
        theirs = claim.on_our_cells if ran else claim.papers_effect
        ax.plot(theirs, y, **_HOLLOW, markersize=size - 4)
        reach = max(reach, 1.15 * abs(theirs))
        said = "\n".join(filter(None, [claim.verdict, _so_far(claim)]))
        beside: dict[str, Any] = {
            "transform": ax.get_yaxis_transform(),
            "va": "center",
            "fontsize": size,
        }
        ax.text(1.02, y, said, color="0.1" if ran else "0.45", **beside)
    ax.axvline(0, **REFERENCE)
    ax.set_xscale("asinh", linear_width=3)
    labels = [
        f"{paper}: {words}" for paper, words in zip(claims["paper"], claims["claim"], strict=True)
    ]
    ax.set_yticks(
        range(len(labels)), [textwrap.fill(x, 38 if large else 80) for x in labels], size=size
    )
    ax.set_xticks(_TICKS, [f"{tick:+}".replace("+0", "0").replace("-", "−") for tick in _TICKS])
    reach = min(reach, _EDGE)
    ax.set(xlim=(-reach, reach), ylim=(max(len(claims), 1) - 0.5, -0.5))
    ax.minorticks_off()
    axis = "The effect in points; the axis is stretched near zero.\nAbove zero, the claim is right."
    ax.set_xlabel(axis, size=size)
    handles = [
        Line2D([], [], color="0.3", marker="s", label="ours, with its 95% interval"),
        Line2D([], [], **_HOLLOW, label="the paper's"),
        Line2D([], [], color="#56B4E9", alpha=0.25, linewidth=10, label="the margin of no effect"),
    ]
    figure.suptitle(title, fontweight="bold", size=size + 2)
    figure.legend(handles=handles, loc="outside lower center", ncols=3, fontsize=size)
    return figure


def claims_markdown(claims: pd.DataFrame) -> str:
    """A table of these claims, each linked to the notebook that makes its runs."""
    rows = [
        [
            f"{c.paper}: "
            + (f"[{c.claim}]({c.notebook}.ipynb)" if pd.notna(c.notebook) else c.claim),
            ", ".join(filter(None, [f"**{c.verdict}**", _so_far(c)])),
            _number(c.ours),
            _number(c.papers_effect if pd.isna(c.ours) else c.on_our_cells),
            _number(c.detectable, ".1f"),
            c.source,
            "" if pd.isna(c.scale) else c.scale,
        ]
        for c in claims.itertuples()
    ]
    headings = ["Claim", "Verdict", "Ours", "The paper's", "Detectable", "Source", "Our runs"]
    return markdown_table(headings, rows)


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of texts that are Markdown already."""
    lines = [headings, [":--"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _so_far(claim: Any) -> str:
    """What is said beside the verdict of a primary claim whose planned runs are not all in."""
    if claim.seeds < claim.planned_seeds:  # never, if either is NaN
        unit = "splits" if "split" in claim.scale else "seeds"
        return f"so far: {claim.seeds:.0f} of {claim.planned_seeds:.0f} {unit}"
    return ""


def _number(value: Any, spec: str = "+z.1f") -> str:
    if pd.isna(value):
        return ""
    return format(value, spec).replace("-", "−").replace(", ", ",&nbsp;")
