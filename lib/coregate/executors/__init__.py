"""Where a sweep's workers run: in this process, on this machine, or on a SLURM cluster."""

from coregate.executors.executor import Executor

__all__ = ["Executor"]
