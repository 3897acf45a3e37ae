"""A training run: what is checked before it, and what its record keeps."""

import time
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coregate.classifier import PromptClassifier
from coregate.data.encoding import Encoder, TruncationWarning
from coregate.data.fewshot import with_variants
from coregate.data.rows import Row
from coregate.data.tasks import Task
from coregate.data.template import Template
from coregate.files import sha256
from coregate.metrics import classification_metrics
from coregate.models.backbone import hub_commit, inspect_model
from coregate.runs.jobs import Advance, Job, digest
from coregate.runs.osgr import ROW_LOSSES, Osgr
from coregate.runs.probes import gate_probes
from coregate.runs.provenance import provenance
from coregate.runs.record import FORMAT, Record, tensor_to_json
from coregate.settings import Settings
from coregate.training.resume import CHECKPOINT_SECONDS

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
    """

    settings: Settings
    holdout: int = 0
    osgr: Osgr | None = field(default=None, kw_only=True)
    # As in `fit`; neither enters the key. A sweep sets the folder, and clears it after the record.
    checkpoint_dir: Path | None = field(default=None, kw_only=True, compare=False)
    checkpoint_seconds: float = field(default=CHECKPOINT_SECONDS, kw_only=True, compare=False)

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
        if self.osgr:
            self.osgr.window(self.settings, len(task.train))
        config, tokenizer = _inspect(self.settings.model)
        encoder = Encoder(self.settings, tokenizer, config)
        size = self.settings.sequence_size
        if size * self.settings.max_length > encoder.positions:  # only then can a sequence overflow
            for part, rows in task.splits.items():
                encoder.check_fits(encoder.encode(rows.to_list()), size if part == "train" else 1)

    def execute(self, task: Task, device: torch.device, advance: Advance) -> Record:
        origin, start = provenance(device), time.perf_counter()
        task = self.rows(task)
        train, test = task.train.to_list(), task.validation.to_list()
        dev = task.dev.to_list() if self.split else None
        settings = self.settings
        if self.osgr and settings.precision == "auto":  # bf16's rounding would hide a step's drop
            settings = replace(settings, precision="fp32")
        model = PromptClassifier(**vars(settings), device=device, progress=False)
        truncated = {
            part: sum(example.truncated for example in model.encoder.encode(rows))
            for part, rows in (("train", train), ("dev", dev), ("test", test))
            if rows is not None
        }
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):  # recorded
            if settings.trains:
                self._fit(model, train, dev, test, advance)
            scores = torch.tensor(model.label_scores(test).to_numpy())  # (rows, labels)
            probabilities = scores.softmax(1).numpy()
            probes = {"probabilities": probabilities.round(4).tolist()}
            probes["scores"] = tensor_to_json(scores)
            probes["order"] = digest(model.batches)
            if self.osgr:
                probes["osgr"] = self.osgr.drops(model.history)
            if model.gate:
                probes["gate"] = gate_probes(model, test, task.fields, probabilities)
            elif settings.prompt in ("softprompt", "p-tuning") and not settings.train_backbone:
                probes["prompt"] = tensor_to_json(model.prompt())

        predictions, labels = probabilities.argmax(1).tolist(), [row["label"] for row in test]
        of_truth = probabilities[np.arange(len(test)), labels].clip(min=1e-12)
        metrics = classification_metrics(predictions, labels, len(task.labels))
        metrics["log_loss"] = float(-np.log(of_truth).mean())
        metrics["trained_parameters"] = model.trained_parameters
        name = f"dev_{settings.dev_metric}"
        if dev_scores := [step[name] for step in model.history if name in step]:
            metrics["dev_score"] = max(dev_scores)
        return Record(
            format=FORMAT,
            kind="run",
            config={
                "task": task.name,
                **self._row_choice(),
                "holdout": self.holdout,
                **self._osgr(),
                "recipe": RECIPE,
                "settings": self.settings.to_json(),
            },
            metrics=metrics,
            data=self._describe(task) | {"truncated": truncated},
            provenance=origin
            | {
                "model_revision": model_revision(self.settings.model),
                "precision": model.precision,
                "token_budget": model.token_budget,
                "seconds": round(time.perf_counter() - start, 1),
                **({"resumed_at": model.resumed_at} if model.resumed_at else {}),
            },
            predictions=predictions,
            labels=labels,
            history=[
                {name: _short(x) for name, x in step.items() if name != ROW_LOSSES}
                for step in model.history
            ],
            probes=probes,
        )

    def rows(self, task: Task) -> Task:
        return super().rows(task.holdout(self.holdout) if self.holdout else task)

    def as_asked(self, record: Record) -> Record:
        record = super().as_asked(record)
        return replace(record, config=record.config | {"settings": self.settings.to_json()})

    def _fit(
        self,
        model: PromptClassifier,
        train: list[Row],
        dev: list[Row] | None,
        test: list[Row],
        advance: Advance,
    ) -> None:
        # A training row costs about three test rows, and a gate's probes two more passes.
        cost = 3 * min(self.settings.batch_size, len(train))
        scoring = len(test) * (3 if model.gate else 1)
        share = cost / (cost * self.settings.steps_for(len(train)) + scoring)

        def on_step(entry: dict[str, Any]) -> None:
            if self.osgr:
                entry |= self.osgr.measure(model, entry["step"], train, test)
            advance(share)

        model.fit(
            train,
            dev,
            on_step=on_step,
            checkpoint_dir=self.checkpoint_dir,
            checkpoint_seconds=self.checkpoint_seconds,
            keep_checkpoint=self.checkpoint_dir is not None,  # scoring can take long too
        )

    def _osgr(self) -> dict[str, Any]:
        return {"osgr": vars(self.osgr)} if self.osgr else {}

    def _title(self) -> str:
        s = self.settings
        gate = "" if s.gate == "none" else f"-gate-{s.gate}"
        kind = "pilot-" * bool(self.holdout) + "osgr-" * bool(self.osgr)
        objective = "" if s.objective == "core" else f"-{s.objective}"
        return f"{kind}{s.prompt}{gate}-s{s.sequence_size}{objective}-seed{s.seed}"

    def _request(self) -> dict[str, Any]:
        settings = self.settings.to_json(defaults=False)
        for name in {"model", "similarity_model"} & settings.keys():
            if Path(settings[name]).is_dir():  # what a folder holds can change under its name
                settings[name] = model_revision(settings[name])
        holdout = {"holdout": self.holdout} if self.holdout else {}
        return {"recipe": RECIPE, "settings": settings, **holdout, **self._osgr()}


def model_revision(name: str) -> str | None:
    """The commit of a downloaded hub model, or a digest of a model folder's files."""
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).resolve().iterdir() if path.is_file())
        return digest([(path.name, _file_digest(path, path.stat().st_mtime_ns)) for path in files])
    return hub_commit(name)


@cache
def _file_digest(path: Path, modified: int) -> str:
    return sha256(path)


_inspect = cache(inspect_model)


def _short(number: float) -> float:
    return number if isinstance(number, int) else float(f"{number:.6g}")
