"""Ask for a grid: get what is recorded, make the rest, and hear how many of each there were."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from coregate.data.tasks import Task
from coregate.executors import Executor
from coregate.executors.pools import pool_for
from coregate.models.backbone import resolve_device
from coregate.runs.inline import work_inline
from coregate.runs.jobs import Job
from coregate.runs.record import Record
from coregate.runs.store import RunStore, read_record
from coregate.runs.work import Item, Work
from coregate.runs.workers import SweepError, work_on


def sweep(
    jobs: Sequence[Job],
    runs_dir: str | os.PathLike[str] | RunStore,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    retrain: bool = False,
    device: str | torch.device = "auto",
    progress: bool = True,
    executor: str | Executor = "inline",
) -> list[Record]:
    """One record for each job, in order. Each is written as soon as it is finished, and a
    long run that is cut short goes on from its checkpoint the next time.

    Data is needed only for jobs without a record, and all of it is loaded and checked first.
    `retrain` does every job afresh, prints how it differs from its record, and returns the fresh
    result. The record on disk stays as it is.

    `executor` says where the jobs are done. Sweeps on one store share their work. A job that fails
    is raised once the others have finished: as its own error inline, and else as a SweepError.
    """
    store = runs_dir if isinstance(runs_dir, RunStore) else RunStore(runs_dir)
    executor = executor if isinstance(executor, Executor) else Executor(executor)
    device_here(device, executor)
    keys = [job.key for job in jobs]
    unique = dict(zip(keys, jobs, strict=True))
    records = {key: record for key, job in unique.items() if (record := store.get(job))}
    pending = {key: job for key, job in unique.items() if retrain or key not in records}
    if pending:
        executor.check_available()

    sources = {(job.task, job.split): job for job in pending.values()}
    tasks = {source: job.load(data_dir) for source, job in sources.items()}
    for job in pending.values():
        job.check(tasks[job.task, job.split])
    if not retrain:
        for key, record in records.items():
            if task := tasks.get((unique[key].task, unique[key].split)):
                _check_same_copy(unique[key].rows(task), record)
    if pending.keys() - records.keys() or (pending and not executor.inline):
        store.check_writable()
    print(f"{len(unique)} asked for: {len(unique) - len(pending)} recorded, {len(pending)} to run.")

    if pending:
        todo = {key: (job, tasks[job.task, job.split]) for key, job in pending.items()}
        records |= _make(todo, records, store, executor, device, progress)
    return [job.as_asked(records[key]) for key, job in zip(keys, jobs, strict=True)]


def device_here(device: str | torch.device, executor: Executor) -> torch.device:
    """The device for this process. A cluster's login node need not have its workers' GPU."""
    on_cluster = executor.kind == "slurm" and str(device).startswith("cuda")
    return resolve_device("auto" if on_cluster else device)


def _make(
    todo: Mapping[str, tuple[Job, Task]],
    recorded: Mapping[str, Record],
    store: RunStore,
    executor: Executor,
    device: str | torch.device,
    progress: bool,
) -> dict[str, Record]:
    """A fresh record for each key of `todo`. Only those not yet `recorded` go into the store."""
    store = RunStore(store.folder.resolve())
    with _scratch(None if executor.inline else store.folder) as scratch:
        items = {
            key: Item(job, task, (RunStore(scratch) if key in recorded else store).path(job))
            for key, (job, task) in todo.items()
        }
        work = Work(tuple(items.values()), store, os.access(store.folder, os.W_OK))
        try:
            with _bar(len(items), visible=progress) as bar:
                if executor.inline:
                    work_inline(work, resolve_device(device), bar)
                else:
                    there = executor.device(str(device))
                    work_on(
                        pool_for(executor, scratch / "workers", there), work, scratch, there, bar
                    )
        finally:  # what was checked is told even if another job failed
            fresh = {key: read_record(i.record) for key, i in items.items() if i.record.exists()}
            for key in filter(recorded.__contains__, fresh):
                print(f"{items[key].job.name}: {difference(fresh[key], recorded[key])}")
    return fresh


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    """A private folder, which stays only if it holds the logs of a failure."""
    folder, keep = Path(tempfile.mkdtemp(prefix="sweep-", dir=parent)), False
    try:
        yield folder
    except SweepError:
        keep = True
        raise
    finally:
        if not keep and not any(folder.glob("*.failed")):
            shutil.rmtree(folder, ignore_errors=True)


def difference(fresh: Record, recorded: Record) -> str:
    """How a job done again differs from its record."""
    if fresh.data["fingerprint"] != recorded.data["fingerprint"]:
        return "not comparable, because the record was made from other data of the same name"
    if fresh.kind == "measurement":
        changed = [name for name, x in fresh.metrics.items() if x != recorded.metrics.get(name)]
        return f"differs from its record in {', '.join(changed)}" if changed else "as recorded"
    now, then = fresh.metrics["accuracy"], recorded.metrics["accuracy"]
    changed_rows = np.not_equal(fresh.predictions, recorded.predictions)
    told = (
        f"accuracy {now:.2f}, recorded {then:.2f} ({now - then:+.2f}); "
        f"{changed_rows.sum()} of {len(changed_rows)} predictions differ"
    )
    here, there = ("in {precision} on {hardware}".format(**r.provenance) for r in (fresh, recorded))
    if here != there and changed_rows.any():
        told += f". It ran {here} and the record {there}, so rounding differs"
    return told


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
