"""The gates, prompts, samplers, losses and contexts that a setting can name, ours or a user's.

Settings stay strings, so that a record's key stays a digest of plain values.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from coregate.checks import one_of, whole_number

T = TypeVar("T", bound=Callable[..., Any])

# For each kind: the setting that names an entry, and the module that holds the built-in ones.
KINDS = {
    "gate": ("gate", "coregate.models.gate"),
    "prompt": ("prompt", "coregate.models.prompts"),
    "sampler": ("sampling", "coregate.data.samplers"),
    "loss": ("loss", "coregate.models.losses"),
    "context": ("context", "coregate.models.contexts"),
}


@dataclass(frozen=True)
class Entry:
    """A class or a function, with its version if it is a user's."""

    target: Callable[..., Any]
    version: int | None = None


_tables: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str, *, version: int = 1) -> Callable[[T], T]:
    """Decorate a class or a function, so that a setting can name it. See docs/extending.md.

    Args:
        kind: "gate", "prompt", "sampler", "loss" or "context".
        name: What the setting will say. Registering a name again replaces its entry.
        version: Part of a record's key. Raise it when the code changes what a run computes.
    """
    table = _table(kind)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,39}", name):
        raise ValueError(
            f"A {kind}'s name must be up to 40 letters, digits, dots and hyphens, not {name!r}."
        )
    if name in table and table[name].version is None:
        raise ValueError(f"{name!r} is a built-in {kind}; give yours another name.")
    version = whole_number("version", version)

    def add(target: T) -> T:
        if not callable(target):
            raise ValueError(f"The {kind} {name!r} must be a class or a function, not {target!r}.")
        table[name] = Entry(target, version)
        return target

    return add


def built_in(kind: str, name: str) -> Callable[[T], T]:
    """`register` for the library's own entries, whose version is the recipe's."""

    def add(target: T) -> T:
        _tables[kind][name] = Entry(target)
        return target

    return add


def lookup(kind: str, name: str) -> Any:
    """The class or function that `name` stands for."""
    table = _table(kind)
    try:
        return table[one_of(KINDS[kind][0], name, table)].target
    except ValueError as error:
        raise ValueError(
            f"{error} If it is your own, first run the code that calls "
            f"coregate.register({kind!r}, {name!r})."
        ) from None


def versions(settings: object) -> dict[str, int]:
    """By kind, the present version of each of a user's entries that `settings` name."""
    named = {kind: _table(kind)[getattr(settings, field)] for kind, (field, _) in KINDS.items()}
    return {kind: entry.version for kind, entry in named.items() if entry.version}


def user_entries() -> dict[tuple[str, str], Entry]:
    """All that a user has registered, by kind and name, to be sent to a worker."""
    return {
        (kind, name): entry
        for kind, table in _tables.items()
        for name, entry in table.items()
        if entry.version
    }


def restore(entries: Mapping[tuple[str, str], Entry]) -> None:
    """Register, in a worker, what `user_entries` gave in the process that started it."""
    for (kind, name), entry in entries.items():
        _table(kind)[name] = entry


def _table(kind: str) -> dict[str, Entry]:
    import_module(KINDS[one_of("kind", kind, KINDS)][1])  # which registers the built-in entries
    return _tables[kind]
