"""A folder of records, one JSON file each, named by what was asked for."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from scipy.special import softmax

from coregate.files import check_writable, replacing
from coregate.runs.jobs import Job
from coregate.runs.record import FORMAT, Record, array_from_json


class RunStore:
    """Reads and writes records. A file is either absent or whole."""

    def __init__(self, folder: str | os.PathLike[str], also_read: Path | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self.also_read = also_read  # a second folder of records, which is never written to

    def path(self, job: Job) -> Path:
        """Where `job`'s record is, or would be."""
        return self.folder / f"{job.name}-{job.key}.json"

    def get(self, job: Job) -> Record | None:
        """`job`'s record, if it has one."""
        path = self.path(job)
        if self.also_read and not path.exists():
            path = self.also_read / path.name
        return read_record(path) if path.exists() else None

    def named_like(self, job: Job) -> list[Record]:
        """The records of `job` and of all that differ from it only in what a name leaves out."""
        return list(self._matching(f"{job.name}-{'[0-9a-f]' * len(job.key)}.json"))

    def on_task(self, job: Job) -> Iterator[Record]:
        """The records on `job`'s task, and on any whose name begins as its does."""
        return self._matching(f"{job.name.partition('-')[0]}-*.json")

    def has(self, job: Job) -> bool:
        """Whether `job` has a record, without reading it."""
        name = self.path(job).name
        return any((folder / name).exists() for folder in (self.folder, self.also_read) if folder)

    def put(self, job: Job, record: Record) -> None:
        """Write `job`'s record under a temporary name, then rename it."""
        write_record(self.path(job), record)

    def checkpoint_folder(self, job: Job) -> Path:
        """Where `job`'s unfinished state is, or would be."""
        return self.folder / "checkpoints" / self.path(job).stem

    @contextmanager
    def checkpoints(self, job: Job) -> Iterator[Path]:
        """A folder for `job`'s unfinished state. It stays only if the block is cut short."""
        folder = self.checkpoint_folder(job)
        try:
            yield folder
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            for empty in (folder, folder.parent):
                with suppress(OSError):
                    empty.rmdir()

    def check_writable(self) -> None:
        """Fail now, rather than after a run whose record would have nowhere to go."""
        check_writable(self.folder, "records", "runs_dir")

    def __iter__(self) -> Iterator[Record]:
        return map(read_record, sorted(self.folder.glob("*.json")))

    def _matching(self, pattern: str) -> Iterator[Record]:
        folders = filter(None, (self.also_read, self.folder))
        paths = {path.name: path for folder in folders for path in folder.glob(pattern)}
        return (read_record(paths[name]) for name in sorted(paths))


def write_record(path: Path, record: Record) -> None:
    """Write one record whole or not at all, with a line for each of its parts."""
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, allow_nan=False, separators=(',', ':'))}"
        for name, value in _compacted(record).items()
        if value not in ([], {})
    ]
    with replacing(path) as temporary:
        temporary.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _compacted(record: Record) -> dict[str, Any]:
    """Format 2 keeps the history by columns, and no probabilities beside the scores."""
    names = dict.fromkeys(name for entry in record.history for name in entry)
    history = {name: [entry.get(name) for entry in record.history] for name in names}
    probes = dict(record.probes)
    if "scores" in probes:
        del probes["probabilities"]
    return vars(record) | {"format": FORMAT, "history": history, "probes": probes}


def _expanded(content: dict[str, Any]) -> dict[str, Any]:
    columns, probes = content.get("history", {}), content.get("probes", {})
    history = [
        {name: value for name, value in zip(columns, step, strict=True) if value is not None}
        for step in zip(*columns.values(), strict=True)
    ]
    if "scores" in probes:
        probes["probabilities"] = softmax(array_from_json(probes["scores"]), 1).round(4).tolist()
    return content | {"history": history, "probes": probes}


def read_record(path: Path) -> Record:
    """Read one record, refusing a damaged one and one from a later version by name."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] <= FORMAT:
            content = _expanded(content) if content["format"] == 2 else content
            known = {f.name: content[f.name] for f in fields(Record) if f.name in content}
            return Record(**known).checked()
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"The record {path} is damaged ({type(error).__name__}: {error}). "
            "Restore it, or move it away to have it made again."
        ) from error
    raise ValueError(
        f"The record {path} has format {content['format']}, and this version reads up to {FORMAT}. "
        "Upgrade coregate."
    )
