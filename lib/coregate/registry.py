"""The gates, prompts, samplers, losses and contexts that a setting can name, ours or a user's.

Settings stay strings, so that a record's key stays a digest of plain values.
"""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from coregate.utils.checks import one_of, whole_number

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
    """A user's class or function."""

    target: Callable[..., Any]
    version: int
    # The ids of the lists and dicts that were empty when it was registered. Those are its logs
    # and caches, whose content is no part of what it computes.
    logs: frozenset[int]
    sent_as: str | None = None  # in a worker, which cannot read the source: the sender's `code`

    @property
    def code(self) -> str:
        """A digest of its code, and of the user's functions and values that the code refers to."""
        parts = (_text_of(part) for part in _parts(self.target, set(self.logs)))
        return self.sent_as or hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


_built_in: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}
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
        containers = (x for x in _parts(target, set()) if isinstance(x, list | dict | set))
        _users[kind, name] = Entry(target, version, frozenset(id(x) for x in containers if not x))
        return target

    return add


def built_in(kind: str, name: str) -> Callable[[T], T]:
    """`register` for the library's own entries."""

    def add(target: T) -> T:
        _built_in[kind][name] = target
        return target

    return add


def lookup(kind: str, name: str) -> Any:
    """The class or function that `name` stands for."""
    table = _ours(kind) | {own: entry.target for (k, own), entry in _users.items() if k == kind}
    try:
        return table[one_of(KINDS[kind][0], name, table)]
    except ValueError as error:
        raise ValueError(
            f"{error} If it is your own, first run the code that calls "
            f"coregate.register({kind!r}, {name!r})."
        ) from None


def named_by(settings: object) -> dict[str, Entry]:
    """By kind, the user's entries that `settings` name."""
    keys = ((kind, getattr(settings, setting)) for kind, (setting, _) in KINDS.items())
    return {key[0]: _users[key] for key in keys if key in _users}


def identities(settings: object) -> dict[str, str]:
    """By kind, what tells those entries from any others: a version and the code's digest."""
    return {kind: f"{entry.version}-{entry.code}" for kind, entry in named_by(settings).items()}


def for_sending() -> dict[tuple[str, str], Entry]:
    """All that a user has registered, to be handed to `restore` in another process."""
    return {key: replace(entry, sent_as=entry.code) for key, entry in _users.items()}


def restore(entries: Mapping[tuple[str, str], Entry]) -> None:
    """Register what `for_sending` gave."""
    _users.update(entries)


def _ours(kind: str) -> dict[str, Callable[..., Any]]:
    import_module(KINDS[one_of("kind", kind, KINDS)][1])  # which registers the built-in entries
    return _built_in[kind]


def _parts(thing: Any, seen: set[int]) -> Iterator[Any]:
    """`thing` and all that it refers to, as far as an installed library."""
    if id(thing) in seen:
        return
    yield thing
    inside: list[Any] = []
    if isinstance(thing, list | tuple):
        inside = list(thing)
    elif isinstance(thing, dict):
        inside = [part for pair in thing.items() for part in pair]
    elif isinstance(thing, partial):
        inside = [thing.func, thing.args, thing.keywords]
    elif isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
        inside = [thing.__func__, getattr(thing, "__self__", None)]
    elif isinstance(thing, property):
        inside = [thing.fget]
    elif hasattr(thing, "state_dict") and not inspect.isclass(thing):  # a torch module
        options = {name: x for name, x in vars(thing).items() if not name.startswith("_")}
        inside = [type(thing), options, thing.state_dict()]
    elif _is_installed(thing):
        inside = [getattr(thing, "__wrapped__", None)]  # as under torch.no_grad
    elif inspect.isfunction(thing):
        variables = [cell.cell_contents for cell in thing.__closure__ or ()]
        names = sorted(_names_in(thing.__code__) & thing.__globals__.keys())
        inside = [thing.__defaults__, thing.__kwdefaults__, *variables]
        inside += [thing.__globals__[name] for name in names]
    elif inspect.isclass(thing):
        own = (x for name, x in vars(thing).items() if callable(x) or not name.startswith("_"))
        inside = [*thing.__bases__, *own]
    elif not inspect.ismodule(thing):
        inside = [type(thing), getattr(thing, "__dict__", None)]
    for part in inside:
        yield from _parts(part, seen | {id(thing)})


def _text_of(part: Any) -> str:
    """What is particular to one part. Comments, layout and the version of Python play no role."""
    if inspect.isfunction(part) and not _is_installed(part):
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(part.__code__)))
        except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer statement
            return repr(_bytecode(part.__code__))
        for node in tree.body:
            vars(node).update(decorator_list=[])
        return ast.unparse(tree)
    if hasattr(part, "tolist") and not inspect.isclass(part):  # an array or a tensor
        return repr(part.tolist())
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, part)))
    if isinstance(part, str | bytes | int | float | slice | range | None):
        return repr(part)
    return getattr(part, "__name__", type(part).__name__)


def _is_installed(thing: Any) -> bool:
    """Whether a function, a class or an object comes from Python, a package, or coregate."""
    module = (
        getattr(thing, "__globals__", {}).get("__name__") if inspect.isfunction(thing) else None
    )
    module = module or getattr(thing, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_ours = module.partition(".")[0] in ("builtins", "coregate")
    return is_ours or "site-packages" in file or file.startswith(sysconfig.get_path("stdlib"))


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _bytecode(code: Any) -> list[Any]:
    constants = [_bytecode(x) if inspect.iscode(x) else repr(x) for x in code.co_consts]
    return [code.co_code, code.co_names, constants]
