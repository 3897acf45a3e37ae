"""A lock that processes share through a file."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fasteners import InterProcessLock

# A file's lock belongs to the whole process, so its threads need one of their own.
_within_process: dict[Path, threading.Lock] = {}


@contextmanager
def try_lock(path: Path, keep_file: bool = False) -> Iterator[bool | None]:
    """Yield whether the lock is ours for the block, or None if the file system has no locks.

    It is a POSIX record lock. The system frees one when its holder dies, however it dies, and
    unlike flock it holds between the nodes of NFS and GPFS alike. Its file stays only then.
    """
    with ExitStack() as held:
        among_threads = _within_process.setdefault(path.resolve(), threading.Lock())
        ours: bool | None
        ours = among_threads.acquire(blocking=False)
        if ours:
            held.callback(among_threads.release)
            lock = InterProcessLock(path)
            try:
                ours = lock.acquire(blocking=False)
                if ours:
                    held.callback(lock.release)
            except (threading.ThreadError, OSError):
                ours = None
            if ours is not False and not keep_file:
                held.callback(_remove, path)
        yield ours


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
