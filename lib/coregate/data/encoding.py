"""Rows to token ids: each piece of the template is tokenized alone, and only fields are cut."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from coregate.data.rows import Row, class_indices, texts
from coregate.data.template import Template


@dataclass(frozen=True)
class Example:
    """One row, up to its answer."""

    ids: list[int]  # soft slot k is stored as ~k, which is negative
    label: int | None  # the class index, where the row is used for training
    truncated: bool


class Encoder:
    """Encodes rows for one template, tokenizer and set of label words.

    `max_length` bounds an example's positions: its prefix slots, its tokens, its soft slots and the
    longest label word. A row is therefore cut the same way in training and in prediction.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        label_words: Mapping[Any, str],
        max_length: int,
        prefix_length: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.labels = list(label_words)
        self.answers = self._tokenize([" " + word for word in label_words.values()])
        _check_answers(list(label_words.values()), self.answers)

        slots = iter(range(template.soft_slots))
        self._fixed = {
            i: [~next(slots)] if piece.kind == "soft" else self._tokenize([piece.text])[0]
            for i, piece in enumerate(template.pieces)
            if piece.kind in ("soft", "literal")
        }
        self._fields = {i: p for i, p in enumerate(template.pieces) if p.kind == "field"}
        taken = prefix_length + sum(map(len, self._fixed.values())) + max(map(len, self.answers))
        self._room = max_length - taken
        if self._room < len(self._fields):
            raise ValueError(
                f"max_length={max_length} leaves no room for the text: the prompt, the template "
                f"and the label word take {taken} positions. "
                f"Raise it to at least {taken + len(self._fields)}."
            )

    def encode(self, rows: Sequence[Row], label_column: str | None = None) -> list[Example]:
        """Encode `rows`, with their labels if `label_column` is given."""
        columns = [
            self._tokenize([" " * field.space + text for text in texts(rows, field.text)])
            for field in self._fields.values()
        ]
        labels = class_indices(rows, label_column, self.labels) if label_column else None
        examples = []
        for number, fields in enumerate(zip(*columns, strict=True)):
            lengths = [len(field) for field in fields]
            kept = trim_longest(lengths, self._room)
            parts = self._fixed | {
                i: field[:n] for i, field, n in zip(self._fields, fields, kept, strict=True)
            }
            ids = [token for i in sorted(parts) for token in parts[i]]
            if not ids:
                raise ValueError(
                    f"Row {number} is empty, and the template adds no token to predict from. "
                    "Drop the row, or put some text in the template."
                )
            examples.append(Example(ids, labels[number] if labels else None, kept != lengths))
        return examples

    def _tokenize(self, strings: list[str]) -> list[list[int]]:
        if not strings:
            return []
        # split_special_tokens keeps a literal "<|endoftext|>" in someone's text as plain text.
        return self.tokenizer(
            strings,
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]


def trim_longest(lengths: Sequence[int], room: int) -> list[int]:
    """The lengths left after cutting the longest, one token at a time, until all fit in `room`."""
    if sum(lengths) <= room:
        return list(lengths)
    kept = list(lengths)
    shortest_first = sorted(range(len(lengths)), key=lengths.__getitem__)
    for done, i in enumerate(shortest_first):
        kept[i] = min(lengths[i], room // (len(lengths) - done))  # an equal share of what is left
        room -= kept[i]
    return kept


def _check_answers(words: list[str], answers: list[list[int]]) -> None:
    by_length = sorted(zip(words, answers, strict=True), key=lambda pair: len(pair[1]))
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
