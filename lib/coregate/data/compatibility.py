"""What a model cannot do, refused before any weights are loaded."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

from coregate.data.template import Template
from coregate.data.tokens import special_tokens, start_token
from coregate.models.contexts import Placement, Turn
from coregate.models.families import ROTARY, is_packed
from coregate.models.losses import routes
from coregate.models.prompts import traits
from coregate.registry import lookup
from coregate.seeding import seeded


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
    objective: str
    context: str
    tokenization: str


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


def check_suits_path(settings: EncodingSettings, config: Any) -> None:
    """Refuse what only the packed path can do, for a model that takes the plain one."""
    if is_packed(config):
        return
    passes = routes(settings.objective, settings.sequence_size)
    if traits(settings.prompt).fills in ("prefix", "words"):
        asked, instead = f"prompt={settings.prompt!r}", 'prompt="p-tuning"'
    elif not all(route.earlier_examples for route in passes):
        asked, instead = f"objective={settings.objective!r}", 'objective="core"'
    elif not _second_placement(settings).is_ordinary_text:
        asked, instead = f"context={settings.context!r}", 'context="full"'
    else:
        return
    raise ValueError(
        f"{asked} needs the packed path, and {settings.model!r} ({config.model_type}) takes the "
        f"plain one. Use {instead}, or one of the packed families in docs/architectures.md."
    )


def _second_placement(settings: EncodingSettings) -> Placement:
    with seeded(0):
        return lookup("context", settings.context)(Turn(1, 0, len(settings.label_words), 0.0))


def check_special_tokens(settings: EncodingSettings, tokenizer: Any, masked: bool) -> None:
    """Refuse an unknown `{token:...}`, and point out where one seems to be missing."""
    pieces, known = Template.parse(settings.template).pieces, special_tokens(tokenizer)
    for piece in pieces:
        if piece.kind == "token" and piece.text not in known:
            raise ValueError(
                f"{piece.text!r} is no special token of {settings.model!r}, which has "
                f"{list(known)[:12]}. For a column, write {{column:token:{piece.text}}}."
            )
        if masked and piece.kind == "token" and piece.text == tokenizer.mask_token:
            raise ValueError(f"Write {{answer}} for the mask, not {{token:{piece.text}}}.")
    if settings.tokenization == "separate":  # a saved model, whose template is settled
        return
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for token in special:
        if any(piece.kind == "literal" and token in piece.text for piece in pieces):
            warnings.warn(
                f"The template's {token} is read as plain text. For the special token, write "
                f"{{token:{token}}}.",
                stacklevel=4,
            )
    start = None if masked else start_token(tokenizer)
    if start and not any(piece.kind == "token" and piece.text == start for piece in pieces):
        warnings.warn(
            f"{settings.model!r} expects each text to start with {start}, and the template does "
            f"not. Begin it with {{token:{start}}}.",
            stacklevel=4,
        )


def check_positions(settings: EncodingSettings, config: Any) -> None:
    """Refuse to rotate a prefix in a model that rotates nothing."""
    if settings.rotate_prefix and config.model_type not in ROTARY:
        raise ValueError(
            f"rotate_prefix=True needs rotary positions ({', '.join(ROTARY)}), and "
            f"{settings.model!r} is none of those. Use a model such as SmolLM2."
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
