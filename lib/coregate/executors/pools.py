"""Starting, counting and stopping worker processes through submitit."""

import getpass
import os
import shlex
import subprocess
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import submitit
import torch
from submitit.core.utils import FailedJobError

from coregate.executors.executor import Executor

CORES_PER_WORKER = 4
SLURM_WORKERS = 8
_UNLIMITED = 10**6
_ORDINARY_WAITS = {"None", "Resources", "Priority", "BeginTime", "Prolog", "Cleaning"}


class Pool(ABC):
    """Up to `size` workers, whose logs go to `folder`."""

    size: int
    longest_pause: float  # seconds between two looks at the workers

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.jobs: list[Any] = []

    @abstractmethod
    def start(self, work: Callable[[], object], count: int) -> None:
        """Start `count` more workers, each of which calls `work`."""

    @abstractmethod
    def alive(self) -> list[Any]:
        """The workers that are running, or waiting to."""

    @abstractmethod
    def stop(self, *, finished: bool) -> None:
        """End all workers. If the work is `finished`, those that run are about to end anyway."""

    def last_log(self) -> Path:
        """The output of the latest worker that has written any."""
        logs = [job.paths.stdout for job in self.jobs]
        return next(filter(Path.exists, reversed(logs)), logs[-1])


class LocalPool(Pool):
    """Processes on this machine, which share out its cores and take its GPUs in turn."""

    longest_pause = 2

    def __init__(self, folder: Path, workers: int | None, device: str) -> None:
        super().__init__(folder)
        self.visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = torch.cuda.device_count()
        names = self.visible.split(",") if self.visible else list(map(str, range(count)))
        self.gpus = names[:count] if device in ("auto", "cuda") else []
        cores = torch.get_num_threads()
        on_cores = device in ("auto", "cpu")  # and not on one GPU that was named
        self.size = workers or len(self.gpus) or max(1, on_cores * cores // CORES_PER_WORKER)
        self.threads = max(1, cores // self.size)
        self._slots: dict[int, Any] = {}

    def start(self, work: Callable[[], object], count: int) -> None:
        alive = self.alive()
        free = [slot for slot in range(self.size) if self._slots.get(slot) not in alive]
        for slot in free[:count]:
            executor = submitit.LocalExecutor(self.folder, python=shlex.join(self.command(slot)))
            executor.update_parameters(timeout_min=_UNLIMITED, stderr_to_stdout=True)
            self._slots[slot] = executor.submit(work)
            self.jobs.append(self._slots[slot])

    def command(self, slot: int) -> list[str]:
        """Python, with one worker's GPU and threads. submitit alone would hide every GPU."""
        gpu = self.gpus[slot % len(self.gpus)] if self.gpus else self.visible
        shown = ["-u", "CUDA_VISIBLE_DEVICES"] if gpu is None else [f"CUDA_VISIBLE_DEVICES={gpu}"]
        threads = [f"{library}_NUM_THREADS={self.threads}" for library in ("OMP", "MKL")]
        return ["env", *shown, *threads, sys.executable]

    def alive(self) -> list[Any]:
        return [job for job in self.jobs if not job.done()]

    def stop(self, *, finished: bool) -> None:
        for job in [] if finished else self.alive():
            job.cancel()
        while self.alive():
            time.sleep(0.05)


class SlurmPool(Pool):
    """Job arrays, whose jobs put themselves back in the queue when pre-empted or out of time."""

    longest_pause = 30

    def __init__(self, folder: Path, workers: int | None, settings: dict[str, Any]) -> None:
        super().__init__(folder)
        self.size = workers or SLURM_WORKERS
        self._ended: set[str] = set()
        self.executor = submitit.SlurmExecutor(folder, max_num_timeout=_UNLIMITED)
        extra = {"requeue": True} | dict(settings.get("additional_parameters", {}))
        defaults = {"job_name": "coregate", "stderr_to_stdout": True}
        self.executor.update_parameters(**defaults | settings | {"additional_parameters": extra})

    def start(self, work: Callable[[], object], count: int) -> None:
        # If this process is itself a SLURM job, its variables would mislead the workers' srun.
        kept = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                self.jobs += self.executor.submit_array([_Requeued(work)] * count)
        except FailedJobError as error:
            message = f"SLURM refused the jobs; check the slurm settings. {error}"
            if not self.jobs:
                raise ValueError(message) from error
            warnings.warn(message, stacklevel=1)  # the other workers go on

    def alive(self) -> list[Any]:
        # submitit asks sacct, which has no answer on a cluster that keeps no accounts.
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i|%r"]
        unfiltered = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        queue = subprocess.run(
            [*command, "--user", getpass.getuser()], capture_output=True, text=True, env=unfiltered
        )
        if queue.returncode:  # a controller that does not answer has lost no job
            warnings.warn(f"squeue failed, and will be asked again: {queue.stderr}", stacklevel=1)
        else:
            reasons = dict(line.partition("|")[::2] for line in queue.stdout.splitlines())
            ours = {job.job_id for job in self.jobs}
            self._ended = ours - reasons.keys()
            for reason in {reasons[name] for name in ours - self._ended} - _ORDINARY_WAITS:
                warnings.warn(f"SLURM is holding a worker back: {reason}.", stacklevel=1)
        return [job for job in self.jobs if job.job_id not in self._ended]

    def stop(self, *, finished: bool) -> None:
        if ids := [job.job_id for job in self.alive()]:
            subprocess.run(["scancel", *ids], capture_output=True)


class _Requeued(submitit.helpers.Checkpointable):
    """submitit calls this again in a requeued job. All that it needs to know is in the store."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work

    def __call__(self) -> None:
        self.work()


def pool_for(executor: Executor, folder: Path, device: str) -> Pool:
    """The workers of a "local" or "slurm" executor, none of them started yet."""
    if "%" in str(folder):
        raise ValueError(f"Workers cannot log to {str(folder)!r}. Choose a runs_dir without a %.")
    if executor.kind == "local":
        return LocalPool(folder, executor.workers, device)
    return SlurmPool(folder, executor.workers, executor.slurm_settings())
