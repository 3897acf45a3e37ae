"""Everything that decides what a classifier learns, checked before any model is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from coregate import registry
from coregate.checks import number_within, one_of, positive_number, whole_number
from coregate.data.samplers import PARTNERS
from coregate.data.template import Template
from coregate.models.gate import UNTRAINED_GATES
from coregate.models.losses import OBJECTIVES
from coregate.models.prompts import traits

Label = str | int | float | bool

PROMPTS = ("softprompt", "p-tuning", "prefix", "dart", "none")
DEV_METRICS = ("accuracy", "f1")
PRECISIONS = ("auto", "fp32", "bf16")
DEFAULT_EPOCHS = 30  # CoRe Appendix B, for the small tasks
DEFAULT_RATES = {name: rate for name in PROMPTS if (rate := traits(name).learning_rate)}
IGATE_RATE = 5e-5  # for a prompt beside a backbone that is trained too, and for a gate alone
MASKED_DEFAULTS: dict[str, Any] = {"batch_size": 8, "max_length": 128}  # IGATE's


@dataclass(frozen=True)
class Settings:
    """The arguments of `PromptClassifier` that affect its results; they are described there.

    Run records are keyed by the settings that differ from these defaults. So a new setting may be
    added freely, but a default must never change.
    """

    model: str
    template: str
    label_words: Mapping[Any, str]
    label_column: str = "label"
    prompt: str = "p-tuning"
    prefix_length: int = 5
    sequence_size: int = 1
    sampling: str = "standard"
    similarity_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    epochs: int | None = None
    steps: int | None = None
    eval_every: int | None = None
    batch_size: int = 32
    learning_rate: float | None = None
    max_length: int = 256
    seed: int = 0
    precision: str = "auto"
    gate: str = "none"
    train_backbone: bool = False
    backbone_learning_rate: float = 1e-5
    dev_metric: str = "accuracy"
    patience: int | None = None
    fluency_weight: float = 0.5
    fluency_masking: float = 0.1
    objective: str = "core"
    rotate_prefix: bool = False
    loss: str = "cross-entropy"
    context: str = "full"
    tokenization: str = "joined"

    def __post_init__(self) -> None:
        for name, value in self._plain_values().items():
            object.__setattr__(self, name, value)
        for kind, (setting, _) in registry.KINDS.items():
            registry.lookup(kind, getattr(self, setting))
        one_of("precision", self.precision, PRECISIONS)
        one_of("tokenization", self.tokenization, ("joined", "separate"))
        one_of("dev_metric", self.dev_metric, DEV_METRICS)
        one_of("objective", self.objective, OBJECTIVES)
        self._check_template()
        if self.objective != "core" and self.train_backbone:
            raise ValueError(
                f"objective={self.objective!r} tells the prompt's copies apart, and a trained "
                'backbone has none. Use objective="core", or train_backbone=False.'
            )
        if self.context != "full" and (self.sequence_size == 1 or self.objective != "core"):
            raise ValueError(
                f"context={self.context!r} is a control for CoRe's packed sequences, so it needs "
                'a sequence_size of 2 or more and objective="core".'
            )
        if self.gate != "none" and self.prompt_fills == "prefix":
            raise ValueError(
                f"gate={self.gate!r} has nothing to gate: a prefix has no embeddings. "
                'Use another prompt, or gate="none".'
            )
        if self.rotate_prefix and self.prompt_fills != "prefix":
            raise ValueError(
                f'rotate_prefix=True needs prompt="prefix"; {self.prompt!r} has no keys of its own.'
            )
        if self.dev_metric == "f1" and len(self.label_words) != 2:
            raise ValueError(
                f'dev_metric="f1" needs two labels, not {len(self.label_words)}; use "accuracy".'
            )
        if self.epochs is not None and self.steps is not None:
            raise ValueError("Both epochs and steps are set; give one of them.")
        if self.sequence_size > self.batch_size:
            raise ValueError(
                f"sequence_size={self.sequence_size} is more than batch_size={self.batch_size}; "
                "raise batch_size or pack fewer examples."
            )
        if self.sampling in PARTNERS and self.sequence_size != 2:
            raise ValueError(
                f"sampling={self.sampling!r} chooses pairs, so it needs sequence_size=2, "
                f"not {self.sequence_size}."
            )

    def _plain_values(self) -> dict[str, Any]:
        """Checked values as built-in types: a NumPy seed or a Path must give the same record."""
        values: dict[str, Any] = {"label_words": _label_words(self.label_words)}
        for name in ("model", "similarity_model"):
            value = getattr(self, name)
            if not isinstance(value, str | os.PathLike) or not os.fspath(value):
                raise ValueError(f"{name} must be a hub name or a folder, not {value!r}.")
            values[name] = os.path.expanduser(value)  # noqa: PTH111 (a hub name is no Path)
        for name in ("prefix_length", "sequence_size", "batch_size", "max_length"):
            values[name] = whole_number(name, getattr(self, name))
        for name in ("epochs", "steps", "eval_every", "patience"):
            if getattr(self, name) is not None:
                values[name] = whole_number(name, getattr(self, name))
        if self.learning_rate is not None:
            values["learning_rate"] = positive_number("learning_rate", self.learning_rate)
        rate = "backbone_learning_rate"
        values[rate] = positive_number(rate, self.backbone_learning_rate)
        for name, highest in (("fluency_weight", 100), ("fluency_masking", 1)):
            values[name] = number_within(name, getattr(self, name), 0, highest)
        for name in ("train_backbone", "rotate_prefix"):
            if not isinstance(switch := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {switch!r}.")
            values[name] = bool(switch)
        values["seed"] = whole_number("seed", self.seed, minimum=0)
        return values

    def _check_template(self) -> None:
        template = Template.parse(self.template)
        fills_slots = self.prompt_fills == "slots"
        if fills_slots and not template.soft_slots:
            raise ValueError(
                f"prompt={self.prompt!r} has nothing to train: the template has no {{soft}}. "
                'Add one, or use prompt="prefix" or "none".'
            )
        if template.soft_slots and not fills_slots:
            raise ValueError(
                f"prompt={self.prompt!r} cannot fill the template's {{soft}} slots. "
                'Remove them, or use prompt="softprompt" or "p-tuning".'
            )
        if self.label_column in template.columns:
            raise ValueError(
                f"The template shows the label column {self.label_column!r} to the model. "
                "Use {answer} where the label belongs."
            )

    @property
    def prompt_fills(self) -> str:
        """Where the prompt's vectors go: "slots", "prefix", "words" or "nothing"."""
        return traits(self.prompt).fills

    @property
    def trains(self) -> bool:
        """Whether anything is trainable."""
        has_prompt = self.prompt_fills != "nothing"
        return self.train_backbone or has_prompt or self.gate not in UNTRAINED_GATES

    @property
    def peak_rate(self) -> float:
        """The peak learning rate of the prompt and the gate."""
        if self.learning_rate is not None:
            return self.learning_rate
        if (
            self.prompt_fills == "words"
        ):  # its vectors stand in for rows of the backbone's vocabulary
            return self.backbone_learning_rate
        if self.train_backbone:
            return IGATE_RATE
        return traits(self.prompt).learning_rate or IGATE_RATE

    def steps_for(self, rows: int) -> int:
        """The number of optimizer steps on a training set of this size."""
        return self.steps or (self.epochs or DEFAULT_EPOCHS) * self.steps_per_epoch(rows)

    def steps_per_epoch(self, rows: int) -> int:
        """The batches that `rows` make; the last may be short."""
        return -(-rows // self.batch_size)

    def to_json(self, *, defaults: bool = True) -> dict[str, Any]:
        """The settings as JSON values, with or without those left at their default."""
        values = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if defaults or getattr(self, field.name) != field.default
        }
        # Pairs keep the order of the classes and the type of the labels; a JSON object does not.
        return values | {"label_words": [list(pair) for pair in self.label_words.items()]}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(**{**values, "label_words": dict(values["label_words"])})

    @classmethod
    def as_recorded(cls, values: Mapping[str, Any]) -> Self:
        """The same without the checks, so that a record opens even if it names a user's gate or
        sampler that this process has not registered."""
        settings = object.__new__(cls)
        vars(settings).update({field.name: field.default for field in fields(cls)})
        vars(settings).update(values, label_words=dict(values["label_words"]))
        return settings


def _label_words(label_words: Any) -> dict[Label, str]:
    if not isinstance(label_words, Mapping) or len(label_words) < 2:
        raise ValueError(
            "label_words must map at least two labels to words, as in {0: 'no', 1: 'yes'}, "
            f"not {label_words!r}."
        )
    words = {}
    for label, word in label_words.items():
        if not isinstance(word, str) or not word.strip():
            raise ValueError(
                f"The word for label {label!r} must be text, not {word!r}. "
                "In YAML, put quotes around yes and no."
            )
        words[label.item() if isinstance(label, np.generic) else label] = word.strip()
    return words
