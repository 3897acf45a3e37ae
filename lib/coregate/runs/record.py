"""One finished run or measurement. docs/records.md describes the format."""

import base64
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import coregate
from coregate.data.draw import Draw
from coregate.data.fewshot import Split
from coregate.settings import Settings

FORMAT = 1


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
            return tensor_from_json(self.probes["scores"]).double().numpy()
        return np.log(np.clip(self.probes["probabilities"], 5e-5, None))

    @property
    def collapsed(self) -> bool:
        """Whether the run gave one class for every row."""
        return len(set(self.predictions)) == 1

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
        model.prompt.load_state_dict({"vectors": tensor_from_json(self.probes["prompt"])})
        return model


def tensor_to_json(tensor: Tensor) -> dict[str, Any]:
    """An fp32 tensor, exactly and compactly."""
    raw = tensor.detach().cpu().numpy().astype("<f4").tobytes()
    return {"shape": list(tensor.shape), "float32_base64": base64.b64encode(raw).decode()}


def tensor_from_json(stored: dict[str, Any]) -> Tensor:
    """The inverse of `tensor_to_json`."""
    values = np.frombuffer(base64.b64decode(stored["float32_base64"]), "<f4")
    return torch.tensor(values.reshape(stored["shape"]))
