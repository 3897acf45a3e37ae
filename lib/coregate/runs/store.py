"""A folder of records, one JSON file each, named by what was asked for."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fasteners import InterProcessLock

from coregate.runs.jobs import Job, Run
from coregate.runs.record import Record, read_record

# A file's lock belongs to the whole process, so its threads need one of their own.
_within_process: dict[Path, threading.Lock] = {}


class RunStore:
    """Finds records. A file is either absent or whole."""

    def __init__(self, folder: str | os.PathLike[str], also_read: Path | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self.also_read = also_read or self.folder  # a second folder, which is never written to

    def path(self, job: Job) -> Path:
        """Where `job`'s record is, or would be."""
        name = f"{job.name}-{job.key}.json"
        found = (folder / name for folder in (self.folder, self.also_read))
        return next(filter(Path.exists, found), self.folder / name)

    def has(self, job: Job) -> bool:
        """Whether `job` has a record, without reading it."""
        return self.path(job).exists()

    def get(self, job: Job) -> Record | None:
        """`job`'s record, if it has one."""
        return as_asked(read_record(path), job) if (path := self.path(job)).exists() else None

    def on_task(self, job: Job) -> Iterator[Record]:
        """The records on `job`'s task, and on any whose name begins as its does."""
        pattern = f"{job.name.partition('-')[0]}-*.json"
        folders = self.also_read, self.folder
        paths = {path.name: path for folder in folders for path in folder.glob(pattern)}
        return map(read_record, paths.values())

    def __iter__(self) -> Iterator[Record]:
        return map(read_record, sorted(self.folder.glob("*.json")))


def as_asked(record: Record, job: Job) -> Record:
    """`record` under its job's names. A record holds no local path, and a folder may have moved."""
    settings = {"settings": job.settings.to_json()} if isinstance(job, Run) else {}
    data = record.data | {"name": job.task_name}
    return replace(record, config=record.config | settings, data=data)


@contextmanager
def try_lock(path: Path, keep_file: bool = False) -> Iterator[bool | None]:
    """Yield whether the lock is ours for the block, or None if the file system has no locks.

    It is a POSIX record lock. The system frees one when its holder dies, however it dies, and
    unlike flock it holds between the nodes of NFS and GPFS alike. Its file stays only then.
    """
    with ExitStack() as held:
        among_threads = _within_process.setdefault(path.resolve(), threading.Lock())
        ours: bool | None
        if ours := among_threads.acquire(blocking=False):
            held.callback(among_threads.release)
            lock = InterProcessLock(path)
            try:
                if ours := lock.acquire(blocking=False):
                    held.callback(lock.release)
            except (threading.ThreadError, OSError):
                ours = None
            if ours is not False and not keep_file:
                held.callback(_remove, path)
        yield ours


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
