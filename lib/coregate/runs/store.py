"""A folder of records, one JSON file each, named by what was asked for."""

import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from coregate.runs.jobs import Job
from coregate.runs.record import FORMAT, Record


class RunStore:
    """Reads and writes records. A file is either absent or whole."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def path(self, job: Job) -> Path:
        """Where `job`'s record is, or would be."""
        return self.folder / f"{job.name}-{job.key}.json"

    def get(self, job: Job) -> Record | None:
        """`job`'s record, if it has one."""
        path = self.path(job)
        return read_record(path) if path.exists() else None

    def put(self, job: Job, record: Record) -> None:
        """Write `job`'s record under a temporary name, then rename it."""
        lines = [
            f"{json.dumps(name)}: {json.dumps(value, allow_nan=False)}"
            for name, value in vars(record).items()
            if value not in ([], {})
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".{uuid.uuid4().hex}.tmp"
        try:
            with temporary.open("w", encoding="utf-8") as file:
                file.write("{\n" + ",\n".join(lines) + "\n}\n")
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path(job))
        finally:
            temporary.unlink(missing_ok=True)

    def check_writable(self) -> None:
        """Fail now, rather than after a run whose record would have nowhere to go."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            probe = self.folder / f".{uuid.uuid4().hex}.tmp"
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise ValueError(
                f"Cannot write records to {str(self.folder)!r} ({error.strerror}). "
                "Choose another runs_dir."
            ) from error

    def __iter__(self) -> Iterator[Record]:
        return map(read_record, sorted(self.folder.glob("*.json")))


def read_record(path: Path) -> Record:
    """Read one record, refusing a damaged one and one from a later version by name."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] <= FORMAT:
            return Record(**{f.name: content[f.name] for f in fields(Record) if f.name in content})
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"The record {path} is damaged ({type(error).__name__}: {error}). "
            "Restore it, or move it away to have it made again."
        ) from error
    raise ValueError(
        f"The record {path} has format {content['format']}, and this version reads up to {FORMAT}. "
        "Upgrade coregate."
    )
