"""Everything that decides what a classifier learns. It loads neither torch nor a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from coregate.classifier import registry
from coregate.classifier.template import Template
from coregate.utils.checks import make_whole, number_within, one_of, positive_number

Label = str | int | float | bool

DEFAULT_EPOCHS = 30  # CoRe Appendix B, for the small tasks
IGATE_RATE = 5e-5  # for a prompt beside a backbone that is trained too, and for a gate alone
MASKED_DEFAULTS: dict[str, Any] = {"batch_size": 8, "max_length": 128}  # IGATE's
_CHOICES = {
    "precision": ("auto", "fp32", "bf16"),
    "tokenization": ("joined", "separate"),
    "dev_metric": ("accuracy", "f1"),
    "objective": ("core", "attuning", "filtering", "exact"),
    "phrase_scoring": ("corrected", "sum"),
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `PromptClassifier` that affect its results. docs/python.md has them all.

    Stored files leave out what equals a default here, so none of these may ever change. Four are
    instead chosen to suit the model, unless they are given: see `PromptClassifier`.
    """

    model: str  # a hub name or a folder
    template: str
    label_words: Mapping[Any, str]  # in the order of the classes
    label_column: str = "label"
    prompt: str = "p-tuning"
    prefix_length: int = 5
    sequence_size: int = 1  # CoRe's s, the examples in one training sequence
    sampling: str = "standard"  # who shares a sequence
    similarity_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    epochs: int | None = None
    steps: int | None = None
    eval_every: int | None = None  # steps between evaluations on dev rows; by default one epoch
    batch_size: int = 32  # examples, whatever the sequence size
    learning_rate: float | None = None  # of the prompt and the gate; see `peak_rate`
    max_length: int = 256  # positions for one example
    seed: int = 0
    precision: str = "auto"
    gate: str = "none"
    train_backbone: bool = False
    backbone_learning_rate: float = 1e-5
    dev_metric: str = "accuracy"  # what chooses the checkpoint
    patience: int | None = None  # evaluations without a gain before training stops
    fluency_weight: float = 0.5  # of DART's second loss
    fluency_masking: float = 0.1  # the share of a text that this loss hides
    objective: str = "core"  # which of CoRe's gradients count
    rotate_prefix: bool = False
    loss: str = "cross-entropy"
    context: str = "full"  # how examples share a sequence
    tokenization: str = "joined"
    start_token: bool = False  # whether an example begins with the tokenizer's start token
    phrase_scoring: str = "sum"

    def __post_init__(self) -> None:
        make_whole(self, prefix_length=1, sequence_size=1, batch_size=1, max_length=1, seed=0)
        make_whole(self, epochs=1, steps=1, eval_every=1, patience=1)
        for name, value in self._plain_values().items():
            object.__setattr__(self, name, value)
        for name, choices in _CHOICES.items():
            one_of(name, getattr(self, name), choices)
        if self.label_column in Template.parse(self.template).columns:
            raise ValueError(
                f"The template shows the label column {self.label_column!r} to the model. "
                "Use {answer} where the label belongs."
            )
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

    def check_entries(self) -> None:
        """Refuse a name that is not registered, and a prompt that does not suit the rest."""
        for kind, setting in registry.KINDS.items():
            registry.lookup(kind, getattr(self, setting))
        slots, fills = Template.parse(self.template).soft_slots, self.prompt_fills
        if fills == "slots" and not slots:
            raise ValueError(
                f"prompt={self.prompt!r} has nothing to train: the template has no {{soft}}. "
                'Add one, or use prompt="prefix" or "none".'
            )
        if slots and fills != "slots":
            raise ValueError(
                f"prompt={self.prompt!r} cannot fill the template's {{soft}} slots. "
                'Remove them, or use prompt="softprompt" or "p-tuning".'
            )
        if self.gate != "none" and fills == "prefix":
            raise ValueError(
                f"gate={self.gate!r} has nothing to gate: a prefix has no embeddings. "
                'Use another prompt, or gate="none".'
            )
        if self.rotate_prefix and fills != "prefix":
            raise ValueError(
                f'rotate_prefix=True needs prompt="prefix"; {self.prompt!r} has no keys of its own.'
            )
        by_similarity = self.sampling != "standard" and "sampler" not in registry.named_by(self)
        if by_similarity and self.sequence_size != 2:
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
        if self.learning_rate is not None:
            values["learning_rate"] = positive_number("learning_rate", self.learning_rate)
        rate = "backbone_learning_rate"
        values[rate] = positive_number(rate, self.backbone_learning_rate)
        for name, highest in (("fluency_weight", 100), ("fluency_masking", 1)):
            values[name] = number_within(name, getattr(self, name), 0, highest)
        for name in ("train_backbone", "rotate_prefix", "start_token"):
            switch = getattr(self, name)
            if not isinstance(switch, bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {switch!r}.")
            values[name] = bool(switch)
        return values

    def prompt_trait(self, name: str, default: Any = None) -> Any:
        """One of the class attributes that `models.prompts.Prompt` describes."""
        return getattr(registry.lookup("prompt", self.prompt), name, default)

    @property
    def prompt_fills(self) -> str:
        """Where the prompt's vectors go: "slots", "prefix", "words" or "nothing"."""
        return self.prompt_trait("fills", "slots")

    @property
    def trains_gate(self) -> bool:
        """Whether there is a gate that learns."""
        return self.gate not in ("none", "frozen", "constant")

    @property
    def trains(self) -> bool:
        """Whether anything is trainable."""
        return self.train_backbone or self.trains_gate or self.prompt != "none"

    @property
    def computes_in(self) -> str:
        """The precision. "auto" is fp32, since a prompt's gradient in bf16 can be far from it."""
        return "fp32" if self.precision == "auto" else self.precision

    @property
    def peak_rate(self) -> float:
        """The peak learning rate of the prompt and the gate."""
        if self.learning_rate is not None:
            return self.learning_rate
        if self.prompt_fills == "words":  # they stand in for rows of the backbone's vocabulary
            return self.backbone_learning_rate
        if self.train_backbone:
            return IGATE_RATE
        return self.prompt_trait("learning_rate") or IGATE_RATE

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
        """The inverse of `to_json`. It leaves out what a later version has added."""
        known = {name: value for name, value in values.items() if name in cls.__annotations__}
        known["label_words"] = dict(values["label_words"])
        return cls(**known)


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings, of which the later replace the earlier. A length replaces one in either unit."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & {"epochs", "steps"}:
            values |= {"epochs": None, "steps": None}
        values |= layer
    return values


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
