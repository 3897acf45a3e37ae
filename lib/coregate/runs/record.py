"""One finished run or measurement, and its file. docs/formats.md describes the format."""

import base64
import json
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator
from scipy.special import log_softmax, softmax

from coregate.classifier.settings import Settings
from coregate.data.splits import Draw, Split
from coregate.runs.jobs import model_revision
from coregate.utils.checks import read_stored
from coregate.utils.files import replacing, without_paths
from coregate.utils.metrics import classification_metrics

FORMAT = 2
_FOLDER_DIGEST = 16  # characters in a local model's revision; a commit on the hub has 40


@dataclass(frozen=True, repr=False)
class Record:
    """The content of one record file. A measurement has no predictions, labels or history."""

    format: int
    kind: str
    config: dict[str, Any]
    metrics: dict[str, Any]
    data: dict[str, Any]
    provenance: dict[str, Any]
    predictions: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    probes: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Record({self.kind} on {self.data['name']})"

    @cached_property
    def settings(self) -> Settings:
        """A run's settings."""
        return Settings.from_json(self.config["settings"])

    @property
    def split(self) -> Split | None:
        """The few-shot split that it was made on, if any."""
        return self._row_choice(Split, "split")

    @property
    def draw(self) -> Draw | None:
        """The training rows that were drawn for it, if it did not take them all."""
        return self._row_choice(Draw, "draw")

    def _row_choice(self, kind: Any, key: str) -> Any:
        if key not in self.config:
            return None
        stored = self.config[key]  # to which a later version may have added
        return kind(**{f.name: stored[f.name] for f in fields(kind) if f.name in stored})

    @property
    def scores(self) -> np.ndarray:
        """The label words' scores on each test row, (rows, labels), before the softmax.

        A record without them gives the logarithm of its probabilities, which have four decimals.
        """
        if "scores" in self.probes:
            return array_from_json(self.probes["scores"])
        return np.log(np.clip(self.probes["probabilities"], 5e-5, None))

    @property
    def collapsed(self) -> bool:
        """Whether the run gave one class for every row."""
        return len(set(self.predictions)) == 1

    @property
    def curve_steps(self) -> list[int]:
        """The steps after which a run with a `Curve` scored its test rows."""
        if "curve" not in self.probes:
            raise ValueError(f"{self!r} has no held-out curve. Give its Run a curve=Curve(every).")
        return self.probes["curve"]["steps"]

    def at(self, step: int) -> Self:
        """The run as it stood after one of its `curve_steps`, to be scored like any other."""
        if step not in self.curve_steps:
            raise ValueError(f"{self!r} was scored after the steps {self.curve_steps}, not {step}.")
        log_odds = array_from_json(self.probes["curve"]["log_odds"])[self.curve_steps.index(step)]
        return self.with_scores(_from_log_odds(log_odds))

    def early_stopped(self) -> Self:
        """The run at the step of its curve where the log-loss on its dev rows was lowest."""
        measured = [self.history[step - 1] for step in self.curve_steps]
        if "dev_log_loss" not in measured[0]:
            raise ValueError(f"{self!r} has no dev rows to stop by. Give its Draw some dev_rows.")
        return self.at(min(measured, key=lambda entry: entry["dev_log_loss"])["step"])

    def with_another_gate(self) -> Self:
        """A gated run as it scored when each test row was given another row's gate."""
        swapped = self.probes["gate"]["swapped"]
        if "log_odds" not in swapped:
            predictions = swapped["predictions"]
            metrics = classification_metrics(predictions, self.labels, len(self.data["classes"]))
            return replace(self, predictions=predictions, metrics=self.metrics | metrics)
        return self.with_scores(_from_log_odds(array_from_json(swapped["log_odds"])))

    def with_scores(self, scores: np.ndarray) -> Self:
        """The run with other scores for its test rows, and all that follows from them."""
        log_probabilities, predictions = log_softmax(scores, axis=1), scores.argmax(1).tolist()
        metrics = classification_metrics(predictions, self.labels, scores.shape[1])
        metrics["log_loss"] = float(-log_probabilities[range(len(scores)), self.labels].mean())
        probes = {"scores": array_to_json(scores)}
        probes["probabilities"] = np.exp(log_probabilities).round(4).tolist()
        metrics, probes = self.metrics | metrics, self.probes | probes
        return replace(self, predictions=predictions, metrics=metrics, probes=probes)

    def classifier(self, **options: Any) -> Any:
        """A Softprompt or P-tuning run, ready to score again from its stored prompt vectors.

        P-tuning's encoder is not kept, only its output, so both come back as a softprompt.
        `options` are further arguments of `PromptClassifier`, such as `device`.
        """
        from coregate.classifier.prompt_classifier import PromptClassifier  # it loads torch

        if "prompt" not in self.probes:
            raise ValueError(
                "This record holds no prompt vectors; only Softprompt and P-tuning runs keep them, "
                "and only with a frozen backbone and no gate."
            )
        arguments: dict[str, Any] = vars(self.settings) | {"prompt": "softprompt"} | options
        backbone, revision = str(arguments["model"]), self.provenance.get("model_revision")
        if not Path(backbone).is_dir() and len(revision or "") != _FOLDER_DIGEST:
            arguments["revision"] = revision
        elif revision and not (Path(backbone).is_dir() and model_revision(backbone) == revision):
            raise ValueError(
                f"{backbone!r} is no folder with the model that this run was made with. "
                "Give that folder as model=."
            )
        model = PromptClassifier(**arguments)
        vectors = model.prompt.get_parameter("vectors")
        vectors.data = vectors.new_tensor(array_from_json(self.probes["prompt"]))
        return model


class _Data(BaseModel, strict=True):
    name: str
    fingerprint: str


class _Schema(BaseModel, strict=True):
    """What any record's readers rely on."""

    format: int
    kind: Literal["run", "measurement"]
    config: dict[str, Any]
    metrics: dict[str, Any]
    data: _Data
    provenance: dict[str, Any]


class _RunSchema(_Schema):
    """What a run's readers rely on."""

    class Data(_Data):
        classes: list[str]
        rows: dict[str, int]

    class Metrics(BaseModel, strict=True):
        accuracy: float
        macro_f1: float
        majority: float
        log_loss: float

    class Step(BaseModel, strict=True):
        step: int
        loss: float

    class Probes(BaseModel, strict=True):
        probabilities: list[list[float]]
        order: str

    class Provenance(BaseModel, strict=True):
        precision: Literal["fp32", "bf16"]
        hardware: str

    data: Data
    metrics: Metrics  # type: ignore[assignment]
    provenance: Provenance  # type: ignore[assignment]
    predictions: list[int]
    labels: list[int]
    history: list[Step] = []
    probes: Probes

    @model_validator(mode="after")
    def has_every_row(self) -> Self:
        rows, classes = self.data.rows["test"], range(len(self.data.classes))
        by_row = {"predictions": self.predictions, "labels": self.labels}
        for name, values in (by_row | {"probabilities": self.probes.probabilities}).items():
            if len(values) != rows:
                raise ValueError(f"it has {len(values)} {name} for {rows} test rows")
        if not {*self.predictions, *self.labels} <= set(classes):
            raise ValueError(f"its predictions and labels are not all among {list(classes)}")
        return self


def read_record(path: Path) -> Record:
    """Read one record, refusing a damaged one and one from a later version by name."""

    def parse(content: dict[str, Any]) -> Record:
        if content["format"] == 2:  # it keeps the history by columns, and no probabilities
            columns, probes = content.get("history", {}), content.get("probes", {})
            content["history"] = [
                {name: x for name, x in zip(columns, step, strict=True) if x is not None}
                for step in zip(*columns.values(), strict=True)
            ]
            if "scores" in probes:
                scores = array_from_json(probes["scores"])
                probes["probabilities"] = softmax(scores, axis=1).round(4).tolist()
        (_RunSchema if content.get("kind") == "run" else _Schema).model_validate(content)
        record = Record(**{f.name: content[f.name] for f in fields(Record) if f.name in content})
        if record.kind == "run":
            if record.scores.shape != (len(record.labels), len(record.settings.label_words)):
                raise ValueError(f"it has {len(record.scores)} scores for its test rows")
            if len(record.data["classes"]) == 2 and "f1" not in record.metrics:
                metrics = classification_metrics(record.predictions, record.labels, 2)
                record.metrics.update(metrics | record.metrics)  # the first records had no F1
        return record

    return read_stored(path, "record", FORMAT, parse)


def write_record(path: Path, record: Record) -> None:
    """Write one record whole or not at all, with a line for each of its parts."""
    content = {f.name: getattr(record, f.name) for f in fields(record)}
    names = dict.fromkeys(name for entry in record.history for name in entry)
    content["history"] = {name: [entry.get(name) for entry in record.history] for name in names}
    if "scores" in record.probes:
        content["probes"] = dict(record.probes)
        del content["probes"]["probabilities"]
    content |= {"format": FORMAT, "config": without_paths(record.config)}
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, allow_nan=False, separators=(',', ':'))}"
        for name, value in content.items()
        if value not in ([], {}) or name == "metrics"
    ]
    with replacing(path) as temporary:
        temporary.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _from_log_odds(log_odds: np.ndarray) -> np.ndarray:
    return np.pad(log_odds, ((0, 0), (1, 0)))  # the first label's own are 0


def array_to_json(array: np.ndarray, dtype: str = "float32") -> dict[str, Any]:
    """An array as its shape and its little-endian bytes."""
    raw = array.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    return {"shape": list(array.shape), f"{dtype}_base64": base64.b64encode(raw).decode()}


def array_from_json(stored: dict[str, Any]) -> np.ndarray:
    """The inverse of `array_to_json`, in double precision."""
    dtype = "float16" if "float16_base64" in stored else "float32"
    raw = base64.b64decode(stored[f"{dtype}_base64"])
    values = np.frombuffer(raw, np.dtype(dtype).newbyteorder("<"))
    return values.astype(float).reshape(stored["shape"])
