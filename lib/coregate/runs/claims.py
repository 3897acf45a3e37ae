"""Locks by which sweeps and workers keep out of each other's way.

They are POSIX record locks. The system frees one when its holder dies, however it dies, and unlike
flock they hold between the nodes of NFS and GPFS alike.
"""

import errno
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

# Such a lock belongs to the whole process, so its threads need one of their own.
_within_process: dict[Path, threading.Lock] = {}


@contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Try for the lock at `path`, without waiting, and yield whether it is ours for the block."""
    with ExitStack() as stack:
        among_threads = _within_process.setdefault(path.resolve(), threading.Lock())
        if ours := among_threads.acquire(blocking=False):
            stack.callback(among_threads.release)
            file = stack.enter_context(path.open("a"))
            if ours := _lock(file) is not False and _is_still_at(path, file):
                stack.callback(_remove, path)  # while it is held
        yield ours


def locks_work(folder: Path) -> bool:
    """Whether this file system has locks. Without them, every claim succeeds."""
    with tempfile.TemporaryFile("w", dir=folder) as file:
        return _lock(file) is not None


def _lock(file: IO[str]) -> bool | None:
    """Whether the lock was had, or None where there are no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _is_still_at(path: Path, file: IO[str]) -> bool:
    """The last holder may have removed the file between our opening and locking it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except OSError:
        return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
