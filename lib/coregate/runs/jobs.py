"""Work that a notebook asks for, a training run or a measurement, and the key of its record."""

import hashlib
import inspect
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from coregate.classifier import registry
from coregate.classifier.settings import Settings
from coregate.data.catalog import BENCHMARKS
from coregate.data.splits import Draw, Split, few_shot
from coregate.data.tasks import Task, built_in_name, load_task, task_name
from coregate.utils.checks import make_whole
from coregate.utils.code import Code, is_installed
from coregate.utils.files import folder_digests, hub_commit, map_models

# Raise this when the mathematics of a run changes, which retires every recorded run. A speed-up
# that only moves rounding is no such change. tests/runs/test_recipe.py catches an unnoticed one.
RECIPE = 1


@dataclass(frozen=True)
class Job(ABC):
    """Work on one task whose result is worth keeping."""

    task: str | Task  # a built-in task's name, or any Task
    _: KW_ONLY
    split: Split | None = None  # a few-shot split in place of all the training rows
    draw: Draw | None = None  # or a draw of some of them
    holdout: int = 0  # for a pilot: so many training rows are scored in place of the test rows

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
        rows = "".join(f"-{kind}{choice['seed']}" for kind, choice in self.row_choice().items())
        return re.sub(r"[^a-z0-9]+", "-", f"{self.task_name[:40]}{rows}-{self._title()}".lower())

    @property
    def key(self) -> str:
        """A digest of the request. A benchmark enters by name, and all other data by content."""
        task = self.task
        if isinstance(task, str) and not BENCHMARKS[built_in_name(task)].hub:
            task = _sample(task)
        data = task if isinstance(task, str) else task.fingerprint
        return digest({"data": data, **self.row_choice(), **self.request()})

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
        task = task.holdout(self.holdout) if self.holdout else task
        return self.draw.of(task) if self.draw else task

    def row_choice(self) -> dict[str, Any]:
        """Its split or its draw, as JSON values."""
        return {
            kind: {name: n for name, n in asdict(choice).items() if n or name != "dev_rows"}
            for kind, choice in {"split": self.split, "draw": self.draw}.items()
            if choice
        }

    def models(self) -> list[str]:
        """The hub names or folders of the models that it asks for."""
        return []

    @abstractmethod
    def request(self) -> dict[str, Any]:
        """All else that enters its key."""

    @abstractmethod
    def _title(self) -> str: ...


@dataclass(frozen=True)
class Curve:
    """Score the test rows, and any dev rows, after every `every` steps and after the last.

    These scores are recorded, and choose nothing.
    """

    every: int

    def __post_init__(self) -> None:
        make_whole(self, every=1)


@dataclass(frozen=True)
class Osgr:
    """The steps whose one-step generalization ratio is measured. The defaults are CoRe's."""

    steps: int = 100
    after_epochs: int = 3

    def __post_init__(self) -> None:
        make_whole(self, steps=1, after_epochs=1)

    def window(self, settings: Settings, rows: int) -> range:
        """The measured steps, counted from 1, on a training set of this size."""
        before = self.after_epochs * settings.steps_per_epoch(rows)
        total = settings.steps_for(rows) if settings.trains else 0
        if before + self.steps > total:
            raise ValueError(
                f"OSGR over {self.steps} steps after {self.after_epochs} epochs needs "
                f"{before + self.steps} steps, and this run takes {total}. "
                "Train for longer, or measure fewer steps."
            )
        return range(before + 1, before + self.steps + 1)


@dataclass(frozen=True)
class Run(Job):
    """One configuration and one seed: train, then score on the task's validation rows.

    The last checkpoint is scored or, on a few-shot `split`, the best on that split's dev rows.
    """

    settings: Settings
    _: KW_ONLY
    curve: Curve | None = None
    osgr: Osgr | None = None
    # Its place in a notebook, which is no part of its key.
    setup: str = field(default="", compare=False)  # such as "480 steps"
    arm: str = field(default="", compare=False)
    profile: str = field(default="", compare=False)

    def models(self) -> list[str]:
        settings = self.settings
        may_embed = settings.sampling != "standard"
        return [settings.model, settings.similarity_model] if may_embed else [settings.model]

    def request(self) -> dict[str, Any]:
        settings = map_models(self.settings.to_json(defaults=False), _by_content)
        where_they_apply = {
            "holdout": self.holdout,
            "osgr": self.osgr and vars(self.osgr),
            "curve": self.curve and vars(self.curve),
            "registered": registry.identities(self.settings),
        }
        extras = {name: value for name, value in where_they_apply.items() if value}
        return {"recipe": RECIPE, "settings": settings, **extras}

    def _title(self) -> str:
        s = self.settings
        parts = [
            self.holdout and "pilot",
            self.osgr and "osgr",
            s.prompt,
            s.gate != "none" and f"gate-{s.gate}",
            f"s{s.sequence_size}",
            s.objective != "core" and s.objective,
            s.context != "full" and f"context-{s.context}",
            f"seed{s.seed}",
        ]
        return "-".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Measurement(Job):
    """Any other numbers that need the data: the result of `measure(task, **options)`.

    The key covers `title`, `options`, `version` and the function's code. `same_as_recorded` is the
    digest of a code that is known to compute what `version` stands for. The key leaves that code
    out, so its records outlast a rewrite once the new digest is put there.
    """

    title: str
    measure: Callable[..., dict[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1
    same_as_recorded: str = ""
    code: str = field(init=False)  # the digest, as the function stands when this job is made

    def __post_init__(self) -> None:
        super().__post_init__()
        is_library_s = inspect.isfunction(self.measure) and is_installed(self.measure)
        code = "" if is_library_s else Code(self.measure, only_loaded=True).digest()
        object.__setattr__(self, "code", code)

    def models(self) -> list[str]:
        names: list[str] = []
        map_models(dict(self.options), names.append)
        return names

    def request(self) -> dict[str, Any]:
        options = dict(self.options) | ({"holdout": self.holdout} if self.holdout else {})
        options = map_models(options, _by_content)
        code = {} if self.code == self.same_as_recorded else {"code": self.code}
        return {"title": self.title, "options": options, "version": self.version, **code}

    def _title(self) -> str:
        return self.title


def model_revision(name: str) -> str | None:
    """The commit of a downloaded hub model, or a digest of a model folder's files."""
    if Path(name).is_dir():
        return digest(list(folder_digests(Path(name)).items()))
    return hub_commit(name)


def _by_content(model: str) -> str | None:
    """How a model enters a key. What a folder holds can change under its name."""
    return model_revision(model) if Path(model).is_dir() else model


def digest(value: Mapping[str, Any] | Sequence[Any]) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


_sample = cache(load_task)
