"""A dry run: what a notebook would do, what is recorded already, and the cost of the rest."""

import warnings
from collections.abc import Sequence
from math import nan
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
from IPython import get_ipython
from IPython.display import display

from coregate.experiments.cost import ASSUMED_FLOPS, TWO_CORE_FLOPS, cost_estimate, cost_of
from coregate.export.tables import spreadsheet_safe
from coregate.files import replacing
from coregate.paths import shown_path
from coregate.progress import is_interactive_notebook
from coregate.runs import Run, RunStore
from coregate.runs.jobs import Job
from coregate.settings import Settings

_COSTS = ["million_tokens", "gpu_hours", "two_core_hours"]


def show_plan(jobs: Sequence[Job], store: RunStore, retrain: bool, listing: Path) -> None:
    """Show the jobs by arm, with their seeds, and write a line for each to `listing`."""
    unique = list({job.key: job for job in jobs}.values())
    if not unique:
        print("Dry run: this notebook asks for no recorded runs.")
        return
    recorded = [store.get(job) is not None for job in unique]
    todo = [retrain or not found for found in recorded]
    table = pd.DataFrame(
        {"name": job.name, "recorded": found, "to_run": due} | _describe(job, due)
        for job, found, due in zip(unique, recorded, todo, strict=True)
    )
    with replacing(listing) as temporary:
        spreadsheet_safe(table).to_csv(temporary, index=False)

    print(f"Dry run: {len(unique):,} asked for, {sum(recorded):,} recorded, {sum(todo):,} to run.")
    if runs := [j for j, due in zip(unique, todo, strict=True) if due and isinstance(j, Run)]:
        print(cost_estimate(runs))
    if table["to_run"][table["kind"] == "measurement"].any():
        print("Measurements are listed, but their cost is not estimated.")
    print(f"Each is listed with its settings in {shown_path(listing)}.")
    by = [name for name in ("kind", "model", "task", "prompt") if name in table]
    table[by] = table[by].fillna("")
    table["arm"] = _arms(table, by)
    groups = table.groupby([*by, "arm"], sort=False)
    shown = groups[["recorded", "to_run", *_COSTS]].sum(min_count=1).round(2)
    for unit in ("seed", "split"):
        if unit in table:
            shown.insert(0, f"{unit}s", groups[unit].agg(_listed))
    with pd.option_context("display.max_rows", 200):
        display(shown)


def stop_calmly() -> NoReturn:
    """End the notebook here, as a success for papermill and without a red box in JupyterLab."""
    print("This was a dry run, so the cells below are left out. Set dry_run = False to run them.")
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's advice on SystemExit
    if is_interactive_notebook():
        shell: Any = get_ipython()
        shell.showtraceback = lambda *_, **__: delattr(shell, "showtraceback")  # just this once
    raise SystemExit(0)


def _arms(table: pd.DataFrame, by: list[str]) -> pd.Series:
    """Each job's settings, as far as they differ within its group."""
    settings = [name for name in ("holdout", *Settings.__annotations__) if name in table]
    values = table[[name for name in settings if name not in (*by, "seed")]].map(str)
    varies = values.groupby([table[name] for name in by]).transform("nunique") > 1
    return pd.Series(
        ", ".join(f"{name}={value}" for name, value in own[varies.loc[row]].items())
        for row, own in values.iterrows()
    )


def _listed(seeds: pd.Series) -> str:
    """Such as "0 to 11" or "13, 21"."""
    found = sorted(set(seeds.dropna().astype(int)))
    if len(found) > 3 and found[-1] - found[0] == len(found) - 1:
        return f"{found[0]} to {found[-1]}"
    return ", ".join(map(str, found))


def _describe(job: Job, due: bool) -> dict[str, Any]:
    split = {"split": job.split.seed} if job.split else {}
    if not isinstance(job, Run):
        return {"kind": "measurement", "task": job.task_name} | split | dict.fromkeys(_COSTS, nan)
    tokens, operations = cost_of(job) if due else (0, 0)
    costs = tokens / 1e6, operations / ASSUMED_FLOPS / 3600, operations / TWO_CORE_FLOPS / 3600
    return (
        {"kind": "run", "task": job.task_name, **split, "holdout": job.holdout}
        | dict(zip(_COSTS, costs, strict=True))
        | job.settings.to_json()
        | {"learning_rate": job.settings.peak_rate}
    )
