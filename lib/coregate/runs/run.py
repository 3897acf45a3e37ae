"""A training run: what it asks for, the key of its record, and what is checked before it starts."""

import time
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch

from coregate import registry
from coregate.data.encoding import Encoder
from coregate.data.fewshot import with_variants
from coregate.data.tasks import Task
from coregate.data.template import Template
from coregate.files import folder_digests
from coregate.models.backbone import hub_commit, inspect_model
from coregate.runs.curve import Curve
from coregate.runs.jobs import Advance, Job, digest
from coregate.runs.osgr import Osgr
from coregate.runs.provenance import provenance
from coregate.runs.record import FORMAT, Record
from coregate.settings import Settings
from coregate.training.checkpoint import CHECKPOINT_SECONDS

# Raise this when the mathematics of a run changes, which retires every recorded run. A speed-up
# that only moves rounding is no such change. tests/test_recipe.py catches an unnoticed one.
RECIPE = 1


@dataclass(frozen=True)
class Run(Job):
    """One configuration and one seed: train, then score on the validation rows.

    The last checkpoint is scored or, on a few-shot `split`, the best on that split's dev rows.
    With a `draw`, the run trains on some of the task's training rows.
    A pilot sets `holdout`: that many training rows are kept out of training and scored instead.
    With `osgr`, the run also measures how well some of its steps generalize.
    With `curve`, it also scores its test rows along the way.
    """

    settings: Settings
    holdout: int = 0
    osgr: Osgr | None = field(default=None, kw_only=True)
    curve: Curve | None = field(default=None, kw_only=True)
    # As in `fit`; neither enters the key. A sweep sets the folder, and clears it after the record.
    checkpoint_dir: Path | None = field(default=None, kw_only=True, compare=False)
    checkpoint_seconds: float = field(default=CHECKPOINT_SECONDS, kw_only=True, compare=False)
    # What precision="auto" stands for, if not this machine's choice. It does not enter the key.
    precision: str | None = field(default=None, kw_only=True, compare=False)

    @property
    def frozen_model(self) -> str | None:
        return None if self.settings.train_backbone else self.settings.model

    def check(self, task: Task) -> None:
        columns = Template.parse(self.settings.template).columns
        fields = list(task.fields)
        if self.split:
            fields = list(with_variants(dict.fromkeys(fields, ""), task.fields))
        if missing := [column for column in columns if column not in fields]:
            raise ValueError(
                f"The template reads {missing}, but {task.name} has the fields {fields}."
            )
        if self.split and self.holdout:
            raise ValueError("A few-shot run takes no holdout; judge a pilot by its dev score.")
        ids = list(range(len(task.labels)))
        if list(self.settings.label_words) != ids or self.settings.label_column != "label":
            raise ValueError(
                f"A run on {task.name} needs label_words for the label ids {ids}, in that order "
                f"({', '.join(task.labels)}), and the default label_column."
            )
        task = self.rows(task)
        if not len(task.validation):
            raise ValueError(f"{task.name} has no validation rows to score.")
        if self.curve and not self.settings.trains:
            raise ValueError("A curve follows the training, and this run trains nothing.")
        if self.osgr:
            self.osgr.window(self.settings, len(task.train))
        config, tokenizer = _inspect(self.settings.model)
        encoder = Encoder(self.settings, tokenizer, config)
        size = self.settings.sequence_size
        if size * self.settings.max_length > encoder.positions:  # only then can a sequence overflow
            for part, rows in task.splits.items():
                encoder.check_fits(encoder.encode(rows.to_list()), size if part == "train" else 1)

    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        from coregate.runs.training import train_and_score  # reading records needs no model

        origin, start, task = provenance(device), time.perf_counter(), self.rows(task)
        config = {
            "task": task.name,
            **self._row_choice(),
            "holdout": self.holdout,
            **self._extras(),
        }
        config |= {"recipe": RECIPE, "settings": self.settings.to_json()}
        blank = Record(FORMAT, "run", config, {}, self._describe(task), origin)
        record = train_and_score(self, task, device, advance, blank)
        record.provenance["model_revision"] = model_revision(self.settings.model)
        record.provenance["seconds"] = round(time.perf_counter() - start, 1)
        return record

    def rows(self, task: Task) -> Task:
        return super().rows(task.holdout(self.holdout) if self.holdout else task)

    def as_asked(self, record: Record) -> Record:
        record = super().as_asked(record)
        return replace(record, config=record.config | {"settings": self.settings.to_json()})

    def as_recorded(self, record: Record | None) -> Self:
        return replace(self, precision=record.provenance["precision"]) if record else self

    def _extras(self) -> dict[str, Any]:
        """What only some runs have in their key: an OSGR window, a curve, a user's entries."""
        extras = {
            "osgr": self.osgr and vars(self.osgr),
            "curve": self.curve and vars(self.curve),
            "registered": registry.versions(self.settings),
        }
        return {name: value for name, value in extras.items() if value}

    def _title(self) -> str:
        s = self.settings
        gate = "" if s.gate == "none" else f"-gate-{s.gate}"
        kind = "pilot-" * bool(self.holdout) + "osgr-" * bool(self.osgr)
        objective = "" if s.objective == "core" else f"-{s.objective}"
        context = "" if s.context == "full" else f"-context-{s.context}"
        return f"{kind}{s.prompt}{gate}-s{s.sequence_size}{objective}{context}-seed{s.seed}"

    def _request(self) -> dict[str, Any]:
        settings = self.settings.to_json(defaults=False)
        for name in {"model", "similarity_model"} & settings.keys():
            if Path(settings[name]).is_dir():  # what a folder holds can change under its name
                settings[name] = model_revision(settings[name])
        holdout = {"holdout": self.holdout} if self.holdout else {}
        return {"recipe": RECIPE, "settings": settings, **holdout, **self._extras()}


def model_revision(name: str) -> str | None:
    """The commit of a downloaded hub model, or a digest of a model folder's files."""
    if Path(name).is_dir():
        return digest(list(folder_digests(Path(name)).items()))
    return hub_commit(name)


_inspect = cache(inspect_model)
