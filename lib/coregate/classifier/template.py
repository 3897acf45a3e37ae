"""The template language: literal text, `{column}`, `{soft}`, `{sep}`, `{token:...}`, `{answer}`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

Kind = Literal["literal", "field", "soft", "sep", "token", "answer"]

_RESERVED: dict[str, Kind] = {"soft": "soft", "sep": "sep", "answer": "answer"}
_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")


@dataclass(frozen=True)
class Piece:
    """One part of a template. Each is tokenized alone."""

    kind: Kind
    text: str = ""  # a literal's text, a field's column, or a special token
    space: bool = False  # whether a field takes over the space that stood before it


@dataclass(frozen=True)
class Template:
    """A parsed template."""

    pieces: tuple[Piece, ...]

    @classmethod
    def parse(cls, source: str) -> Self:
        """Parse `source`. `{{` is a brace; `{column:answer}` is a column with a reserved name."""
        if not isinstance(source, str):
            raise ValueError(f"template must be text such as '{{text}}{{answer}}', not {source!r}.")
        pieces: list[Piece] = []
        literal = ""
        for match in _TOKEN.finditer(source):
            token = match.group()
            if token in ("{", "}", "{}"):
                raise ValueError(
                    f"The template has a stray {token!r} at character {match.start() + 1}. "
                    "Name a column inside braces, or double a brace to keep it as text."
                )
            if token in ("{{", "}}"):
                literal += token[0]
            elif not token.startswith("{"):
                literal += token
            else:
                text = literal if token.startswith("{token:") else literal.removesuffix(" ")
                if text:
                    pieces.append(Piece("literal", text))
                pieces.append(_placeholder(token[1:-1], space=literal.endswith(" ")))
                literal = ""
        if literal:
            pieces.append(Piece("literal", literal))

        answers = sum(piece.kind == "answer" for piece in pieces)
        if answers != 1:
            raise ValueError(
                f"The template needs exactly one {{answer}}, but {source!r} has {answers}."
                + (" For a column called 'answer', write {column:answer}." if answers else "")
            )
        if not any(piece.kind == "field" for piece in pieces):
            raise ValueError(f"The template {source!r} reads no column; add one, as in {{text}}.")
        return cls(tuple(pieces))

    @property
    def columns(self) -> list[str]:
        """The columns that the template reads, in order of first use."""
        return list(dict.fromkeys(piece.text for piece in self.pieces if piece.kind == "field"))

    @property
    def soft_slots(self) -> int:
        """The number of `{soft}` slots."""
        return sum(piece.kind == "soft" for piece in self.pieces)


def placeholder_for(column: str) -> str:
    """The template text that reads `column`."""
    reserved = column in _RESERVED or column.startswith(("column:", "token:"))
    return f"{{column:{column}}}" if reserved else f"{{{column}}}"


def core_template(columns: Sequence[str]) -> str:
    """CoRe's layout (Section 4): a soft vector before each field, and one before the answer."""
    return "".join(f"{{soft}} {placeholder_for(column)}" for column in columns) + "{soft}{answer}"


def _placeholder(name: str, space: bool) -> Piece:
    if name in _RESERVED:
        return Piece(_RESERVED[name])
    if name.startswith("token:"):
        return Piece("token", name.removeprefix("token:"))
    return Piece("field", name.removeprefix("column:"), space)
