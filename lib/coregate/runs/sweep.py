"""Ask for a grid: get what is recorded, make the rest, and hear how many of each there were."""

import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path

import torch

from coregate import registry
from coregate.data.fewshot import Split
from coregate.data.tasks import Task
from coregate.devices import resolve_device
from coregate.engine.sharing import sharing_backbone
from coregate.executors import Executor, SweepError
from coregate.models.backbone import WeightsDoNotFit
from coregate.progress import Progress
from coregate.runs.jobs import Advance, Job
from coregate.runs.locks import locks_work, try_lock
from coregate.runs.record import Record
from coregate.runs.retraining import difference
from coregate.runs.run import Run
from coregate.runs.store import RunStore, read_record, write_record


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
    `retrain` does every job afresh in its record's precision, prints how the two differ, and
    returns the fresh result. The record on disk stays as it is.

    `executor` says where the jobs are done. Sweeps on one store share their work. A job that fails
    is raised once the others have finished: as its own error inline, and else as a SweepError.
    """
    store = runs_dir if isinstance(runs_dir, RunStore) else RunStore(runs_dir)
    executor = executor if isinstance(executor, Executor) else Executor(executor)
    device_here(device, executor)
    names = [store.path(job).stem for job in jobs]
    unique = dict(zip(names, jobs, strict=True))
    records = {name: record for name, job in unique.items() if (record := store.get(job))}
    pending = {name: job for name, job in unique.items() if retrain or name not in records}
    if pending:
        executor.check_available()

    sources = {(job.task, job.split): job for job in pending.values()}
    tasks = {source: job.load(data_dir) for source, job in sources.items()}
    for job in pending.values():
        job.check(tasks[job.task, job.split])
    if not retrain:
        for name, record in records.items():
            if task := tasks.get((unique[name].task, unique[name].split)):
                _check_same_copy(unique[name].rows(task), record)
    if data_dir is not None and not pending:
        _note_other_copies([(unique[name], record) for name, record in records.items()], data_dir)
    if pending.keys() - records.keys() or (pending and not executor.inline):
        store.check_writable()
    print(f"{len(unique)} asked for: {len(unique) - len(pending)} recorded, {len(pending)} to run.")

    if pending:
        with _scratch(None if executor.inline else store.folder.resolve()) as scratch:
            todo = {name: job.as_recorded(records.get(name)) for name, job in pending.items()}
            work = Sweep(todo, tasks, store.folder.resolve(), scratch, set(records))
            try:
                with Progress(len(todo), visible=progress) as bar:
                    executor.run(work, device, bar)
            finally:  # what was retrained is told even if another job failed
                fresh = {n: read_record(work.path(n)) for n in todo if work.path(n).exists()}
                for name in filter(records.__contains__, fresh):
                    told = difference(fresh[name], records[name], store.on_task(todo[name]))
                    print(f"{todo[name].name}: {told}")
        records |= fresh
    return [job.as_asked(records[name]) for name, job in zip(names, jobs, strict=True)]


@dataclass(frozen=True)
class Sweep:
    """The jobs that a sweep has to do, each under the name of its record's file.

    Any number of processes may go through it at once. A job is done when its record exists.
    """

    jobs: Mapping[str, Job]
    tasks: Mapping[tuple[str | Task, Split | None], Task]  # by a job's task and split
    folder: Path  # the store's
    scratch: Path  # for the workers' logs, and the fresh records of the jobs in `recorded`
    recorded: set[str]
    entries: Mapping[tuple[str, str], registry.Entry] = field(default_factory=registry.user_entries)

    def path(self, name: str) -> Path:
        """Where a job's record goes."""
        return (self.scratch if name in self.recorded else self.folder) / f"{name}.json"

    def unfinished(self, skip: Iterable[str] = ()) -> list[str]:
        """The jobs without a record, in the order of doing them.

        That is one frozen model after another, so that each is loaded once, and then seed by seed,
        so that the arms of a comparison run on the same machine and are recorded together.
        """
        done = {path for folder in (self.folder, self.scratch) for path in folder.glob("*.json")}
        models = list(dict.fromkeys(job.frozen_model for job in self.jobs.values()))
        done.update(map(self.path, skip))

        def order(name: str) -> tuple[int, int]:
            job = self.jobs[name]
            return models.index(job.frozen_model), job.settings.seed if isinstance(job, Run) else 0

        return sorted((name for name in self.jobs if self.path(name) not in done), key=order)

    def take(self, names: Iterable[str]) -> Generator[str, None, None]:
        """Each job that is neither done nor another's. It is ours until the next is asked for."""
        for model, group in groupby(names, key=lambda name: self.jobs[name].frozen_model):
            with sharing_backbone() if model else nullcontext():
                for name in group:
                    with self.lock(name) as ours, ExitStack() as afterwards:
                        if ours:
                            # A rival who locks the file just as it goes finds the record there.
                            afterwards.callback(_remove, self._lock_path(name))
                        if ours and not _exists(self.path(name)):
                            yield name

    def make(self, name: str, device: torch.device, advance: Advance) -> None:
        """Make a job's record. A run goes on from its checkpoint, if it has one."""
        job = self.jobs[name]
        with RunStore(self.folder).checkpoints(job) as folder:
            if isinstance(job, Run) and job.checkpoint_dir is None and self._writable:
                while not folder.is_dir():  # another worker may just be removing its empty parent
                    with suppress(FileNotFoundError):
                        folder.mkdir(parents=True)
                job = replace(job, checkpoint_dir=folder)
            record = job.execute(self.tasks[job.task, job.split], device, advance)
            write_record(self.path(name), record)

    def failing_with(self, name: str, error: Exception) -> list[str]:
        """The other unfinished jobs that would end in the same error, and so need not be tried.

        If a frozen model's weights do not fit, those are all the jobs on that model.
        """
        model = self.jobs[name].frozen_model
        if not model or not isinstance(error, WeightsDoNotFit):
            return []
        return [n for n in self.unfinished([name]) if self.jobs[n].frozen_model == model]

    def lock(self, name: str) -> AbstractContextManager[bool]:
        """Whether a job is ours for the length of the block."""
        return try_lock(self._lock_path(name)) if self._writable else nullcontext(True)

    def is_free(self, name: str) -> bool:
        """Whether no process is at a job. Asking leaves no lock file behind."""
        if not self._lock_path(name).exists():
            return True
        with self.lock(name) as ours:
            if ours and _exists(self.path(name)):  # its worker removed the file a moment ago
                _remove(self._lock_path(name))
            return ours

    def can_be_shared(self) -> bool:
        """Whether the store's file system has the locks that several workers need."""
        return locks_work(self.scratch)

    def last_saved(self, name: str) -> float:
        """When a job's checkpoint was written, or 0 if it has none."""
        files = RunStore(self.folder).checkpoint_folder(self.jobs[name]).glob("*.safetensors")
        return max((path.stat().st_mtime for path in files), default=0)

    def _lock_path(self, name: str) -> Path:
        return self.folder / f".{name}.lock"

    @property
    def _writable(self) -> bool:
        return os.access(self.folder, os.W_OK)  # retraining needs no right to write there


def device_here(device: str | torch.device, executor: Executor) -> torch.device:
    """The device for this process. A cluster's login node need not have its workers' GPU."""
    on_cluster = executor.kind == "slurm" and str(device).startswith("cuda")
    return resolve_device("auto" if on_cluster else device)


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


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _exists(path: Path) -> bool:
    """Opening the folder makes NFS forget that the file was absent a moment ago."""
    with os.scandir(path.parent):
        return path.exists()


def _note_other_copies(
    recorded: Sequence[tuple[Job, Record]], data_dir: str | os.PathLike[str]
) -> None:
    """Someone who names a data folder should hear if the records were made on other rows."""
    on_the_same_rows = {record.data["fingerprint"]: job for job, record in recorded}
    by_source = {(job.task, job.split): job for job in on_the_same_rows.values()}
    load = cache(lambda task, split: by_source[task, split].load(data_dir))
    differing = set()
    for fingerprint, job in on_the_same_rows.items():
        with suppress(ValueError):  # the records are enough where the folder lacks the task
            if job.rows(load(job.task, job.split)).fingerprint != fingerprint:
                differing.add(job.task_name)
    for name in sorted(differing):
        print(
            f"Note: the copy of {name} in {data_dir} differs from the one behind its records, "
            "which are returned as they are. To train on this copy, choose another runs_dir."
        )


def _check_same_copy(task: Task, record: Record) -> None:
    if task.fingerprint != record.data["fingerprint"]:
        raise ValueError(
            f"This copy of {task.name} ({task.fingerprint}) is not the one behind the grid's "
            f"records ({record.data['fingerprint']}): the fingerprints differ, so new runs could "
            "not be compared with them. Use that copy, or another runs_dir."
        )
