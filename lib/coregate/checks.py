"""Checks on single values, so that every refusal names the value, the expectation and the fix."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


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
