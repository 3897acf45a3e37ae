"""Where a sweep's jobs are done: in this process, on this machine, or on a SLURM cluster."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coregate.utils.checks import one_of, whole_number

KINDS = ("inline", "local", "slurm")

# One GPU, and enough of the host to load GPT-J. A job that runs out of time is requeued.
SLURM_DEFAULTS = {"gpus_per_node": 1, "cpus_per_task": 4, "mem": "48G", "time": 240}
# submitit's names for sbatch's options, except those that would spread a worker over processes.
SLURM_SETTINGS = (
    *("account", "partition", "qos", "wckey", "job_name", "comment", "mail_type", "mail_user"),
    *("constraint", "exclude", "exclusive", "nodelist", "time", "signal_delay_s"),
    *("cpus_per_gpu", "cpus_per_task", "gpus_per_node", "gpus_per_task", "gres"),
    *("mem", "mem_per_cpu", "mem_per_gpu", "setup", "srun_args", "additional_parameters"),
)
# A default gives way to another way of asking for the same, which sbatch would refuse beside it.
_REPLACED_BY = {
    "gpus_per_node": {"gres", "gpus_per_task"},
    "cpus_per_task": {"cpus_per_gpu"},
    "mem": {"mem_per_cpu", "mem_per_gpu"},
}


class SweepError(RuntimeError):
    """Some of a sweep's jobs failed on its workers. The others are recorded."""


@dataclass(frozen=True)
class Executor:
    """Where a sweep's jobs are done.

    Args:
        kind: "inline" for this process, "local" for worker processes on this machine, or "slurm".
        workers: How many work at once. By default "local" has one for each GPU or else for each
            four cores, and "slurm" has eight.
        slurm: What each SLURM job asks for, such as {"partition": "gpu", "time": 600}.
    """

    kind: str = "inline"
    workers: int | None = None
    slurm: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of("executor", self.kind, KINDS)
        if self.workers is not None and whole_number("workers", self.workers) > 1 and self.inline:
            raise ValueError(f'workers={self.workers} needs the executor "local" or "slurm".')
        if self.slurm and self.kind != "slurm":
            raise ValueError(f'Settings for SLURM need the executor "slurm", not {self.kind!r}.')
        for name, value in self.slurm.items():
            _check_setting(one_of("SLURM setting", name, SLURM_SETTINGS), value)

    @property
    def inline(self) -> bool:
        """Whether the jobs are done in this process."""
        return self.kind == "inline"

    def slurm_settings(self) -> dict[str, Any]:
        """The given settings over the defaults. None, or a count of no GPUs, leaves one out."""
        defaults = {
            name: value
            for name, value in SLURM_DEFAULTS.items()
            if not _REPLACED_BY.get(name, set()) & self.slurm.keys()
        }
        settings = {
            name: value
            for name, value in (defaults | dict(self.slurm)).items()
            if value is not None and value is not False and (value or "gpus" not in name)
        }
        # sbatch refuses gpus_per_task without a number of tasks.
        return settings | ({"ntasks_per_node": 1} if "gpus_per_task" in settings else {})

    def device(self, asked: str) -> str:
        """A worker's device. One that was given a GPU must fail rather than go on without it."""
        settings = self.slurm_settings() if self.kind == "slurm" else {}
        has_gpu = any("gpus" in name for name in settings) or "gpu" in str(settings.get("gres"))
        return "cuda" if asked == "auto" and has_gpu else asked

    def check_available(self) -> None:
        """Refuse SLURM where its commands are missing."""
        needed = ("sbatch", "srun", "squeue", "scancel") if self.kind == "slurm" else ()
        missing = [command for command in needed if not shutil.which(command)]
        if missing:
            raise ValueError(
                f'The executor "slurm" needs {", ".join(missing)} on the PATH. Run this on a login '
                'node of the cluster, or take the executor "local".'
            )


def _check_setting(name: str, value: Any) -> None:
    if name in ("time", "signal_delay_s"):
        whole_number(f"SLURM's {name}, in {'minutes' if name == 'time' else 'seconds'},", value)
    elif name in ("setup", "srun_args"):
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise ValueError(f"SLURM's {name} must be a list of strings, not {value!r}.")
    elif name == "additional_parameters":
        if not isinstance(value, Mapping):
            raise ValueError(f"SLURM's {name} must map sbatch's options to values, not {value!r}.")
        for option, setting in value.items():
            _check_one_line(name, f"{option}={setting}")
    else:
        _check_one_line(name, value)


def _check_one_line(name: str, value: Any) -> None:
    """Each setting becomes a comment in a shell script, where a second line would be a command."""
    if not isinstance(value, str | int | None) or "\n" in str(value):
        raise ValueError(f"SLURM's {name} must be a whole number or one line, not {value!r}.")
