"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers.

Nothing here loads torch or transformers.
"""

from coregate.data.catalog import task_title
from coregate.report.comparison import Comparison, compare, findings
from coregate.report.effects import describe
from coregate.report.files import save_figure, to_latex
from coregate.report.intervals import Estimate, estimate, over_seeds
from coregate.report.metrics import osgr, osgr_by_row
from coregate.report.plots import (
    REFERENCE,
    comparison_plot,
    curve_plot,
    heatmap,
    interval_line,
    interval_plot,
    legend_handles,
    series_style,
    use_style,
)
from coregate.report.stats import contrast, gain, score
from coregate.report.tables import (
    PROMPT_NAMES,
    best_on_dev,
    curves,
    gate_swaps,
    printed_arms,
    published,
    readable,
    rescored,
    results,
    summary,
)
from coregate.report.verdicts import Claim, as_text, learned, verdict
