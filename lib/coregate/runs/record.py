"""One finished run or measurement. docs/records.md describes the format."""

import base64
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import log_softmax

import coregate
from coregate.data.draw import Draw
from coregate.data.fewshot import Split
from coregate.metrics import classification_metrics
from coregate.settings import Settings

FORMAT = 2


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

    def checked(self) -> Self:
        """The record itself, unless a field that its readers need is missing or short."""
        needed: dict[str, tuple[Any, ...]] = {"data": (self.data, "name", "fingerprint")}
        if self.kind == "run":
            needed["config.settings"] = self.config["settings"], "model", "template", "label_words"
            needed["data"] += ("classes", "rows")
            needed["metrics"] = self.metrics, "accuracy"
            needed["provenance"] = self.provenance, "precision"
            needed["probes"] = self.probes, "probabilities"
        for part, (found, *keys) in needed.items():
            if missing := [key for key in keys if key not in found]:
                raise ValueError(f"it has no {part}.{missing[0]}")
        if self.kind == "run":
            rows = self.data["rows"]["test"]
            by_row: dict[str, Any] = {"predictions": self.predictions, "labels": self.labels}
            by_row |= {"probabilities": self.probes["probabilities"], "scores": self.scores}
            for name, values in by_row.items():
                if len(values) != rows:
                    raise ValueError(f"it has {len(values)} {name} for {rows} test rows")
        return self

    @property
    def settings(self) -> Settings:
        """A run's settings."""
        return Settings.as_recorded(self.config["settings"])

    @property
    def split(self) -> Split | None:
        """The few-shot split that it was made on, if any."""
        return Split(**self.config["split"]) if "split" in self.config else None

    @property
    def draw(self) -> Draw | None:
        """The training rows that were drawn for it, if it did not take them all."""
        return Draw(**self.config["draw"]) if "draw" in self.config else None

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
        return self.with_scores(np.pad(log_odds, ((0, 0), (1, 0))))

    def early_stopped(self) -> Self:
        """The run at the step of its curve where the log-loss on its dev rows was lowest."""
        measured = [self.history[step - 1] for step in self.curve_steps]
        if "dev_log_loss" not in measured[0]:
            raise ValueError(f"{self!r} has no dev rows to stop by. Give its Draw some dev_rows.")
        return self.at(min(measured, key=lambda entry: entry["dev_log_loss"])["step"])

    def with_scores(self, scores: np.ndarray) -> Self:
        """The run with other scores for its test rows, and all that follows from them."""
        log_probabilities, predictions = log_softmax(scores, axis=1), scores.argmax(1).tolist()
        metrics = classification_metrics(predictions, self.labels, scores.shape[1])
        metrics["log_loss"] = float(-log_probabilities[range(len(scores)), self.labels].mean())
        probes = {"scores": array_to_json(scores)}
        probes["probabilities"] = np.exp(log_probabilities).round(4).tolist()
        return replace(
            self,
            predictions=predictions,
            metrics=self.metrics | metrics,
            probes=self.probes | probes,
        )

    def classifier(self, **options: Any) -> "coregate.PromptClassifier":
        """A Softprompt or P-tuning run, ready to score again from its stored prompt vectors.

        P-tuning's encoder is not kept, only its output, so both come back as a softprompt.
        `options` are further arguments of `PromptClassifier`, such as `device`.
        """
        if "prompt" not in self.probes:
            raise ValueError(
                "This record holds no prompt vectors; only Softprompt and P-tuning runs keep them, "
                "and only with a frozen backbone and no gate."
            )
        arguments: dict[str, Any] = vars(self.settings) | {"prompt": "softprompt"} | options
        model = coregate.PromptClassifier(**arguments)
        model.prompt.load_state_dict(
            {"vectors": torch.tensor(array_from_json(self.probes["prompt"]))}
        )
        return model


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
