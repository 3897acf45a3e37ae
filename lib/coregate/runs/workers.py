"""Getting a sweep's work done: in this process, or by workers that are watched and replaced.

Workers share the run store and one scratch folder in it, and nothing else.
"""

import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from coregate.allocation import tune_allocator
from coregate.classifier import registry
from coregate.data.tasks import Task
from coregate.runs.executor import Executor, SweepError
from coregate.runs.jobs import Job
from coregate.runs.pools import LocalPool, SlurmPool
from coregate.runs.record import Record, read_record
from coregate.runs.retraining import difference
from coregate.runs.store import RunStore, as_asked
from coregate.runs.work import Work
from coregate.utils.devices import resolve_device
from coregate.utils.locks import try_lock
from coregate.utils.progress import Progress

ATTEMPTS = 3  # for each worker of a pool, with no new record or checkpoint between them
_SHOWN_FAILURES, _SHOWN_LINES = 5, 20


def do_jobs(
    jobs: Mapping[str, Job],
    tasks: Mapping[Any, Task],
    store: RunStore,
    recorded: Mapping[str, Record],
    executor: Executor,
    device: str,
    progress: bool,
) -> dict[str, Record]:
    """The jobs' fresh records. Of those that were `recorded` already, it prints how they differ."""
    folder = store.folder.resolve()
    if executor.kind != "slurm":  # a cluster's login node need not have its workers' GPU
        resolve_device(device)
    scratch = Path(tempfile.mkdtemp(prefix="sweep-", dir=None if executor.inline else folder))
    precisions = {n: r.provenance.get("precision") for n, r in recorded.items() if n in jobs}
    work = Work(jobs, tasks, folder, scratch, precisions)
    try:
        with Progress(len(jobs), visible=progress) as bar:
            if executor.inline:
                _run_inline(work, resolve_device(device), bar)
            else:
                _run_on_workers(work, executor, executor.device(device), bar)
    finally:  # what was retrained is told even if another job failed
        done = [name for name in jobs if work.path(name).exists()]
        fresh = {name: as_asked(read_record(work.path(name)), jobs[name]) for name in done}
        for name in filter(recorded.__contains__, fresh):
            line = difference(fresh[name], recorded[name], store.on_task(jobs[name]))
            print(f"{jobs[name].name}: {line}")
        if not isinstance(sys.exception(), SweepError):  # whose message points to the logs
            shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            (folder / "checkpoints").rmdir()
    return fresh


def _run_inline(work: Work, device: torch.device, progress: Progress) -> None:
    """A failure does not stop the others. The first is raised at the end, with a note of each."""

    def starting(name: str) -> None:
        progress.finished(len(work.jobs) - len(work.left()), starting=work.describe(name))

    failures, waiting = {}, False
    while work.left():
        for name, error in work.do_what_is_free(device, starting, progress.advance):
            print(f"{name} failed: {type(error).__name__}: {error}")
            failures[name] = error
        others = work.left()
        if others:
            if not waiting:
                print(f"Waiting for {len(others)} that another sweep has in hand.")
            waiting = True
            time.sleep(0.5)
    if failures:
        first = next(iter(failures.values()))
        first.add_note(f"{len(failures)} of {len(work.jobs)} failed; the others are recorded.")
        raise first


def worker(scratch: str, device: str) -> None:
    """Go through the work until all of it is over or in another's hands."""
    tune_allocator()
    work: Work = pickle.loads((Path(scratch) / "work.pickle").read_bytes())
    registry.restore(work.entries)
    here = resolve_device(device)
    for _ in work.do_what_is_free(here, lambda name: print(f"Taking {name}", flush=True)):
        torch.empty(1, device=here).zero_().item()  # a CUDA fault must end this worker


def _run_on_workers(work: Work, executor: Executor, device: str, progress: Progress) -> None:
    scratch, logs = work.scratch, work.scratch / "workers"
    pool: LocalPool | SlurmPool
    if executor.kind == "local":
        program = f"import sys, {__name__} as workers; workers.worker(*sys.argv[1:])"
        command = [sys.executable, "-c", program, str(scratch), device]
        pool = LocalPool(logs, command, executor.workers, device)
    else:
        call = partial(worker, str(scratch), device)
        pool = SlurmPool(logs, call, executor.workers, executor.slurm_settings())
    with try_lock(scratch / "probe.lock") as ours:
        if ours is None and pool.size > 1:
            raise ValueError(
                "The file system of runs_dir has no locks, so workers could not share out the "
                "runs. Choose another runs_dir, or workers=1."
            )
    try:
        (scratch / "work.pickle").write_bytes(cloudpickle.dumps(work))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f'The jobs cannot be sent to a worker ({error}). Take the executor "inline".'
        ) from error
    try:
        _watch(work, pool, progress)
    finally:
        pool.stop()
        work.remove_spent_locks()
    failed = [work.log(name) for name in work.jobs if work.log(name).exists()]
    if failed:
        raise SweepError(
            f"{len(failed)} of {len(work.jobs)} failed; the others are recorded, and starting "
            f"again tries these anew. All logs are in {scratch}.\n\n"
            + "\n".join(map(_tail, failed[:_SHOWN_FAILURES]))
        )


def _watch(work: Work, pool: LocalPool | SlurmPool, progress: Progress) -> None:
    """Keep the pool full until every job is over, unless its workers keep ending in vain."""
    start, before, started_since = time.monotonic(), work.last_progress(), 0
    while True:
        alive = pool.alive()  # first, so that all that an ended worker did is seen
        now = work.last_progress()
        if now != before:
            before, started_since = now, 0
        left = work.left()
        progress.finished(len(work.jobs) - len(left))
        if not left and work.free(list(work.jobs)) == len(work.jobs):  # and all have tidied up
            return
        free = work.free(left)
        on_their_way = max(0, alive - (len(left) - free))
        wanted = min(pool.size - alive, free - on_their_way)
        if wanted > 0 and started_since < ATTEMPTS * pool.size:
            pool.start(wanted)
            started_since += wanted
        elif wanted > 0 and not alive:
            logs = sorted(pool.logs.glob("*.out"), key=lambda path: path.stat().st_mtime)
            raise SweepError(
                f"The workers keep ending with nothing done, perhaps for lack of memory or time. "
                f"{len(left)} jobs are left, such as {left[0]}. The logs are in {work.scratch}.\n\n"
                + (_tail(logs[-1]) if logs else "Do the workers share the file system of runs_dir?")
            )
        time.sleep(min(pool.longest_pause, 0.2 + (time.monotonic() - start) / 50))


def _tail(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return "\n".join([f"The end of {log.name}:", *lines[-_SHOWN_LINES:]])
