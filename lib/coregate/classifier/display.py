"""Sequences as the backbone sees them: coloured in Jupyter, bracketed as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any, Self

from coregate.classifier.encoding import Encoder
from coregate.models.sequence import Example

_BACKGROUNDS = {"soft": "#56B4E9", "prefix": "#CC79A7", "answer": "#F0E442", "special": "#DDDDDD"}


@dataclass(frozen=True)
class SequenceView:
    """What `PromptClassifier.show` returns: for each sequence, its (kind, text) spans."""

    sequences: list[list[tuple[str, str]]]

    @classmethod
    def of(cls, groups: Sequence[Sequence[Example]], encoder: Encoder) -> Self:
        """Decode the very token ids that the backbone gets, so that a cut field shows as cut."""
        return cls(
            [[span for example in group for span in _spans(example, encoder)] for group in groups]
        )

    def __repr__(self) -> str:
        return "\n".join(
            "".join(text if kind == "text" else f"[{text}]" for kind, text in spans)
            for spans in self.sequences
        )

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap;font-family:monospace;line-height:1.8;margin:0.5em 0"
        return "".join(
            # The classes stop Jupyter from typesetting text between dollar signs.
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            + "".join(_html(kind, text) for kind, text in spans)
            + "</div>"
            for spans in self.sequences
        )


def _spans(example: Example, encoder: Encoder) -> list[tuple[str, str]]:
    spans = [("prefix", f"prefix {slot}") for slot in range(encoder.prefix_length)]
    tokenizer, label = encoder.tokenizer, example.label
    word = "?" if label is None else _decode(tokenizer, encoder.answers[label]).strip()
    answer = ("answer", f"answer: {word}")
    kinds = ("text" if kind in ("field", "literal") else kind for kind in example.kinds)
    for kind, run in groupby(zip(kinds, example.ids, strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        if kind == "soft":
            spans += [(kind, f"soft {~token}") for token in ids]
        else:
            spans.append(answer if kind == "answer" else (kind, _decode(tokenizer, ids)))
    if not encoder.masked:
        spans.append(answer)
    return [span for span in spans if span[1]]


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _html(kind: str, text: str) -> str:
    if kind == "text":
        return escape(text)
    style = (
        f"background:{_BACKGROUNDS[kind]};color:#000;border-radius:3px;padding:1px 4px;margin:2px;"
        "white-space:pre"
    )
    return f'<span style="{style}">{escape(text)}</span>'
