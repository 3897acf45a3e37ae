"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers."""

from coregate.report.plots import (
    COLOURS,
    REFERENCE,
    interval_line,
    interval_plot,
    save_figure,
    series_style,
    use_style,
)
from coregate.report.printed import published
from coregate.report.stats import (
    OSGR_READINGS,
    UNSIZED,
    Estimate,
    accuracy,
    contrast,
    detectable,
    estimate,
    gain,
    osgr,
    osgr_by_row,
    over_seeds,
    score,
    verdict,
)
from coregate.report.tables import best_on_dev, changed_by, effects, readable, results, summary

__all__ = [
    "COLOURS",
    "OSGR_READINGS",
    "REFERENCE",
    "UNSIZED",
    "Estimate",
    "accuracy",
    "best_on_dev",
    "changed_by",
    "contrast",
    "detectable",
    "effects",
    "estimate",
    "gain",
    "interval_line",
    "interval_plot",
    "osgr",
    "osgr_by_row",
    "over_seeds",
    "published",
    "readable",
    "results",
    "save_figure",
    "score",
    "series_style",
    "summary",
    "use_style",
    "verdict",
]
