"""Where a sweep's jobs are done: in this process, on this machine, or on a SLURM cluster."""

from coregate.executors.executor import Executor, SweepError

__all__ = ["Executor", "SweepError"]
