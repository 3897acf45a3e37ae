"""Copies of a module that share its weights, for what only one call should change.

Hooks and `eval()` would change the module itself, under any other thread that is using it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def wrapped(root: M, wrappers: Mapping[str, Callable[..., Any]]) -> M:
    """`root`, in which each named submodule calls `wrapper(its own forward, *arguments)`."""
    view = _shallow(root)
    for name, wrapper in wrappers.items():
        module: Any = view
        for part in name.split("."):
            parent, module = module, _shallow(module._modules[part])
            parent._modules[part] = module
        module.forward = partial(wrapper, root.get_submodule(name).forward)
    return view


def without_dropout(module: M) -> M:
    """`module` in evaluation mode: itself, if it is in that mode already."""
    children = {name: without_dropout(child) for name, child in module.named_children()}
    if not module.training and all(child is module._modules[n] for n, child in children.items()):
        return module
    view = _shallow(module)
    view.training = False
    view._modules.update(children)
    return view


def name_of(root: nn.Module, wanted: nn.Module) -> str:
    """The dotted name under which `root` holds a submodule."""
    return next(name for name, module in root.named_modules() if module is wanted)


def _shallow(module: M) -> M:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=dict(module._modules))
    return copy
