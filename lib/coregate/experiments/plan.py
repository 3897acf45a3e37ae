"""A dry run: what a notebook would do, what is recorded already, and the cost of the rest."""

from collections.abc import Sequence
from math import nan
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import display

from coregate.experiments.cost import ASSUMED_FLOPS, TWO_CORE_FLOPS, cost_estimate, cost_of
from coregate.export.tables import spreadsheet_safe
from coregate.files import replacing
from coregate.runs import Run, RunStore
from coregate.runs.jobs import Job

_COSTS = ["million_tokens", "gpu_hours", "two_core_hours"]


def show_plan(jobs: Sequence[Job], store: RunStore, retrain: bool, listing: Path) -> None:
    """Show the jobs by model, task and prompt, and write a line for each to `listing`."""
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
    print(f"Each is listed with its settings in {listing}.")
    by = [name for name in ("kind", "model", "task", "prompt") if name in table]
    groups = table.fillna(dict.fromkeys(by, "")).groupby(by, sort=False)
    with pd.option_context("display.max_rows", None):
        display(groups[["recorded", "to_run", *_COSTS]].sum(min_count=1).round(2))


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
