"""What a causal model and a masked one each cannot do, refused before any weights are loaded."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

from coregate.data.template import Template
from coregate.models.backbone import ROTARY
from coregate.models.prompts import traits


@dataclass(frozen=True, match_args=False)
class EncodingSettings(Protocol):
    """The part of a classifier's settings that decides how its rows become tokens."""

    model: str
    template: str
    label_words: Mapping[Any, str]
    label_column: str
    prompt: str
    prefix_length: int
    rotate_prefix: bool
    sequence_size: int
    gate: str
    max_length: int


def check_suits_model(settings: EncodingSettings, masked: bool) -> None:
    """Refuse a method or a template that belongs to the other kind of model."""
    kind = f"{settings.model!r} is a {'masked' if masked else 'causal'} model"
    if masked and settings.sequence_size > 1:
        raise ValueError(
            f"CoRe (sequence_size={settings.sequence_size}) needs a causal model, and {kind}: each "
            "example would see the answers after it. Use sequence_size=1, or a model such as GPT-2."
        )
    if traits(settings.prompt).needs == ("causal" if masked else "masked"):
        raise ValueError(
            f"prompt={settings.prompt!r} needs a {'causal' if masked else 'masked'} model, and "
            f'{kind}. Use another model, or prompt="p-tuning".'
        )
    if not masked and Template.parse(settings.template).pieces[-1].kind != "answer":
        raise ValueError(
            f"A causal model answers at the end, so {settings.template!r} must end with {{answer}}."
        )


def check_positions(settings: EncodingSettings, config: Any) -> None:
    """Refuse to rotate a prefix in a model that rotates nothing."""
    if settings.rotate_prefix and config.model_type not in ROTARY:
        raise ValueError(
            f"rotate_prefix=True needs rotary positions ({', '.join(ROTARY)}), and "
            f"{settings.model!r} has none. Use a model such as SmolLM2."
        )


def check_label_words(
    settings: EncodingSettings, answers: list[list[int]], tokenizer: Any, masked: bool
) -> None:
    """Refuse label words that the model cannot score whole, or cannot tell apart."""
    by_length = sorted(
        zip(settings.label_words.values(), answers, strict=True), key=lambda pair: len(pair[1])
    )
    for word, tokens in by_length:
        if not tokens or tokenizer.unk_token_id in tokens:
            raise ValueError(
                f"The label word {word!r} is not in the vocabulary of {settings.model!r}; "
                "choose another."
            )
        if masked and len(tokens) > 1:
            raise ValueError(
                f"The label word {word!r} is {len(tokens)} tokens to {settings.model!r} "
                f"({[tokenizer.decode([token]) for token in tokens]}), and a mask holds one. "
                "Choose a commoner word, or a causal model."
            )
    for (short, start), (long, tokens) in combinations(by_length, 2):
        if start == tokens:
            raise ValueError(
                f"The label words {short!r} and {long!r} are the same to the model; "
                "give each label a word of its own."
            )
        if start == tokens[: len(start)]:
            warnings.warn(
                f"The label word {long!r} begins with the label word {short!r}, so it can never "
                "score higher and will not be predicted.",
                stacklevel=4,
            )
