"""The gates, prompts, samplers, losses and contexts that a setting can name, ours or a user's.

Settings stay strings, so that a record's key stays a digest of plain values.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from coregate.utils.checks import one_of, whole_number
from coregate.utils.code import Code

T = TypeVar("T", bound=Callable[..., Any])

# For each kind, the setting that names an entry.
KINDS = {
    "gate": "gate",
    "prompt": "prompt",
    "sampler": "sampling",
    "loss": "loss",
    "context": "context",
}


@dataclass(frozen=True)
class Entry:
    """A user's class or function."""

    target: Callable[..., Any]
    version: int
    code: Code | str  # in a worker, which cannot read the source: the sender's digest of it

    def digest(self, *, deep: bool = True) -> str:
        """A digest of its code, and of the user's functions and values that the code refers to."""
        if isinstance(self.code, str):
            return self.code
        return self.code.digest(deep=deep)


_users: dict[tuple[str, str], Entry] = {}


def register(kind: str, name: str, *, version: int = 1) -> Callable[[T], T]:
    """Decorate a class or a function, so that a setting can name it. See docs/extending.md.

    Args:
        kind: "gate", "prompt", "sampler", "loss" or "context".
        name: What the setting will say. Registering a name again replaces its entry.
        version: A change of the code is noticed without it. Raise it if something else that the
            code depends on has changed, such as a file that it reads.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,39}", name):
        raise ValueError(
            f"A {kind}'s name must be up to 40 letters, digits, dots and hyphens, not {name!r}."
        )
    if name in _ours(kind):
        raise ValueError(f"{name!r} is a built-in {kind}; give yours another name.")
    version = whole_number("version", version)

    def add(target: T) -> T:
        if not callable(target):
            raise ValueError(f"The {kind} {name!r} must be a class or a function, not {target!r}.")
        _users[kind, name] = Entry(target, version, Code(target))
        return target

    return add


def lookup(kind: str, name: str) -> Any:
    """The class or function that `name` stands for."""
    table = _ours(kind) | {own: entry.target for (k, own), entry in _users.items() if k == kind}
    try:
        return table[one_of(KINDS[kind], name, table)]
    except ValueError as error:
        raise ValueError(
            f"{error} If it is your own, first run the code that calls "
            f"coregate.register({kind!r}, {name!r})."
        ) from None


def named_by(settings: object) -> dict[str, Entry]:
    """By kind, the user's entries that `settings` name."""
    keys = ((kind, getattr(settings, setting)) for kind, setting in KINDS.items())
    return {key[0]: _users[key] for key in keys if key in _users}


def identities(settings: object, *, deep: bool = True) -> dict[str, str]:
    """By kind, what tells those entries from any others: a version and the code's digest."""
    return {
        kind: f"{entry.version}-{entry.digest(deep=deep)}"
        for kind, entry in named_by(settings).items()
    }


def for_sending() -> dict[tuple[str, str], Entry]:
    """All that a user has registered, to be handed to `restore` in another process."""
    return {key: replace(entry, code=entry.digest()) for key, entry in _users.items()}


def restore(entries: Mapping[tuple[str, str], Entry]) -> None:
    """Register what `for_sending` gave."""
    _users.update(entries)


def _ours(kind: str) -> dict[str, Callable[..., Any]]:
    from coregate.classifier.built_in import ENTRIES  # it loads torch

    return ENTRIES[one_of("kind", kind, KINDS)]
