"""A digest of what a user's function or class computes, so that a stored result can be held to it.

It covers the code, and all functions and values of the user's that the code refers to. Comments,
layout and whatever is installed play no part.
"""

import ast
import copy
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any


class Code:
    """The code of `target`, with the values that it refers to as they are at each `digest`.

    What the code changes by itself, such as a counter of calls or a log, counts as it was when this
    object was made. Otherwise every call would make it another function.
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        self._changed_names: set[str] = set()
        self._first_values: dict[tuple[int, str], Any] = {}
        self._logs: set[int] = set()
        self._kept: list[Any] = []  # whatever is known by its id, which must stay its own
        parts = list(self._parts(target, set(), True))
        for part in parts:
            self._changed_names |= _names_changed_by(part)
        # Lists and dicts that start empty are logs and caches, however they are filled.
        self._kept += [x for x in parts if isinstance(x, list | dict | set) and not x]
        self._logs = set(map(id, self._kept))
        self.digest()  # which takes the first values

    def digest(self, *, into_modules: bool = True) -> str:
        """Without `into_modules`, `helper.scale` is only a name, as in saved models of format 3."""
        texts = map(_text_of, self._parts(self.target, self._logs, into_modules))
        return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]

    def _parts(self, thing: Any, seen: set[int], into_modules: bool) -> Iterator[Any]:
        """`thing` and all that it refers to, as far as an installed library."""
        if id(thing) not in seen:
            yield thing
            for part in self._inside(thing, into_modules):
                yield from self._parts(part, seen | {id(thing)}, into_modules)

    def _inside(self, thing: Any, into_modules: bool) -> list[Any]:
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
        if inspect.ismodule(thing):
            return []
        if hasattr(thing, "state_dict") and not inspect.isclass(thing):  # a torch module
            options = {name: x for name, x in vars(thing).items() if not name.startswith("_")}
            options = dict(zip(options, self._values(thing, options), strict=True))
            return [type(thing), options, thing.state_dict()]
        if is_installed(thing):
            return [getattr(thing, "__wrapped__", None)]  # as under torch.no_grad
        if inspect.isfunction(thing):
            return self._inside_function(thing, into_modules)
        if inspect.isclass(thing):
            own = {n: x for n, x in vars(thing).items() if callable(x) or not n.startswith("_")}
            return [*thing.__bases__, *self._values(thing, own)]
        return [type(thing), getattr(thing, "__dict__", None)]

    def _inside_function(self, function: Any, into_modules: bool) -> list[Any]:
        code, names = function.__code__, sorted(_names_in(function.__code__))
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        variables = dict(zip(code.co_freevars, cells, strict=True))
        variables |= {
            name: function.__globals__[name] for name in names if name in function.__globals__
        }
        inside = [
            function.__defaults__,
            function.__kwdefaults__,
            *self._values(function, variables),
        ]
        if not into_modules:
            return inside
        # Of a user's modules, it refers to those attributes whose names occur in its code.
        modules = list(filter(_is_own_module, [*variables.values(), *_imported_by(function)]))
        for module in modules:  # which grows by the modules within them
            used = {name: vars(module)[name] for name in names if name in vars(module)}
            inside += self._values(module, used)
            modules += [x for x in used.values() if _is_own_module(x) and x not in modules]
        return inside

    def _values(self, owner: Any, named: Mapping[Any, Any]) -> list[Any]:
        """The values of `named`, with the first value of any that the code changes."""
        values = []
        for name, value in named.items():
            key, is_state = (id(owner), name), not callable(value) and id(value) not in self._logs
            if name in self._changed_names and is_state and key not in self._first_values:
                self._first_values[key] = copy.deepcopy(value)
                self._kept.append(owner)
            values.append(self._first_values.get(key, value))
        return values


def _names_changed_by(part: Any) -> set[str]:
    """The variables, attributes and keys that a function rebinds, adds to or appends to."""
    names = set()
    for node in ast.walk(_tree_of(part) or ast.Pass()):
        match node:
            case ast.Global() | ast.Nonlocal():
                names.update(node.names)
            case (
                ast.AugAssign(target=ast.Attribute(attr=name))
                | ast.AugAssign(target=ast.Subscript(slice=ast.Constant(str(name))))
                | ast.AugAssign(
                    target=ast.Subscript(value=ast.Name(name) | ast.Attribute(attr=name))
                )
                | ast.Attribute(value=ast.Name(name) | ast.Attribute(attr=name), attr="append")
            ):
                names.add(name)
    return names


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
    """A user's function as syntax. One typed at a prompt, or a lambda in a statement, has none."""
    if inspect.isfunction(part) and not is_installed(part):
        with suppress(OSError, SyntaxError):
            return ast.parse(textwrap.dedent(inspect.getsource(part.__code__)))
    return None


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


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _bytecode(code: Any) -> list[Any]:
    constants = [_bytecode(x) if inspect.iscode(x) else repr(x) for x in code.co_consts]
    return [code.co_code, code.co_names, constants]
