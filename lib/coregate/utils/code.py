"""A digest of what a user's function or class computes, so that a stored result can be held to it.

It covers the code, and all functions and values of the user's that the code refers to. Comments,
layout and whatever is installed play no part.
"""

import argparse
import ast
import copy
import dis
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any


class Code:
    """The code of `target`, with the values that it refers to as they are at each `digest`.

    What the code changes by itself, such as a counter of calls or a log, counts as it was when this
    object was made. Otherwise every call would make it another function.

    Stored digests of registered entries take a global for referred to if its name occurs at all,
    even as an attribute. With `only_loaded`, the code must load it.
    """

    def __init__(self, target: Any, *, only_loaded: bool = False) -> None:
        self.target, self.only_loaded = target, only_loaded
        self._changed: set[tuple[str, Any]] = set()
        self._first_values: dict[tuple[int, Any], Any] = {}
        self._logs: set[int] = set()
        self._kept: list[Any] = []  # whatever is known by its id, which must stay its own
        parts = list(self._parts(target, set(), True))
        nodes = [node for part in parts for node in ast.walk(_tree_of(part) or ast.Pass())]
        self._changed = {change for node in nodes for change in _changed_by(node)}
        # A list or dict that starts empty is a log or a cache, unless the code fills none at all.
        self._empty = [x for x in parts if isinstance(x, list | dict | set) and not x]
        self._fills = not nodes or any(map(_may_fill, nodes))
        self._logs = set(map(id, self._empty))
        self.digest()  # which takes the first values

    def digest(self, *, deep: bool = True) -> str:
        """Unless it is `deep`, it is that of saved-model format 3, which left out a user's modules,
        a class's private attributes, and what a library's objects hold."""
        logs = {id(x) for x in self._empty if self._fills or not x or not deep}
        texts = map(_text_of, self._parts(self.target, logs, deep))
        return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]

    def _parts(self, thing: Any, seen: set[int], deep: bool) -> Iterator[Any]:
        """`thing` and all that it refers to, as far as an installed library."""
        if id(thing) not in seen:
            yield thing
            for part in self._inside(thing, deep):
                yield from self._parts(part, seen | {id(thing)}, deep)

    def _inside(self, thing: Any, deep: bool) -> list[Any]:
        if isinstance(thing, list | tuple):
            return list(thing)
        if isinstance(thing, dict):
            pairs = zip(thing, self._values(thing, thing), strict=True)
            return [part for pair in pairs for part in pair]
        if isinstance(thing, partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
            return [thing.__func__, getattr(thing, "__self__", None)]
        if isinstance(thing, property):
            return [thing.fget]
        if inspect.ismodule(thing):  # its attributes are those that a function names
            return [None]
        if hasattr(thing, "state_dict") and not inspect.isclass(thing):  # a torch module
            options = {name: x for name, x in vars(thing).items() if not name.startswith("_")}
            options = dict(zip(options, self._values(thing, options), strict=True))
            return [type(thing), options, thing.state_dict()]
        if is_installed(thing):  # which may wrap a user's function, as torch.no_grad does
            return [getattr(thing, "__wrapped__", None), *(_held_by(thing) if deep else [])]
        if inspect.isfunction(thing):
            return self._inside_function(thing, deep)
        if inspect.isclass(thing):
            hidden = ("__", "_abc_") if deep else "_"
            own = {n: x for n, x in vars(thing).items() if callable(x) or not n.startswith(hidden)}
            return [*thing.__bases__, *self._values(thing, own)]
        return [type(thing), getattr(thing, "__dict__", None)]

    def _inside_function(self, function: Any, deep: bool) -> list[Any]:
        code, names = function.__code__, sorted(_names_in(function.__code__))
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                variables[name] = cell.cell_contents
        for name in sorted(_loaded_by(code)) if self.only_loaded else names:
            if name in function.__globals__:
                variables[name] = function.__globals__[name]
        inside = [function.__defaults__, function.__kwdefaults__]
        inside += self._values(function, variables, "variable")
        if not deep:
            return inside
        # Of a user's modules, it refers to those attributes whose names occur in its code.
        modules = list(filter(_is_own_module, [*variables.values(), *_imported_by(function)]))
        for module in modules:  # which grows by the modules within them
            used = {name: vars(module)[name] for name in names if name in vars(module)}
            inside += self._values(module, used)
            modules += [x for x in used.values() if _is_own_module(x) and x not in modules]
        return inside

    def _values(self, owner: Any, named: Mapping[Any, Any], kind: str = "member") -> list[Any]:
        """The values of `named`, with the first value of any that the code changes."""
        values = []
        for name, value in named.items():
            key = id(owner), name
            is_state = not (callable(value) or inspect.ismodule(value) or id(value) in self._logs)
            if (kind, name) in self._changed and is_state and key not in self._first_values:
                self._first_values[key] = copy.deepcopy(value)
                self._kept.append(owner)
            values.append(self._first_values.get(key, value))
        return values


def _held_by(thing: Any) -> list[Any]:
    """The content of a library's object that is plain data, such as a LoraConfig or a DataFrame."""
    if inspect.isclass(thing):
        return []
    is_printed_whole = getattr(getattr(thing, "__dataclass_params__", None), "repr", False)
    if is_printed_whole or isinstance(thing, SimpleNamespace | argparse.Namespace):
        return [getattr(thing, "__dict__", None)]
    return [thing.to_csv()] if hasattr(type(thing), "to_numpy") and hasattr(thing, "to_csv") else []


def _changed_by(node: ast.AST) -> list[tuple[str, str]]:
    """The variables, or else the attributes and keys, that it rebinds, adds to or appends to."""
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            return [("variable", name) for name in names]
        case ast.AugAssign(ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name)))):
            return [("member", name)]
        case ast.AugAssign(ast.Subscript(held)) | ast.Attribute(held, "append"):
            if isinstance(held, ast.Name):
                return [("variable", held.id)]
            return [("member", held.attr)] if isinstance(held, ast.Attribute) else []
    return []


def _may_fill(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    adders = ("append", "extend", "insert", "add", "update", "setdefault")
    return is_store or isinstance(node, ast.AugAssign) or getattr(node, "attr", None) in adders


def _imported_by(function: Any) -> Iterator[Any]:
    """The user's modules that a function imports when it is called. No library is loaded for it."""
    for node in ast.walk(_tree_of(function) or ast.Pass()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = getattr(node, "module", None) or alias.name
                package = name.partition(".")[0]
                with suppress(ImportError, ValueError):
                    found = importlib.util.find_spec(package)
                    if found and not _is_library(package, found.origin or ""):
                        yield importlib.__import__(name, fromlist=[alias.name])


def _tree_of(part: Any) -> ast.Module | None:
    """A user's function as syntax. It has none if it was typed at a prompt, is a lambda within a
    statement, or comes from a file that was edited after it was imported."""
    if inspect.isfunction(part) and not is_installed(part):
        code, file = part.__code__, Path(part.__code__.co_filename)
        with suppress(OSError, SyntaxError):
            if not file.is_file() or code in _all_code(_compiled(file.read_bytes())):
                return ast.parse(textwrap.dedent(inspect.getsource(code)))
    return None


@cache
def _compiled(source: bytes) -> CodeType:
    return compile(source, "", "exec", dont_inherit=True)


def _text_of(part: Any) -> str:
    """What is particular to one part."""
    tree = _tree_of(part)
    if tree:
        for node in tree.body:
            vars(node).update(decorator_list=[])
        return ast.unparse(tree)
    if inspect.isfunction(part) and not is_installed(part):
        return repr(_bytecode(part.__code__))
    if hasattr(part, "tolist") and not inspect.isclass(part):  # an array or a tensor
        return repr(part.tolist())
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, part)))
    if isinstance(part, str | bytes | int | float | slice | range | None):
        return repr(part)
    return getattr(part, "__name__", type(part).__name__)


def is_installed(thing: Any) -> bool:
    """Whether a function, a class or an object comes from Python, a package, or coregate."""
    module = getattr(thing, "__module__", None) or "builtins"
    if inspect.isfunction(thing):  # a decorator's wrapper claims the module of what it wraps
        module = thing.__globals__.get("__name__", "__main__")
    return _is_library(module, getattr(sys.modules.get(module), "__file__", None) or "")


def _is_own_module(thing: Any) -> bool:
    if not inspect.ismodule(thing):
        return False
    package = sys.modules.get(thing.__name__.partition(".")[0], thing)
    return not _is_library(package.__name__, getattr(package, "__file__", None) or "")


def _is_library(module: str, file: str) -> bool:
    is_built_in = module in sys.builtin_module_names or file == "frozen"
    is_in_python = "site-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return module.partition(".")[0] == "coregate" or is_built_in or is_in_python


def _all_code(code: CodeType) -> list[CodeType]:
    return [
        code,
        *(x for inner in filter(inspect.iscode, code.co_consts) for x in _all_code(inner)),
    ]


def _names_in(code: CodeType) -> set[str]:
    return {name for own in _all_code(code) for name in own.co_names}


def _loaded_by(code: CodeType) -> set[str]:
    steps = (step for own in _all_code(code) for step in dis.get_instructions(own))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _bytecode(code: Any) -> list[Any]:
    constants = [_bytecode(x) if inspect.iscode(x) else repr(x) for x in code.co_consts]
    return [code.co_code, code.co_names, constants]
