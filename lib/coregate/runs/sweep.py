"""Ask for a grid: get what is recorded, make the rest, and hear how many of each there were."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from coregate.data.tasks import Task, data_folder
from coregate.runs.executors import Executor
from coregate.runs.jobs import Job
from coregate.runs.record import Record
from coregate.runs.store import RunStore, as_asked
from coregate.utils.files import check_writable


def sweep(
    jobs: Sequence[Job],
    runs_dir: str | os.PathLike[str] | RunStore,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    retrain: bool = False,
    device: Any = "auto",
    progress: bool = True,
    executor: str | Executor = "inline",
) -> list[Record]:
    """One record for each job, in order. Each is written as soon as it is finished, and a
    long run that is cut short goes on from its checkpoint the next time.

    Data is needed only for jobs without a record, and all of it is loaded and checked first.
    `retrain` does every job afresh in its record's precision, prints how the two differ, and
    returns the fresh result. The record on disk stays as it is.

    `executor` says where the jobs are done. Sweeps on one store share their work. A job that fails
    is raised once the others have finished: as its own error inline, and else as a SweepError.
    """
    store = runs_dir if isinstance(runs_dir, RunStore) else RunStore(runs_dir)
    executor = executor if isinstance(executor, Executor) else Executor(executor)
    names = [store.path(job).stem for job in jobs]
    unique = dict(zip(names, jobs, strict=True))
    records = {name: record for name, job in unique.items() if (record := store.get(job))}
    pending = {name: job for name, job in unique.items() if retrain or name not in records}
    if pending:
        executor.check_available()

    sources = {(job.task, job.split): job for job in pending.values()}
    tasks = {source: job.load(data_dir) for source, job in sources.items()}
    if not retrain:
        _check_same_data([(unique[name], r) for name, r in records.items()], tasks, data_dir)
    if pending:
        from coregate.runs import making  # it loads torch, which reading records does not need

        for job in pending.values():
            making.check(job, tasks[job.task, job.split])
        if pending.keys() - records.keys() or not executor.inline:
            check_writable(store.folder, "records", "runs_dir")
    print(f"{len(unique)} asked for: {len(unique) - len(pending)} recorded, {len(pending)} to run.")
    if pending:
        from coregate.runs.executors.workers import do_jobs

        records |= do_jobs(pending, tasks, store, records, executor, str(device), progress)
    return [as_asked(records[name], job) for name, job in zip(names, jobs, strict=True)]


def _check_same_data(
    recorded: Sequence[tuple[Job, Record]],
    loaded: Mapping[Any, Task],
    data_dir: str | os.PathLike[str] | None,
) -> None:
    """Refuse records that were made on other rows than those in hand, or in the data folder."""
    tasks: dict[Any, Task | None] = dict(loaded)
    on_the_same_rows = {record.data["fingerprint"]: job for job, record in recorded}
    for fingerprint, job in on_the_same_rows.items():
        if (source := (job.task, job.split)) not in tasks and data_folder(data_dir):
            tasks[source] = None
            with suppress(ValueError):  # the records are enough where the folder lacks the task
                tasks[source] = job.load(data_dir)
        if (task := tasks.get(source)) and job.rows(task).fingerprint != fingerprint:
            raise ValueError(
                f"This copy of {task.name} differs from the one behind its records: their "
                "fingerprints differ. To train on this copy, choose another runs_dir. To read the "
                "records, set neither data_dir nor COREGATE_DATA."
            )
