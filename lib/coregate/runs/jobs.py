"""What a notebook asks for: training runs and measurements, each with the key of its record."""

import hashlib
import json
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache

from coregate.classifier import PromptClassifier
from coregate.data.catalog import BENCHMARKS
from coregate.data.encoding import Encoder, TruncationWarning
from coregate.data.tasks import Task, base_name, load_task
from coregate.data.template import Template
from coregate.metrics import classification_metrics
from coregate.models.backbone import inspect_model
from coregate.runs.provenance import provenance
from coregate.runs.record import FORMAT, Record, tensor_to_json
from coregate.settings import Settings

# Raise this when the mathematics of a run changes, which retires every recorded run. A speed-up
# that only moves rounding is no such change. tests/test_recipe.py catches an unnoticed one.
RECIPE = 1

Advance = Callable[[float], object]


@dataclass(frozen=True)
class Job(ABC):
    """Work on one task whose result is worth keeping."""

    task: str | Task  # a built-in task's name, or any Task

    @property
    def task_name(self) -> str:
        """The task's name, with its row count if it is a partial copy."""
        return self.task if isinstance(self.task, str) else self.task.name

    @property
    def name(self) -> str:
        """The readable part of the record's file name."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.task_name[:40]}-{self._title()}".lower())

    @property
    def key(self) -> str:
        """A digest of the request. A benchmark enters by name, and all other data by content."""
        task = self.task
        if isinstance(task, str) and base_name(task) not in BENCHMARKS:
            task = _sample(task)
        data = task if isinstance(task, str) else task.fingerprint
        return digest({"data": data, **self._request()})

    def rows(self, task: Task) -> Task:
        """The part of the loaded task that the job works on."""
        return task

    def as_asked(self, record: Record) -> Record:
        """`record` under this job's names. What is keyed by content may since have been moved."""
        return replace(record, data=record.data | {"name": self.task_name})

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise ValueError for whatever can be seen to be wrong without loading any weights."""

    @abstractmethod
    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        """Do the work, and tell `advance` each share of it that is done."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _request(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Run(Job):
    """One configuration and one seed: train, then score the final prompt on the validation rows.

    A pilot sets `holdout`: that many training rows are kept out of training and scored instead.
    """

    settings: Settings
    holdout: int = 0

    def check(self, task: Task) -> None:
        columns = Template.parse(self.settings.template).columns
        if missing := [column for column in columns if column not in task.fields]:
            raise ValueError(
                f"The template reads {missing}, but {task.name} has the fields {list(task.fields)}."
            )
        ids = list(range(len(task.labels)))
        if list(self.settings.label_words) != ids or self.settings.label_column != "label":
            raise ValueError(
                f"A run on {task.name} needs label_words for the label ids {ids}, in that order "
                f"({', '.join(task.labels)}), and the default label_column."
            )
        task = self.rows(task)
        if not len(task.validation):
            raise ValueError(f"{task.name} has no validation rows to score.")
        config, tokenizer = _inspect(self.settings.model)
        encoder = Encoder(self.settings, tokenizer, config.max_position_embeddings)
        size = self.settings.sequence_size
        if size * self.settings.max_length > encoder.positions:  # only then can a sequence overflow
            encoder.check_fits(encoder.encode(task.train.to_list()), size)
            encoder.check_fits(encoder.encode(task.validation.to_list()), 1)

    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        origin, start = provenance(device), time.perf_counter()
        task = self.rows(task)
        train, test = task.train.to_list(), task.validation.to_list()
        model = PromptClassifier(**vars(self.settings), device=device, progress=False)
        truncated = {
            split: sum(example.truncated for example in model.encoder.encode(rows))
            for split, rows in (("train", train), ("test", test))
        }
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):  # recorded
            if self.settings.prompt != "none":
                share = 1 / self.settings.steps_for(len(train))
                model.fit(train, on_step=lambda _: advance(share))
            probabilities = model.predict_proba(test).to_numpy()

        predictions, labels = probabilities.argmax(1).tolist(), [row["label"] for row in test]
        of_truth = probabilities[np.arange(len(test)), labels].clip(min=1e-12)
        probes = {"probabilities": probabilities.round(4).tolist(), "order": digest(model.batches)}
        if self.settings.prompt in ("softprompt", "p-tuning"):
            probes["prompt"] = tensor_to_json(model.prompt())
        return Record(
            format=FORMAT,
            kind="run",
            config={
                "task": task.name,
                "holdout": self.holdout,
                "recipe": RECIPE,
                "settings": self.settings.to_json(),
            },
            metrics=classification_metrics(predictions, labels, len(task.labels))
            | {"log_loss": float(-np.log(of_truth).mean())},
            data=_describe(task) | {"truncated": truncated},
            provenance=origin
            | {
                "model_revision": model_revision(self.settings.model),
                "precision": model.precision,
                "seconds": round(time.perf_counter() - start, 1),
            },
            predictions=predictions,
            labels=labels,
            history=[{name: _short(x) for name, x in step.items()} for step in model.history],
            probes=probes,
        )

    def rows(self, task: Task) -> Task:
        return task.holdout(self.holdout) if self.holdout else task

    def as_asked(self, record: Record) -> Record:
        record = super().as_asked(record)
        return replace(record, config=record.config | {"settings": self.settings.to_json()})

    def _title(self) -> str:
        s = self.settings
        return f"{'pilot-' * bool(self.holdout)}{s.prompt}-s{s.sequence_size}-seed{s.seed}"

    def _request(self) -> dict[str, Any]:
        settings = self.settings.to_json(defaults=False)
        for name in {"model", "similarity_model"} & settings.keys():
            if Path(settings[name]).is_dir():  # what a folder holds can change under its name
                settings[name] = model_revision(settings[name])
        holdout = {"holdout": self.holdout} if self.holdout else {}
        return {"recipe": RECIPE, "settings": settings, **holdout}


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
        metrics = self.measure(task, **self.options)
        return Record(
            format=FORMAT,
            kind="measurement",
            config={"task": task.name, **self._request()},
            metrics=metrics,
            data=_describe(task),
            provenance=origin | {"seconds": round(time.perf_counter() - start, 1)},
        )

    def _title(self) -> str:
        return self.title

    def _request(self) -> dict[str, Any]:
        return {"title": self.title, "options": dict(self.options), "version": self.version}


def digest(value: Mapping[str, Any] | Sequence[Any]) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model_revision(name: str) -> str | None:
    """The commit of a downloaded hub model, or a digest of a model folder's files."""
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).resolve().iterdir() if path.is_file())
        return digest([(path.name, _file_digest(path, path.stat().st_mtime_ns)) for path in files])
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


@cache
def _file_digest(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_sample = cache(load_task)
_inspect = cache(inspect_model)


def _describe(task: Task) -> dict[str, Any]:
    return {
        "name": task.name,
        "fingerprint": task.fingerprint,
        "classes": task.labels,
        "rows": {"train": len(task.train), "test": len(task.validation)},
    }


def _short(number: float) -> float:
    return number if isinstance(number, int) else float(f"{number:.6g}")
