"""A paper's table as it is printed, with our scores beside its numbers."""

from collections.abc import Sequence

import pandas as pd

from coregate.data.catalog import base_name, task_title
from coregate.report.effects import describe
from coregate.report.stats import score, unit_of
from coregate.report.tables import PROMPT_NAMES, VALUES
from coregate.report.verdicts import rule_scores

NOT_RUN = "–"
_HEADINGS = {"paper_model": "paper's model", "arm": "variant"}


def side_by_side(
    runs: pd.DataFrame, by: Sequence[str], metric: str, printed: pd.DataFrame, model: str
) -> pd.DataFrame:
    """The rows and tasks of `printed` in their order, and then those that only `runs` has.

    Under each task stand the paper's number, for its `model`, and one column for each setting of
    ours. Our cells hold the mean, its interval, and the number of seeds or splits.
    """
    keys = [key for key in printed.columns if key not in ("task", "arm", *VALUES)]
    settings = [key for key in by if key not in ("task", *keys)]
    rules_row = (*[""] * len(keys), "best simple rule")
    columns: dict[str, dict[str, dict[tuple[str, ...], str]]] = {}  # by task, side and row
    rows = []
    for _, number in printed.iterrows():
        rows.append((*number[keys], number["arm"]))
        spread = f" ± {number['std']:.2f}" if pd.notna(number.get("std")) else ""
        sides = columns.setdefault(number["task"], {})
        column = sides.setdefault(f"paper: {model}" if model else "paper", {})
        column[rows[-1]] = f"{number['value']:.2f}{spread}"

    for _, arm in runs.groupby([*by, "arm"], sort=False, dropna=False):
        first, records = arm.iloc[0], list(arm["record"])
        rows.append((*first[keys], first["arm"]))
        sides = columns.setdefault(base_name(first["task"]), {})
        setting = describe(first, settings)
        column = sides.setdefault(f"ours: {setting}" if setting else "ours", {})
        column[rows[-1]] = f"{score(records, metric):.1f}, n={len(set(map(unit_of, records)))}"
        if metric in ("accuracy", "f1"):  # a constant answer has no AUC
            rule, points = next(iter(rule_scores(records, metric).items()))
            column.setdefault(rules_row, f"{points:.1f}, {rule}")

    for sides in columns.values():
        if not any(side.startswith("ours") for side in sides):
            sides["ours"] = {}
    rows = list(dict.fromkeys(rows)) + ([rules_row] if metric in ("accuracy", "f1") else [])
    cells = {
        (task_title(task), side): [column.get(row, NOT_RUN) for row in rows]
        for task, sides in columns.items()
        for side, column in sides.items()
    }
    names = [_HEADINGS.get(key, key) for key in [*keys, "arm"]]
    table = pd.DataFrame(cells, pd.MultiIndex.from_tuples(rows, names=names))
    return table.rename(index=PROMPT_NAMES, level="prompt") if "prompt" in keys else table
