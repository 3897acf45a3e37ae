"""A folder of records, one JSON file each, named by what was asked for."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from coregate.runs.jobs import Job, Run
from coregate.runs.record import Record, read_record
from coregate.utils.files import find


class RunStore:
    """Finds records. A file is either absent or whole."""

    def __init__(self, folder: str | os.PathLike[str], also_read: Path | None = None) -> None:
        self.folder = find(folder)
        self.also_read = also_read or self.folder  # a second folder, which is never written to

    def path(self, job: Job) -> Path:
        """Where `job`'s record is, or would be."""
        name = f"{job.name}-{job.key}.json"
        candidates = (folder / name for folder in (self.folder, self.also_read))
        return next(filter(Path.exists, candidates), self.folder / name)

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
