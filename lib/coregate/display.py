"""Sequences as the backbone sees them: coloured in Jupyter, bracketed as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Self

from coregate.data.encoding import Encoder
from coregate.models.packing import Example

_BACKGROUNDS = {"soft": "#56B4E9", "prefix": "#CC79A7", "answer": "#F0E442"}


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
    run: list[int] = []
    for token in example.ids:
        if token < 0:
            spans += [("text", _decode(encoder.tokenizer, run)), ("soft", f"soft {~token}")]
            run = []
        else:
            run.append(token)
    word = (
        "?" if example.label is None else _decode(encoder.tokenizer, encoder.answers[example.label])
    )
    spans += [("text", _decode(encoder.tokenizer, run)), ("answer", f"answer: {word.strip()}")]
    return [span for span in spans if span[1]]


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _html(kind: str, text: str) -> str:
    if kind == "text":
        return escape(text)
    style = (
        f"background:{_BACKGROUNDS[kind]};color:#000;border-radius:3px;padding:1px 4px;margin:2px"
    )
    return f'<span style="{style}">{escape(text)}</span>'
