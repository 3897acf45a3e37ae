"""Ask for a grid: get what is recorded, make the rest, and hear how many of each there were."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from coregate.data.tasks import Task
from coregate.models.backbone import resolve_device
from coregate.runs.jobs import Job
from coregate.runs.record import Record
from coregate.runs.run import Run
from coregate.runs.store import RunStore


def sweep(
    jobs: Sequence[Job],
    runs_dir: str | os.PathLike[str] | RunStore,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    retrain: bool = False,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> list[Record]:
    """One record for each job, in order. Each is written as soon as it is finished, and a
    long run that is cut short goes on from its checkpoint the next time.

    Data is needed only for jobs without a record, and all of it is loaded and checked first.
    `retrain` does every job afresh, prints how it differs from its record, and returns the fresh
    result. The record on disk stays as it is.
    """
    store = runs_dir if isinstance(runs_dir, RunStore) else RunStore(runs_dir)
    target = resolve_device(device)
    keys = [job.key for job in jobs]
    unique = dict(zip(keys, jobs, strict=True))
    records = {key: record for key, job in unique.items() if (record := store.get(job))}
    pending = {key: job for key, job in unique.items() if retrain or key not in records}

    sources = {(job.task, job.split): job for job in pending.values()}
    tasks = {source: job.load(data_dir) for source, job in sources.items()}
    for job in pending.values():
        job.check(tasks[job.task, job.split])
    if not retrain:
        for key, record in records.items():
            if task := tasks.get((unique[key].task, unique[key].split)):
                _check_same_copy(unique[key].rows(task), record)
    if pending.keys() - records.keys():
        store.check_writable()
    writable = os.access(store.folder, os.W_OK)  # checking records needs no right to write there
    print(f"{len(unique)} asked for: {len(unique) - len(pending)} recorded, {len(pending)} to run.")

    with _bar(len(pending), visible=progress and bool(pending)) as bar:
        for done, (key, job) in enumerate(pending.items(), 1):
            with store.checkpoints(job) as folder:
                if isinstance(job, Run) and job.checkpoint_dir is None and writable:
                    job = replace(job, checkpoint_dir=folder)
                fresh = job.execute(
                    tasks[job.task, job.split],
                    target,
                    lambda share: bar.update(min(share, len(pending) - bar.n)),
                )
                bar.update(done - bar.n)
                if key in records:
                    bar.write(f"{job.name}: {difference(fresh, records[key])}")
                else:
                    store.put(job, fresh)
            records[key] = fresh
    return [job.as_asked(records[key]) for key, job in zip(keys, jobs, strict=True)]


def difference(fresh: Record, recorded: Record) -> str:
    """How a job done again differs from its record."""
    if fresh.data["fingerprint"] != recorded.data["fingerprint"]:
        return "not comparable, because the record was made from other data of the same name"
    if fresh.kind == "measurement":
        changed = [name for name, x in fresh.metrics.items() if x != recorded.metrics.get(name)]
        return f"differs from its record in {', '.join(changed)}" if changed else "as recorded"
    now, then = fresh.metrics["accuracy"], recorded.metrics["accuracy"]
    changed_rows = np.not_equal(fresh.predictions, recorded.predictions)
    return (
        f"accuracy {now:.2f}, recorded {then:.2f} ({now - then:+.2f}); "
        f"{changed_rows.sum()} of {len(changed_rows)} predictions differ"
    )


def _bar(jobs: int, visible: bool) -> tqdm:
    """One bar for the whole sweep, which moves with every step: notebooks garble nested ones."""
    layout = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]"
    return tqdm(
        desc="Sweep",
        total=jobs,
        bar_format=layout,
        smoothing=0,
        miniters=0,
        mininterval=2,
        disable=not visible,
    )


def _check_same_copy(task: Task, record: Record) -> None:
    if task.fingerprint != record.data["fingerprint"]:
        raise ValueError(
            f"This copy of {task.name} ({task.fingerprint}) is not the one behind the grid's "
            f"records ({record.data['fingerprint']}): the fingerprints differ, so new runs could "
            "not be compared with them. Use that copy, or another runs_dir."
        )
