"""Starting, counting and stopping worker processes, on this machine or through SLURM."""

import getpass
import os
import subprocess
import warnings
from pathlib import Path
from typing import Any

import torch

CORES_PER_WORKER = 4
SLURM_WORKERS = 8
_REQUEUES = 20  # of one SLURM job; a sweep that is still watching then starts another
_ORDINARY_WAITS = {"None", "Resources", "Priority", "BeginTime", "Prolog", "Cleaning"}


class LocalPool:
    """Processes on this machine, which share out its cores and take its GPUs in turn."""

    longest_pause = 2  # seconds between two looks at the workers

    def __init__(self, logs: Path, command: list[str], workers: int | None, device: str) -> None:
        self.logs, self.command = logs, command
        visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
        names = visible.split(",") if visible else list(map(str, range(count)))
        self.gpus = names[:count] if device in ("auto", "cuda") else []
        cores = torch.get_num_threads()
        on_cores = max(1, cores // CORES_PER_WORKER) if device in ("auto", "cpu") else 1
        self.size = workers or len(self.gpus) or on_cores
        self.threads = max(1, cores // self.size)
        self._slots: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, count: int) -> None:
        """Start `count` more workers."""
        self.logs.mkdir(exist_ok=True)
        busy = {slot for slot, process in self._slots.items() if process.poll() is None}
        for slot in sorted(set(range(self.size)) - busy)[:count]:
            with (self.logs / f"{slot}.out").open("ab") as log:
                options: dict[str, Any] = {"stdout": log, "stderr": log, "start_new_session": True}
                self._slots[slot] = subprocess.Popen(
                    self.command, env=self.environment(slot), **options
                )

    def environment(self, slot: int) -> dict[str, str]:
        """One worker's variables, with its GPU and its share of the threads."""
        own = {f"{library}_NUM_THREADS": str(self.threads) for library in ("OMP", "MKL")}
        if self.gpus:
            own["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)]
        return os.environ | own

    def alive(self) -> int:
        """The number of workers that are running."""
        return sum(process.poll() is None for process in self._slots.values())

    def stop(self) -> None:
        """End all workers."""
        for process in self._slots.values():
            process.kill()
            process.wait()


class SlurmPool:
    """Job arrays, whose jobs put themselves back in the queue when pre-empted or out of time."""

    longest_pause = 30

    def __init__(
        self, logs: Path, work: Any, workers: int | None, settings: dict[str, Any]
    ) -> None:
        import submitit  # which Windows cannot import

        if "%" in str(logs):
            raise ValueError(f"SLURM cannot log to {str(logs)!r}. Choose a runs_dir without a %.")

        class Requeued(submitit.helpers.Checkpointable):
            """submitit calls this again in a requeued job. All that it needs is in the store."""

            def __call__(self) -> None:
                work()

        self.logs, self.size, self._work = logs, workers or SLURM_WORKERS, Requeued()
        self._ids: set[str] = set()  # of the jobs that are running, or waiting to
        self._submitted = False
        self.executor = submitit.SlurmExecutor(logs, max_num_timeout=_REQUEUES)
        extra = {"requeue": True} | dict(settings.get("additional_parameters", {}))
        defaults = {"job_name": "coregate", "stderr_to_stdout": True}
        self.executor.update_parameters(**defaults | settings | {"additional_parameters": extra})

    def start(self, count: int) -> None:
        """Submit `count` more workers."""
        from submitit import helpers
        from submitit.core.utils import FailedJobError

        # If this process is itself a SLURM job, its variables would mislead the workers' srun.
        kept = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            with helpers.clean_env():
                os.environ.update(kept)
                self._ids |= {
                    job.job_id for job in self.executor.submit_array([self._work] * count)
                }
        except FailedJobError as error:
            message = f"SLURM refused the jobs; check the slurm settings. {error}"
            if not self._submitted:
                raise ValueError(message) from error
            warnings.warn(message, stacklevel=1)  # the other workers go on
        self._submitted = True

    def alive(self) -> int:
        """The number of workers that are running, or waiting to."""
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
            self._ids &= reasons.keys()
            for reason in {reasons[name] for name in self._ids} - _ORDINARY_WAITS:
                warnings.warn(f"SLURM is holding a worker back: {reason}.", stacklevel=1)
        return len(self._ids)

    def stop(self) -> None:
        """Cancel all workers."""
        if self.alive():
            subprocess.run(["scancel", *self._ids], capture_output=True)
