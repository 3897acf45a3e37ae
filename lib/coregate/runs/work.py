"""A sweep's unfinished jobs, as one process goes through them beside any number of others."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from coregate.data.tasks import Task
from coregate.models.backbone import sharing_backbone
from coregate.runs.claims import claim
from coregate.runs.jobs import Advance, Job
from coregate.runs.run import Run
from coregate.runs.store import RunStore, write_record


@dataclass(frozen=True)
class Item:
    """One job with its data."""

    job: Job
    task: Task
    record: Path  # whose existence means that it is done


@dataclass(frozen=True)
class Work:
    """Items, in the order of doing them. A job that is only being checked records to a scratch
    folder, and all others to the store."""

    items: tuple[Item, ...]
    store: RunStore
    writable: bool  # checking records needs no right to write beside them

    def unfinished(self, skip: Iterable[str] = ()) -> list[Item]:
        """The items without a record, less those whose record's stem is in `skip`."""
        folders = {item.record.parent for item in self.items}
        done = {path for folder in folders for path in folder.glob("*.json")}
        skipped = set(skip)
        return [i for i in self.items if i.record not in done and i.record.stem not in skipped]

    def claim(self, item: Item) -> AbstractContextManager[bool]:
        """Whether the item is ours for the length of the block."""
        lock = self.store.folder / f".{item.record.stem}.lock"
        return claim(lock) if self.writable else nullcontext(True)

    def go_through(self, items: Iterable[Item], handle: Callable[[Item], None]) -> None:
        """Handle each item that is neither done nor another's, one frozen model after another."""
        by_model: dict[str | None, list[Item]] = {}
        for item in items:
            by_model.setdefault(item.job.frozen_model, []).append(item)
        for model, group in by_model.items():
            with sharing_backbone() if model else nullcontext():
                for item in group:
                    with self.claim(item) as ours:
                        if ours and not _exists(item.record):
                            handle(item)

    def last_saved(self, item: Item) -> float:
        """When the item's checkpoint was written, or 0 if it has none."""
        files = self.store.checkpoint_folder(item.job).glob("*.safetensors")
        return max((path.stat().st_mtime for path in files), default=0)

    def do(self, item: Item, device: torch.device, advance: Advance) -> None:
        """Make the item's record. A run goes on from its checkpoint, if it has one."""
        job = item.job
        with self.store.checkpoints(job) as folder:
            if isinstance(job, Run) and job.checkpoint_dir is None and self.writable:
                while not folder.is_dir():  # another worker may just be removing its empty parent
                    with suppress(FileNotFoundError):
                        folder.mkdir(parents=True)
                job = replace(job, checkpoint_dir=folder)
            write_record(item.record, job.execute(item.task, device, advance))


def _exists(path: Path) -> bool:
    """Opening the folder makes NFS forget that the file was absent a moment ago."""
    with os.scandir(path.parent):
        return path.exists()
