"""The jobs that a sweep has to do. Any number of processes may go through them at once."""

import gc
import os
import shutil
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from coregate.classifier import registry
from coregate.classifier.engine.loading import WeightsDoNotFit, sharing_backbone
from coregate.data.catalog import task_title
from coregate.data.tasks import Task
from coregate.runs import making
from coregate.runs.jobs import Job, Run
from coregate.runs.record import write_record
from coregate.utils.locks import try_lock


@dataclass(frozen=True)
class Work:
    """Jobs by the names of their records' files. One is over when it has a record or a log."""

    jobs: Mapping[str, Job]
    tasks: Mapping[Any, Task]  # by a job's task and split
    folder: Path  # the store's
    scratch: Path  # for the logs of failures, and for the fresh records of retrained jobs
    retrained: Mapping[str, str | None]  # each with its record's precision
    entries: Mapping[tuple[str, str], registry.Entry] = field(default_factory=registry.for_sending)

    def path(self, name: str) -> Path:
        """Where a job's record goes."""
        return (self.scratch if name in self.retrained else self.folder) / f"{name}.json"

    def log(self, name: str) -> Path:
        """Where a job's traceback goes, if it fails."""
        return self.scratch / f"{name}.log"

    def left(self) -> list[str]:
        """The jobs that are not over, in the order of doing them.

        That is one frozen model after another, so that each is loaded once. Within that it is one
        task and prompt after another, so that stopping early leaves whole cells, and then seed by
        seed, so that the arms of a pair run on the same machine. A job whose lock file is there
        goes last: it is in another's hands, or has killed its worker.
        """
        present = {path for folder in (self.folder, self.scratch) for path in folder.glob("*")}
        models = list(dict.fromkeys(map(self._frozen_model, self.jobs)))

        places = {name: _cell_and_seed(job) for name, job in self.jobs.items()}
        cells = list(dict.fromkeys(cell for cell, _ in places.values()))

        def order(name: str) -> tuple[bool, int, int, int]:
            (cell, seed), model = places[name], self._frozen_model(name)
            return self._lock(name) in present, models.index(model), cells.index(cell), seed

        left = (name for name in self.jobs if present.isdisjoint([self.path(name), self.log(name)]))
        return sorted(left, key=order)

    def do_what_is_free(
        self,
        device: torch.device,
        starting: Callable[[str], object],
        advance: Callable[[float], object] = lambda share: None,
    ) -> Iterator[tuple[str, Exception]]:
        """Do each job that is neither over nor another's, and yield those that fail."""
        for model, names in groupby(self.left(), key=self._frozen_model):
            too_large: Exception | None = None  # which every job on this model would find
            with sharing_backbone() if model else nullcontext():
                for name in names:
                    with try_lock(self._lock(name)) as ours:
                        if ours is False or name not in self.left():
                            continue
                        starting(name)
                        error = too_large or self._attempt(name, device, advance)
                        if error:
                            report = "".join(traceback.format_exception(error))
                            self.log(name).write_text(report, encoding="utf-8")
                            if model and isinstance(error, WeightsDoNotFit):
                                too_large = error
                            yield name, error

    def free(self, names: list[str]) -> int:
        """How many of these jobs no process is at."""

        def is_free(lock: Path) -> bool:
            with try_lock(lock, keep_file=True) as ours:
                return ours is not False

        return sum(not lock.exists() or is_free(lock) for lock in map(self._lock, names))

    def remove_spent_locks(self) -> None:
        """Remove the lock files that a stopped worker, or `free`, left of jobs that are over."""
        for name in self.jobs.keys() - self.left():
            with try_lock(self._lock(name)):  # whose file goes when it is released
                pass

    def describe(self, name: str) -> str:
        """A job in a few words: its task, and the settings in which the sweep's runs differ."""
        job = self.jobs[name]
        if not isinstance(job, Run):
            return job.name
        others = [vars(run.settings) for run in self.jobs.values() if isinstance(run, Run)]
        own = [
            f"{setting}={value}"
            for setting, value in vars(job.settings).items()
            if setting not in ("model", "template", "label_words")
            and any(other[setting] != value for other in others)
        ]
        return ", ".join([task_title(job.task_name), *own])

    def last_progress(self) -> tuple[int, float]:
        """What changes when a worker gets anywhere: the jobs left, and the latest checkpoint."""
        times = [0.0]
        for path in self.folder.glob("checkpoints/*/*.safetensors"):
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        return len(self.left()), max(times)

    def _attempt(
        self, name: str, device: torch.device, advance: Callable[[float], object]
    ) -> Exception | None:
        """Make one job's record, or return the error."""
        job, checkpoints = self.jobs[name], self.folder / "checkpoints" / name
        writable = os.access(self.folder, os.W_OK)  # retraining needs no right to write there
        task, precision = self.tasks[job.task, job.split], self.retrained.get(name)
        try:
            record = making.make(
                job, task, device, advance, checkpoints if writable else None, precision
            )
            write_record(self.path(name), record)
            shutil.rmtree(checkpoints, ignore_errors=True)
        except Exception as error:
            link: BaseException | None = error
            while link:  # a traceback's variables would keep the failed run's model in memory
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            gc.collect()
            return error
        finally:
            with suppress(OSError):
                checkpoints.rmdir()  # if it holds nothing to go on from
        return None

    def _frozen_model(self, name: str) -> str | None:
        job = self.jobs[name]
        return (
            job.settings.model if isinstance(job, Run) and not job.settings.train_backbone else None
        )

    def _lock(self, name: str) -> Path:
        return self.folder / f".{name}.lock"


def _cell_and_seed(job: Job) -> tuple[Any, int]:
    if isinstance(job, Run):
        return (job.task_name, job.settings.prompt, job.setup), job.settings.seed
    return job.task_name, 0
