"""Work that a notebook asks for, and the key of its record."""

import hashlib
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, Self

import torch

from coregate.data.catalog import BENCHMARKS
from coregate.data.draw import Draw
from coregate.data.fewshot import Split, few_shot
from coregate.data.tasks import Task, base_name, load_task, task_name
from coregate.runs.provenance import provenance
from coregate.runs.record import FORMAT, Record

Advance = Callable[[float], object]


@dataclass(frozen=True)
class Job(ABC):
    """Work on one task whose result is worth keeping."""

    task: str | Task  # a built-in task's name, or any Task
    split: Split | None = field(default=None, kw_only=True)  # a few-shot split in place of it all
    draw: Draw | None = field(default=None, kw_only=True)  # or some of its training rows

    def __post_init__(self) -> None:
        if self.split and self.draw:
            raise ValueError("Both split and draw choose the training rows; give one of them.")

    @property
    def task_name(self) -> str:
        """The task's name, with its row count if it is a partial copy."""
        return task_name(self.task)

    @property
    def name(self) -> str:
        """The readable part of the record's file name."""
        rows = "".join(f"-{kind}{choice['seed']}" for kind, choice in self._row_choice().items())
        return re.sub(r"[^a-z0-9]+", "-", f"{self.task_name[:40]}{rows}-{self._title()}".lower())

    @property
    def key(self) -> str:
        """A digest of the request. A benchmark enters by name, and all other data by content."""
        task = self.task
        if isinstance(task, str) and base_name(task) not in BENCHMARKS:
            task = _sample(task)
        data = task if isinstance(task, str) else task.fingerprint
        return digest({"data": data, **self._row_choice(), **self._request()})

    @property
    def frozen_model(self) -> str | None:
        """A model that the job is sure to leave as it is, so that other jobs may share it."""
        return None

    def load(self, data_dir: str | os.PathLike[str] | None) -> Task:
        """The job's task or split. A partial copy never passes for the whole."""
        if self.split:
            task = few_shot(self.task, self.split, data_dir)
        else:
            task = self.task if isinstance(self.task, Task) else load_task(self.task, data_dir)
        if task.name != self.task_name:
            raise ValueError(
                f"The copy of {self.task_name} within reach is partial: {task!r}. Get the complete "
                f"data, or ask for the task {task.name!r}, whose records are kept apart."
            )
        return task

    def rows(self, task: Task) -> Task:
        """The part of the loaded task that the job works on."""
        return self.draw.of(task) if self.draw else task

    def as_asked(self, record: Record) -> Record:
        """`record` under this job's names. What is keyed by content may since have been moved."""
        return replace(record, data=record.data | {"name": self.task_name})

    def as_recorded(self, record: Record | None) -> Self:
        """The job, set up to be done again in the way that `record` was."""
        return self

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise ValueError for whatever can be seen to be wrong without loading any weights."""

    @abstractmethod
    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        """Do the work, and tell `advance` each share of it that is done."""

    def _row_choice(self) -> dict[str, Any]:
        choices = {"split": self.split, "draw": self.draw}
        return {
            kind: {name: n for name, n in asdict(choice).items() if n or name != "dev_rows"}
            for kind, choice in choices.items()
            if choice
        }

    def _describe(self, task: Task) -> dict[str, Any]:
        """A record's account of its data."""
        rows = {"train": len(task.train), "test": len(task.validation)}
        data = {"name": task.name, "fingerprint": task.fingerprint, "classes": task.labels}
        if "dev" in task.splits:
            rows["dev"] = len(task.dev)
        if "dev" in task.splits or self.draw:
            data["test_fingerprint"] = task.test_fingerprint
        return data | {"rows": rows}

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _request(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Measurement(Job):
    """Numbers that need the data but no training: the result of `measure(task, **options)`.

    The key covers `title`, `options` and `version`, not the function's code. Raise `version` when
    that changes.
    """

    title: str
    measure: Callable[..., dict[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1

    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        origin, start = provenance(device), time.perf_counter()
        task = self.rows(task)
        metrics = self.measure(task, **self.options)
        return Record(
            format=FORMAT,
            kind="measurement",
            config={"task": task.name, **self._row_choice(), **self._request()},
            metrics=metrics,
            data=self._describe(task),
            provenance=origin | {"seconds": round(time.perf_counter() - start, 1)},
        )

    def _title(self) -> str:
        return self.title

    def _request(self) -> dict[str, Any]:
        return {"title": self.title, "options": dict(self.options), "version": self.version}


def digest(value: Mapping[str, Any] | Sequence[Any]) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


_sample = cache(load_task)
