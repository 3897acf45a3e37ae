"""Checks on single values, and matching names as people type them.

Every refusal names the value, the expectation and the fix.
"""

import difflib
import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import regex

T = TypeVar("T")
UNSPACED = "[\u0e00-\u0eff\u3040-\u9fff]"  # scripts that put no spaces between words


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), list(choices), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.{hint}")


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a plain int if it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def make_whole(frozen: Any, **minimums: int) -> None:
    """Check these fields of a frozen dataclass, and store them as plain ints, or as their None."""
    for name, minimum in minimums.items():
        value = getattr(frozen, name)
        if value is not None or getattr(type(frozen), name, 0) is not None:
            object.__setattr__(frozen, name, whole_number(name, value, minimum))


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a plain float if it is finite and above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above zero, not {value!r}.")
    return float(value)


def number_within(name: str, value: Any, low: float, high: float) -> float:
    """Return `value` as a plain float if it lies from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low} to {high}, not {value!r}.")
    return float(value)


def read_stored(path: Path, what: str, newest: int, parse: Callable[[Any], T]) -> T:
    """What `parse` makes of one of our JSON files. A damaged or later one is an error."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] <= newest:
            return parse(content)
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        cause = f"{type(error).__name__}: {error}"
        if hasattr(error, "errors"):  # pydantic's
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise ValueError(
            f"The {what} {path} is damaged ({cause}). Restore it from a copy, or move it away."
        ) from error
    raise ValueError(
        f"The {what} {path} has format {content['format']}, and this version reads up to {newest}. "
        "Upgrade coregate."
    )


def whole_characters(text: str) -> str:
    """`text` with U+FFFD for each half of a character, which a text cut inside an emoji ends in."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def tidy(value: Any) -> str:
    """`value` as text, without stray spaces or invisible marks. The number 1.0 is 1."""
    text = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", str(value)))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(text.split()))


def normalized(value: Any) -> str:
    """What all spellings of one name share."""
    return tidy(value).casefold()


def words_of(text: str) -> list[str]:
    """Its words with their vowel signs. In a script without spaces, each character is a word."""
    return regex.findall(rf"{UNSPACED}|(?:(?!{UNSPACED})\w)+", unicodedata.normalize("NFC", text))


def alike(value: Any, names: Iterable[T]) -> list[T]:
    """The `names` that `value` may mean: those that differ in spaces alone, or else in case too."""
    matches = [name for name in names if normalized(name) == normalized(value)]
    return [name for name in matches if tidy(name) == tidy(value)] or matches
