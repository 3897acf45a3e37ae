"""A folder of records, one JSON file each, named by what was asked for."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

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
        path = self.path(job)
        if not path.exists():
            return None
        record = read_record(path)
        differing = _differences(record, job)
        if differing:
            raise ValueError(
                f"The record {path} was made for another request than its name says: it differs "
                f"in {', '.join(differing)}. Restore it from a copy, or move it away."
            )
        return as_asked(record, job)

    def on_task(self, job: Job) -> Iterator[Record]:
        """The records on `job`'s task, and on any whose name begins as its does."""
        pattern = f"{job.name.partition('-')[0]}-*.json"
        folders = self.also_read, self.folder
        paths = {path.name: path for folder in folders for path in folder.glob(pattern)}
        return map(read_record, paths.values())

    def __iter__(self) -> Iterator[Record]:
        return map(read_record, sorted(self.folder.glob("*.json")))


def _differences(record: Record, job: Job) -> list[str]:
    """The parts of `job`'s request that `record` was not made for."""
    if "key" in record.provenance:
        return [] if record.provenance["key"] == job.key else ["its key"]
    # Records from before 0.3.0 hold the request, but for the content of a folder or of own rows.
    asked = {"split": job.split, "draw": job.draw, **job.request()}
    found = record.config | {"split": record.split, "draw": record.draw}
    if isinstance(job, Run) and record.kind == "run":
        asked = {"holdout": 0, "curve": None, "osgr": None} | asked | job.settings.to_json()
        found |= record.settings.to_json()
        del asked["settings"], asked["similarity_model"]
        if Path(job.settings.model).is_dir():
            del asked["model"]
    if isinstance(job.task, str):
        asked["task"] = job.task
    return [name for name, x in asked.items() if _as_stored(x) != _as_stored(found.get(name))]


def _as_stored(value: Any) -> str:
    return json.dumps(value or None, sort_keys=True, default=repr)


def as_asked(record: Record, job: Job) -> Record:
    """`record` under its job's names. A record holds no local path, and a folder may have moved."""
    settings = {"settings": job.settings.to_json()} if isinstance(job, Run) else {}
    data = record.data | {"name": job.task_name}
    return replace(record, config=record.config | settings, data=data)
