"""Ask for a grid: get what is recorded, make the rest, and hear how many of each there were."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from coregate.data.tasks import Task, data_folder
from coregate.runs.executor import Executor
from coregate.runs.jobs import Job
from coregate.runs.record import Record
from coregate.runs.store import RunStore, as_asked
from coregate.utils.files import check_writable, hub_commit


def sweep(
    jobs: Sequence[Job],
    runs_dir: str | os.PathLike[str] | RunStore,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    retrain: bool | Collection[Job] = False,
    device: Any = "auto",
    progress: bool = True,
    executor: str | Executor = "inline",
    any_commit: bool = False,
) -> list[Record]:
    """One record for each job, in order. Each is written as soon as it is finished, and a
    long run that is cut short goes on from its checkpoint the next time.

    Data is needed only for jobs without a record, and all of it is loaded and checked first.
    `retrain` does every job afresh, or those that it lists, in its record's precision. It prints
    how the two differ, and returns the fresh result. The record on disk stays as it is.

    A record is refused if its hub model has since moved to another commit in the local cache.
    With `any_commit` it is read and the commits are printed, unless that model is to be trained.

    `executor` says where the jobs are done. Sweeps on one store share their work. A job that fails
    is raised once the others have finished: as its own error inline, and else as a SweepError.
    """
    store = runs_dir if isinstance(runs_dir, RunStore) else RunStore(runs_dir)
    executor = executor if isinstance(executor, Executor) else Executor(executor)
    names = [store.path(job).stem for job in jobs]
    unique = dict(zip(names, jobs, strict=True))
    stored = {name: store.get(job) for name, job in unique.items()}
    records = {name: record for name, record in stored.items() if record}
    again = set(names) if retrain is True else {store.path(job).stem for job in retrain or ()}
    pending = {name: job for name, job in unique.items() if name in again or name not in records}
    read = [(unique[name], record) for name, record in records.items() if name not in pending]
    _check_same_weights(read, list(pending.values()), any_commit)
    if pending:
        executor.check_available()

    sources = {(job.task, job.split): job for job in pending.values()}
    tasks = {source: job.load(data_dir) for source, job in sources.items()}
    _check_same_data(read, tasks, data_dir)
    if pending:
        from coregate.runs import making  # it loads torch, which reading records does not need

        for job in pending.values():
            making.check(job, tasks[job.task, job.split])
        if pending.keys() - records.keys() or not executor.inline:
            check_writable(store.folder, "records", "runs_dir")
    print(f"{len(unique)} asked for: {len(unique) - len(pending)} recorded, {len(pending)} to run.")
    if pending:
        from coregate.runs.workers import do_jobs

        records |= do_jobs(pending, tasks, store, records, executor, str(device), progress)
    return [as_asked(records[name], job) for name, job in zip(names, jobs, strict=True)]


def _check_same_weights(
    recorded: Sequence[tuple[Job, Record]], pending: Sequence[Job], any_commit: bool
) -> None:
    """Refuse records of another commit than the one that the local cache has under that name."""
    made_with = set()
    for job, record in recorded:
        commits = record.provenance.get("commits")
        if commits is None:  # before 0.3.0, only a run's language model was noted
            commits = dict(
                zip(job.models(), [record.provenance.get("model_revision")], strict=False)
            )
        made_with |= {(model, commit) for model, commit in commits.items() if commit}
    for model, then in sorted(made_with):
        now = hub_commit(model)
        if now in (None, then):
            continue
        moved = f"The records of {model} are of its commit {then[:8]}, and your copy is {now[:8]}."
        if not any_commit or any(model in job.models() for job in pending):
            raise ValueError(f"{moved} To train on your copy, choose another runs_dir.")
        print(moved)


def _check_same_data(
    recorded: Sequence[tuple[Job, Record]],
    loaded: Mapping[Any, Task],
    data_dir: str | os.PathLike[str] | None,
) -> None:
    """Refuse records that were made on other rows than those in hand, or in the data folder."""
    tasks: dict[Any, Task | None] = dict(loaded)
    on_the_same_rows = {record.data["fingerprint"]: job for job, record in recorded}
    for fingerprint, job in on_the_same_rows.items():
        source = (job.task, job.split)
        if source not in tasks and data_folder(data_dir):
            tasks[source] = None
            with suppress(ValueError):  # the records are enough where the folder lacks the task
                tasks[source] = job.load(data_dir)
        task = tasks.get(source)
        if task and job.rows(task).fingerprint != fingerprint:
            raise ValueError(
                f"This copy of {task.name} differs from the one behind its records: their "
                "fingerprints differ. To train on this copy, choose another runs_dir. To read the "
                "records, set neither data_dir nor COREGATE_DATA."
            )
