"""Text as people type it: a header or a label may differ in case and in spaces."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def whole_characters(text: str) -> str:
    """`text` with U+FFFD for each half of a character, which a text cut inside an emoji ends in."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def tidy(value: Any) -> str:
    """`value` as text, without stray spaces or invisible marks. The number 1.0 is 1."""
    text = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", str(value)))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(text.split()))


def fold(value: Any) -> str:
    """What all spellings of one name share."""
    return tidy(value).casefold()


def alike(value: Any, names: Iterable[T]) -> list[T]:
    """The `names` that `value` may mean: those that differ in spaces alone, or else in case too."""
    found = [name for name in names if fold(name) == fold(value)]
    return [name for name in found if tidy(name) == tidy(value)] or found
