"""Doing a sweep's jobs in other processes: what a worker does, and how the sweep watches them.

They share the run store and one scratch folder in it, and nothing else. That folder holds the
pickled sweep, the workers' logs, and each job's `.log`. A job that fails leaves a `.failed` file,
one whose worker dies a `.started`, and one whose worker is told to end, as on pre-emption, a
`.stopped`.
"""

import pickle
import signal
import time
import traceback
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle
import torch

from coregate import registry
from coregate.allocation import tune_allocator
from coregate.devices import resolve_device
from coregate.executors.executor import SweepError
from coregate.executors.pools import Pool
from coregate.progress import Progress

if TYPE_CHECKING:
    from coregate.runs.sweep import Sweep

ATTEMPTS = 3  # a job under which so many workers have died is taken to be the cause
STOPS = 10  # and one that is stopped so often with no checkpoint between needs more time
_SHOWN_FAILURES, _SHOWN_LINES = 5, 20


def worker(scratch: Path, device: str) -> None:
    """Go through the sweep once, and do whatever is free."""
    tune_allocator()
    sweep: Sweep = pickle.loads((scratch / "sweep.pickle").read_bytes())
    registry.restore(sweep.entries)
    with closing(sweep.take(sweep.unfinished(_failed(scratch)))) as ours:
        for name in ours:
            _attempt(sweep, name, resolve_device(device))


def _attempt(sweep: "Sweep", name: str, device: torch.device) -> None:
    scratch = sweep.scratch
    if (failed := scratch / f"{name}.failed").exists():
        return
    print(f"Taking {name}", flush=True)
    with (
        (scratch / f"{name}.log").open("a", buffering=1, encoding="utf-8") as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        if reason := _why_hopeless(scratch, name, sweep.last_saved(name)):
            print(reason)
            failed.touch()
            return
        try:
            with _marked(scratch / f"{name}.{uuid.uuid4().hex}.started"):
                sweep.make(name, device, lambda share: None)
        except Exception as error:
            traceback.print_exc()
            failed.touch()
            for other in sweep.failing_with(name, error):
                (scratch / f"{other}.log").write_text(f"{error}\n", encoding="utf-8")
                (scratch / f"{other}.failed").touch()
            torch.empty(1, device=device).zero_().item()  # a CUDA fault must end this worker


@contextmanager
def _marked(started: Path) -> Iterator[None]:
    def stopped(*_: object) -> None:
        with suppress(FileNotFoundError):
            started.rename(started.with_suffix(".stopped"))

    started.touch()
    earlier = signal.signal(signal.SIGTERM, stopped)  # SLURM's warning, before it kills
    try:
        yield
    except SystemExit:  # submitit has requeued this worker
        stopped()
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
        started.unlink(missing_ok=True)


def _why_hopeless(scratch: Path, name: str, last_saved: float) -> str | None:
    if (deaths := len(list(scratch.glob(f"{name}.*.started")))) >= ATTEMPTS:
        return f"{deaths} workers were killed while at this job, perhaps for lack of memory."
    in_vain = sum(path.stat().st_mtime > last_saved for path in scratch.glob(f"{name}.*.stopped"))
    if in_vain >= STOPS:
        return f"{in_vain} workers were stopped before this job had saved anything. Raise `time`."
    return None


def run_on_workers(sweep: "Sweep", pool: Pool, device: str, progress: Progress) -> None:
    """Keep the pool at work until every job is recorded or has failed."""
    scratch = sweep.scratch
    if pool.size > 1 and not sweep.can_be_shared():
        raise ValueError(
            "The file system of runs_dir has no locks, so workers could not share out the runs. "
            "Choose another runs_dir, or workers=1."
        )
    try:
        (scratch / "sweep.pickle").write_bytes(cloudpickle.dumps(sweep))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f'The jobs cannot be sent to a worker ({error}). Take the executor "inline".'
        ) from error
    try:
        _watch(sweep, pool, device, progress)
    except BaseException:
        pool.stop(finished=False)
        raise
    pool.stop(finished=True)

    if failed := sweep.unfinished():
        logs = [_tail(scratch / f"{name}.log") for name in failed[:_SHOWN_FAILURES]]
        raise SweepError(
            f"{len(failed)} of {len(sweep.jobs)} failed; the others are recorded, and starting "
            f"again tries these anew. All logs are in {scratch}.\n\n" + "\n".join(logs)
        )


def _watch(sweep: "Sweep", pool: Pool, device: str, progress: Progress) -> None:
    scratch, start, expected, fruitless = sweep.scratch, time.monotonic(), 0, 0
    before = (len(sweep.jobs), 0)
    while True:
        alive = len(pool.alive())  # first, so that all that an ended worker did is seen
        left = sweep.unfinished(_failed(scratch))
        progress.finished(len(sweep.jobs) - len(left))
        if not left:
            return
        if (now := (len(left), len(list(scratch.glob("*.stopped"))))) != before:
            before, fruitless = now, 0  # either shows that workers can start
        wanted = _wanted(pool, sweep, left, alive) if alive < expected or not alive else 0
        if wanted and fruitless < (ATTEMPTS + 1) * pool.size:
            pool.start(partial(worker, scratch, device), wanted)
            fruitless += wanted
        elif wanted and not alive:
            raise SweepError(
                f"The workers keep ending with nothing done, and {len(left)} jobs are left. "
                f"Their logs are in {scratch}.\n\n{_tail(pool.last_log())}"
            )
        expected = alive + wanted
        time.sleep(min(pool.longest_pause, 0.2 + (time.monotonic() - start) / 50))


def _wanted(pool: Pool, sweep: "Sweep", left: list[str], alive: int) -> int:
    """How many more workers would find something to do, counting those that are on their way."""
    free = sum(map(sweep.is_free, left))
    on_their_way = max(0, alive - (len(left) - free))
    return max(0, min(pool.size - alive, free - on_their_way))


def _failed(scratch: Path) -> list[str]:
    return [path.stem for path in scratch.glob("*.failed")]


def _tail(log: Path) -> str:
    if not log.exists():
        return f"There is no {log.name}. Is runs_dir on a file system that the workers share?"
    with log.open(encoding="utf-8", errors="replace") as lines:
        return f"The end of {log.name}:\n{''.join(deque(lines, _SHOWN_LINES))}"
