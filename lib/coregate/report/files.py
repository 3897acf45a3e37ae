"""The files that a notebook leaves: its figure, and the plotted numbers as CSV and as LaTeX."""

import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from coregate.report.intervals import Estimate
from coregate.tables.writing import spreadsheet_safe

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # or the line break before it would take it for an option
    "*": "{*}",
    "−": "$-$",
    "–": "--",
    "×": r"$\times$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "°": r"$^\circ$",
}


def save_figure(
    figure: Figure, table: pd.DataFrame, stem: Path, for_print: pd.DataFrame | None = None
) -> None:
    """Write `stem` as PDF, PNG, CSV and a LaTeX table, the same bytes on every run.

    In the CSV, a column of estimates becomes its mean, `_low`, `_high` and `_by_seed`.
    The LaTeX holds `for_print`, if that is given.
    """
    columns: dict[str, dict[Any, Any]] = {}
    for name, values in table.items():
        estimates = {row: value for row, value in values.items() if isinstance(value, Estimate)}
        if estimates:
            columns[name] = {row: value.mean for row, value in estimates.items()}
            columns[f"{name}_low"] = {row: value.low for row, value in estimates.items()}
            columns[f"{name}_high"] = {row: value.high for row, value in estimates.items()}
            columns[f"{name}_by_seed"] = {
                row: np.round(value.by_seed, 4).tolist() for row, value in estimates.items()
            }
        else:
            columns[name] = values.to_dict()
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = spreadsheet_safe(pd.DataFrame(columns, table.index).round(4))
    numbers.to_csv(f"{stem}.csv", index=False)
    Path(f"{stem}.tex").write_text(
        to_latex(table if for_print is None else for_print), encoding="utf-8"
    )
    figure.savefig(f"{stem}.png", dpi=150, metadata={"Software": None})
    with mpl.rc_context({"pdf.fonttype": 42}):  # TrueType; publishers refuse Type 3
        figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})


def to_latex(table: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package. Every text is escaped, and gaps are blank."""
    if any(table.index.names):  # such as the arms' names
        table = table.reset_index()

    def is_number(value: object) -> bool:
        return isinstance(value, Estimate | float | int | np.number)

    def cell(value: object) -> str:
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return ""
        if isinstance(value, Estimate | float):
            size = abs(value.mean if isinstance(value, Estimate) else value)
            decimals = 1 if size >= 10 else 4 if 1e-9 < size < 0.1 else 2
            value = f"{value:.{decimals}f}".replace("-", "−")
        return re.sub(r"\s+", " ", str(value)).translate(str.maketrans(_LATEX))

    def line(values: Any) -> str:
        return " & ".join(map(cell, values)) + r" \\"

    headers = [table.columns.get_level_values(level) for level in range(table.columns.nlevels)]
    alignment = "".join("r" if all(map(is_number, table[name])) else "l" for name in table)
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *(line(str(name).replace("_", " ") for name in names) for names in headers),
            r"\midrule",
            *map(line, table.itertuples(index=False)),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )
