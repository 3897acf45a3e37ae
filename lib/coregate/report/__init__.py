"""From records to tables, intervals, verdicts and figures, beside the papers' printed numbers.

Nothing here loads torch or transformers.
"""

from coregate.data.catalog import task_title
from coregate.report.comparison import Comparison, compare, describe, findings
from coregate.report.files import save_figure, to_latex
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
from coregate.report.stats import Estimate, contrast, estimate, gain, over_seeds, score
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
