"""The lock by which one sweep or worker keeps the others off a run.

It is a POSIX record lock. The system frees one when its holder dies, however it dies, and unlike
flock it holds between the nodes of NFS and GPFS alike.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fasteners import InterProcessLock

# Such a lock belongs to the whole process, so its threads need one of their own.
_within_process: dict[Path, threading.Lock] = {}


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock is ours for the block. Where there are no locks, it always is."""
    with ExitStack() as held:
        among_threads = _within_process.setdefault(path.resolve(), threading.Lock())
        if ours := among_threads.acquire(blocking=False):
            held.callback(among_threads.release)
            ours = _acquire(path, held) is not False
        yield ours


def locks_work(folder: Path) -> bool:
    """Whether the file system of this scratch folder has locks."""
    with ExitStack() as held:
        return _acquire(folder / "probe.lock", held) is not None


def _acquire(path: Path, held: ExitStack) -> bool | None:
    """Whether the lock was free, or None if the file system has no locks."""
    lock = InterProcessLock(path)
    try:
        if acquired := lock.acquire(blocking=False):
            held.callback(lock.release)
    except threading.ThreadError:
        return None
    return acquired
