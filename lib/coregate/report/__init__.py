"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers."""

from coregate.report.claims import claims_markdown, claims_plot, markdown_table
from coregate.report.comparison import Comparison, compare
from coregate.report.files import save_figure, to_latex
from coregate.report.gates import gate_columns, gate_findings, gate_swaps
from coregate.report.metrics import OSGR_READINGS, Metric, by_row, osgr, osgr_by_row
from coregate.report.panels import PROMPT_NAMES, as_text, comparison_plot, findings
from coregate.report.plots import (
    COLOURS,
    REFERENCE,
    interval_line,
    interval_plot,
    series_style,
    use_style,
)
from coregate.report.printed import printed_arms, published
from coregate.report.scorecard import Arm, Cell, Claim, Scorecard, tally
from coregate.report.stats import (
    Estimate,
    accuracy,
    contrast,
    detectable,
    estimate,
    gain,
    over_seeds,
    percentage,
    score,
)
from coregate.report.tables import best_on_dev, changed_by, effects, readable, results, summary
from coregate.report.verdicts import MARGIN, UNSIZED, above_chance, learned, rule_scores, verdict

__all__ = [
    "COLOURS",
    "MARGIN",
    "OSGR_READINGS",
    "PROMPT_NAMES",
    "REFERENCE",
    "UNSIZED",
    "Arm",
    "Cell",
    "Claim",
    "Comparison",
    "Estimate",
    "Metric",
    "Scorecard",
    "above_chance",
    "accuracy",
    "as_text",
    "best_on_dev",
    "by_row",
    "changed_by",
    "claims_markdown",
    "claims_plot",
    "compare",
    "comparison_plot",
    "contrast",
    "detectable",
    "effects",
    "estimate",
    "findings",
    "gain",
    "gate_columns",
    "gate_findings",
    "gate_swaps",
    "interval_line",
    "interval_plot",
    "learned",
    "markdown_table",
    "osgr",
    "osgr_by_row",
    "over_seeds",
    "percentage",
    "printed_arms",
    "published",
    "readable",
    "results",
    "rule_scores",
    "save_figure",
    "score",
    "series_style",
    "summary",
    "tally",
    "to_latex",
    "use_style",
    "verdict",
]
