"""Modules that have moved since a release stay importable under their released names."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_ENGINE = ("attention", "budget", "causal", "forward", "masked", "network", "packing", "rotary")
MOVED = {f"coregate.models.{name}": f"coregate.engine.{name}" for name in _ENGINE} | {
    "coregate.models.objectives": "coregate.models.losses",
    "coregate.runs.inline": "coregate.executors.inline",
    "coregate.runs.workers": "coregate.executors.workers",
    "coregate.training.resume": "coregate.training.checkpoint",
}


class _Redirect:
    """An import hook that answers an old name with the very module of the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def keep_importable() -> None:
    """Install the hook. It is asked last, and answers only for the names above."""
    sys.meta_path.append(_Redirect())
