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
    Estimate,
    accuracy,
    estimate,
    gain,
    osgr,
    over_seeds,
    score,
    verdict,
)
from coregate.report.tables import best_on_dev, readable, results, summary

__all__ = [
    "COLOURS",
    "OSGR_READINGS",
    "REFERENCE",
    "Estimate",
    "accuracy",
    "best_on_dev",
    "estimate",
    "gain",
    "interval_line",
    "interval_plot",
    "osgr",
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
