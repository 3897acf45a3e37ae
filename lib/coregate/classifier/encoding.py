"""Rows to token ids: each piece of the template is tokenized alone, and only fields are cut."""

import heapq
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from coregate.classifier.families import check_method, position_count
from coregate.classifier.settings import Settings
from coregate.classifier.template import Piece, Template
from coregate.classifier.tokens import PieceTokenizer, label_tokens, special_tokens, start_token
from coregate.data.rows import Row, Rows, class_indices, source, texts
from coregate.models.prompts import is_masked
from coregate.models.sequence import Example
from coregate.tables.grid import in_chunks

_MARGIN = 128  # tokens between the last one kept and a cut in the text, which may split a word
_CHARACTERS_PER_TOKEN = 16  # four times those of ordinary text

PLACEHOLDER = " *"  # the token that the gate reads where a soft vector stands


class TruncationWarning(UserWarning):
    """Some rows were longer than `max_length`."""


class Part(NamedTuple):
    """The ids of one piece of a template, and their kind."""

    kind: str
    ids: list[int]


class Encoder:
    """Encodes rows for one classifier's settings, and refuses what its model cannot do.

    `max_length` bounds an example's positions: its prefix slots, its tokens, its soft slots and the
    mask or the longest label word. A row is therefore cut the same way in training and prediction.
    """

    def __init__(self, settings: Settings, tokenizer: Any, config: Any) -> None:
        settings.check_entries()
        check_method(settings, config)
        self.settings = settings
        self.tokenizer = tokenizer
        self.masked = is_masked(config)
        self.positions = position_count(config)
        self.fills = settings.prompt_fills
        self.prefix_length = settings.prefix_length if self.fills == "prefix" else 0
        self.template = Template.parse(settings.template)
        self.pieces = PieceTokenizer(tokenizer, settings.tokenization == "joined")
        self._vocabulary = config.get_text_config().vocab_size
        self.placeholder = (self.pieces.alone([PLACEHOLDER])[0] or [0])[-1]
        self.answers = label_tokens(settings, self.pieces, self.masked)
        self._check_template()

        self.slots = 0  # the template's soft slots; for DART, its own tokens
        self.copied: list[int] = []  # DART's: the tokens that its prompt starts as
        self._fields = {i: p for i, p in enumerate(self.template.pieces) if p.kind == "field"}
        self._fixed = {
            i: self._fixed_part(piece, self._before(i))
            for i, piece in enumerate(self.template.pieces)
            if piece.kind != "field"
        }
        if self.masked:
            self._fixed[-1] = Part("special", [self._special("cls")])
            self._fixed[len(self.template.pieces)] = Part("special", [self._special("sep")])
        elif settings.start_token:
            start = start_token(tokenizer)
            if start:
                self._fixed[-1] = Part("special", [special_tokens(tokenizer)[start]])
        if self.fills == "words":
            self.copied += [token for (token,) in self.answers]
        self._check_embedded("The template", self.copied, *(p.ids for p in self._fixed.values()))
        self._check_embedded("A label word", *self.answers)
        literal = sum(len(part.ids) for part in self._fixed.values() if part.kind == "literal")
        self.gated = self.slots or literal  # the vectors that a gate multiplies
        if settings.gate != "none" and not self.gated:
            raise ValueError(
                f"gate={settings.gate!r} has nothing to gate: {settings.template!r} has no "
                '{soft} and no text of its own. Add either, or use gate="none".'
            )

        self._overhead = 0 if self.masked else self.prefix_length + max(map(len, self.answers))
        taken = self._overhead + sum(len(part.ids) for part in self._fixed.values())
        self._room = settings.max_length - taken
        if self._room < len(self._fields):
            raise ValueError(
                f"max_length={settings.max_length} leaves no room for the text: the prompt, the "
                f"template and the label word take {taken} positions. "
                f"Raise it to at least {taken + len(self._fields)}."
            )

    def encode(
        self, rows: Sequence[Row], *, labelled: bool = False, first: int = 0
    ) -> list[Example]:
        """Encode `rows`, with their labels if `labelled`. Errors count the rows from `first`."""
        columns = [
            self._beginnings(
                [" " * field.space + text for text in texts(rows, field.text, first)],
                self._before(i),
            )
            for i, field in self._fields.items()
        ]
        labels = None
        if labelled:
            labels = class_indices(rows, self.settings.label_column, [*self.settings.label_words])
        examples = []
        for number, fields in enumerate(zip(*columns, strict=True)):
            lengths = [len(field) for field in fields]
            kept = trim_longest(lengths, self._room)
            parts = self._fixed | {
                i: Part("field", field[:n])
                for i, field, n in zip(self._fields, fields, kept, strict=True)
            }
            ids = [token for i in sorted(parts) for token in parts[i].ids]
            kinds = [parts[i].kind for i in sorted(parts) for _ in parts[i].ids]
            if not ids:
                raise ValueError(
                    f"Row {first + number} is empty, and the template adds no token to predict "
                    "from. Drop the row, or put some text in the template."
                )
            self._check_embedded(f"Row {first + number}", ids)
            examples.append(
                Example(ids, kinds, labels[number] if labels else None, kept != lengths)
            )
        return examples

    def check_readable(self, examples: Sequence[Example]) -> None:
        """Refuse texts of which most words are unknown to the tokenizer, as in a foreign script."""
        ids = [example.ids[i] for example in examples for i in example.positions("field")]
        unknown = ids.count(self.tokenizer.unk_token_id)
        if 2 * unknown > len(ids):
            raise ValueError(
                f"{self.settings.model!r} cannot read these texts: {unknown / len(ids):.0%} of "
                "their tokens are unknown to it. Take a multilingual model, such as "
                "'FacebookAI/xlm-roberta-base'."
            )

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

    def check_follows(self, examples: Sequence[Example], demonstrations: Sequence[Example]) -> None:
        """Refuse unless each example fits the model's positions, after the demonstrations."""
        self.check_fits(examples, 1)
        before = sum(map(self.length, demonstrations))
        longest = max((len(example.ids) + self._overhead for example in examples), default=0)
        if before + longest > self.positions:
            row = f" and the longest row {longest}" if examples else ""
            raise ValueError(
                f"The {len(demonstrations)} demonstrations take {before} positions{row}, but "
                f"{self.settings.model!r} has {self.positions}. Give fewer or shorter ones."
            )

    def length(self, example: Example) -> int:
        """The positions that a labelled example takes in a causal model, with its prompt."""
        assert example.label is not None
        return self.prefix_length + len(example.ids) + len(self.answers[example.label])

    def _before(self, index: int) -> str | None:
        """What a piece follows, soft slots aside: "text", a "special" token, or nothing."""
        kinds = [piece.kind for piece in self.template.pieces[:index] if piece.kind != "soft"]
        if not kinds:
            return None
        return "text" if kinds[-1] in ("literal", "field") else "special"

    def _check_template(self) -> None:
        settings, tokenizer = self.settings, self.tokenizer
        if not self.masked and self.template.pieces[-1].kind != "answer":
            raise ValueError(
                f"A causal model answers at the end, so {settings.template!r} must end with "
                "{answer}."
            )
        known = special_tokens(tokenizer)
        special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        for piece in self.template.pieces:
            if piece.kind == "token" and piece.text not in known:
                raise ValueError(
                    f"{piece.text!r} is no special token of {settings.model!r}, which has "
                    f"{list(known)[:12]}. For a column, write {{column:token:{piece.text}}}."
                )
            if piece.kind == "token" and self.masked and piece.text == tokenizer.mask_token:
                raise ValueError(f"Write {{answer}} for the mask, not {{token:{piece.text}}}.")
            for token in special:
                if piece.kind == "literal" and token in piece.text:
                    message = f"The template's {token} is read as plain text."
                    hint = f"For the special token, write {{token:{token}}}."
                    warnings.warn(f"{message} {hint}", stacklevel=4)

    def _check_embedded(self, what: str, *parts: list[int]) -> None:
        highest = max(max(ids, default=0) for ids in parts)
        if highest >= self._vocabulary:
            raise ValueError(
                f"{what} has the token {self.tokenizer.convert_ids_to_tokens(highest)!r}, for "
                f"which {self.settings.model!r} has no embedding. After adding tokens, call the "
                "model's resize_token_embeddings and save it again."
            )

    def _fixed_part(self, piece: Piece, before: str | None) -> Part:
        match piece.kind:
            case "token":
                return Part("special", [special_tokens(self.tokenizer)[piece.text]])
            case "answer":
                return Part("answer", [self._special("mask")] if self.masked else [])
            case "sep":
                return Part("special", [self._special("sep" if self.masked else "eos")])
            case "soft":
                return self._new_slots(1)
        (tokens,) = self.pieces.after(before, [piece.text])
        if self.fills != "words":
            return Part("literal", tokens)
        self.copied += tokens
        return self._new_slots(len(tokens))

    def _new_slots(self, count: int) -> Part:
        self.slots += count
        return Part("soft", [~slot for slot in range(self.slots - count, self.slots)])

    def _special(self, name: str) -> int:
        token = getattr(self.tokenizer, f"{name}_token_id")
        if token is None:
            raise ValueError(f"The tokenizer of {self.settings.model!r} has no {name} token.")
        return token

    def _beginnings(
        self, strings: list[str], before: str | None, characters: int = 0
    ) -> list[list[int]]:
        """The tokens of each text or, of a very long one, safely more than there is room for."""
        enough = self._room + _MARGIN
        characters = characters or _CHARACTERS_PER_TOKEN * enough
        tokens = self.pieces.after(before, [text[:characters] for text in strings])
        for i, text in enumerate(strings):
            if len(text) > characters and len(tokens[i]) < enough:
                (tokens[i],) = self._beginnings([text], before, 4 * characters)
        return tokens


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


class ExampleStream:
    """The examples of `rows`, each of which is to follow `demonstrations`.

    All rows are checked first, so that a bad last one wastes no scoring.
    """

    def __init__(
        self, rows: Rows, encoder: Encoder, demonstrations: Sequence[Example] = ()
    ) -> None:
        self.encoder, self.demonstrations = encoder, demonstrations
        self.rows = source(rows, encoder.template.columns)
        self.count = 0
        self.truncated = 0  # known once the examples have been gone through
        encoder.check_follows([], demonstrations)
        for first, chunk in in_chunks(self.rows):
            for column in encoder.template.columns:
                texts(chunk, column, first)
            self.count += len(chunk)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Example]:
        self.truncated = 0
        for first, chunk in in_chunks(self.rows):
            examples = self.encoder.encode(chunk, first=first)
            self.encoder.check_follows(examples, self.demonstrations)
            self.truncated += sum(example.truncated for example in examples)
            yield from examples
