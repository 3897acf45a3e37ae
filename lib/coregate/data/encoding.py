"""Rows to token ids: each piece of the template is tokenized alone, and only fields are cut."""

import heapq
import warnings
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from coregate.data.rows import Row, class_indices, texts
from coregate.data.template import Template
from coregate.models.packing import Example
from coregate.settings import Settings


class TruncationWarning(UserWarning):
    """Some rows were longer than `max_length`."""


class Encoder:
    """Encodes rows for one classifier's settings and a model with `positions` positions.

    `max_length` bounds an example's positions: its prefix slots, its tokens, its soft slots and the
    longest label word. A row is therefore cut the same way in training and in prediction.
    """

    def __init__(self, settings: Settings, tokenizer: Any, positions: int) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.positions = positions
        self.prefix_length = settings.prefix_length if settings.prompt == "prefix" else 0
        self.template = template = Template.parse(settings.template)
        if template.pieces[-1].kind != "answer":
            raise ValueError(
                f"A causal model answers at the end, so {settings.template!r} must end with "
                "{answer}."
            )
        words = list(settings.label_words.values())
        self.answers = self._tokenize([" " + word for word in words])
        _check_answers(words, self.answers)

        slots = iter(range(template.soft_slots))
        self._fixed = {
            i: [~next(slots)] if piece.kind == "soft" else self._tokenize([piece.text])[0]
            for i, piece in enumerate(template.pieces)
            if piece.kind in ("soft", "literal")
        }
        self._fields = {i: p for i, p in enumerate(template.pieces) if p.kind == "field"}
        self._overhead = self.prefix_length + max(map(len, self.answers))
        taken = self._overhead + sum(map(len, self._fixed.values()))
        self._room = settings.max_length - taken
        if self._room < len(self._fields):
            raise ValueError(
                f"max_length={settings.max_length} leaves no room for the text: the prompt, the "
                f"template and the label word take {taken} positions. "
                f"Raise it to at least {taken + len(self._fields)}."
            )

    def encode(self, rows: Sequence[Row], *, labelled: bool = False) -> list[Example]:
        """Encode `rows`, with their labels if `labelled`."""
        columns = [
            self._tokenize([" " * field.space + text for text in texts(rows, field.text)])
            for field in self._fields.values()
        ]
        labels = None
        if labelled:
            labels = class_indices(rows, self.settings.label_column, [*self.settings.label_words])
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

    def check_fits(self, examples: Sequence[Example], together: int) -> None:
        """Refuse unless the `together` longest examples fit the model's positions as one."""
        longest = heapq.nlargest(together, (len(example.ids) for example in examples))
        needed = sum(longest) + len(longest) * self._overhead
        if needed > self.positions:
            packed = len(longest) > 1
            what = f"Packing the {len(longest)} longest rows" if packed else "The longest row"
            raise ValueError(
                f"{what} needs {needed} positions, but {self.settings.model!r} has "
                f"{self.positions}. Set max_length to {self.positions // len(longest)} or less"
                + (", or lower sequence_size." if packed else ".")
            )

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
