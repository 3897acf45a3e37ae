"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers."""

from coregate.report.plots import COLOURS, interval_plot, save_figure, use_style
from coregate.report.printed import published
from coregate.report.stats import Estimate, accuracy, gain, score, verdict
from coregate.report.tables import best_on_dev, readable, results, summary

__all__ = [
    "COLOURS",
    "Estimate",
    "accuracy",
    "best_on_dev",
    "gain",
    "interval_plot",
    "published",
    "readable",
    "results",
    "save_figure",
    "score",
    "summary",
    "use_style",
    "verdict",
]
