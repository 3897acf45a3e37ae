"""One frozen backbone for many runs, so that a sweep loads each model once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("backbone", default=None)


@contextmanager
def sharing_backbone() -> Iterator[None]:
    """Within the block, classifiers on the same frozen model share the one that was loaded last."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def shared(key: Hashable, load: Callable[[], Any]) -> Any:
    """The model that is being shared under `key`, or else a newly loaded one."""
    if (kept := _kept.get()) is None:
        return load()
    if key not in kept:
        kept.clear()  # before another model takes up memory
        kept[key] = load()
    return kept[key]
