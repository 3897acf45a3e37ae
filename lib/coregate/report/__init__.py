"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers."""

from coregate.report.plots import COLOURS, interval_plot, save_figure, use_style
from coregate.report.printed import published
from coregate.report.stats import Estimate, accuracy, gain, verdict
from coregate.report.tables import readable, results, summary

__all__ = [
    "COLOURS",
    "Estimate",
    "accuracy",
    "gain",
    "interval_plot",
    "published",
    "readable",
    "results",
    "save_figure",
    "summary",
    "use_style",
    "verdict",
]
