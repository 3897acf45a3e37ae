"""A reproducible companion to the CoRe and IGATE prompt-tuning papers.

The names below are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from coregate import moved

if TYPE_CHECKING:
    from coregate.classifier import PromptClassifier
    from coregate.data.fewshot import Split, few_shot
    from coregate.data.tasks import Task, load_task
    from coregate.estimator import PromptEstimator
    from coregate.export.tables import write_table
    from coregate.readers.tables import Table, read_table
    from coregate.registry import register
    from coregate.settings import Settings

_MODULES = {
    "PromptClassifier": "classifier",
    "PromptEstimator": "estimator",
    "Settings": "settings",
    "Split": "data.fewshot",
    "Table": "readers.tables",
    "Task": "data.tasks",
    "few_shot": "data.fewshot",
    "load_task": "data.tasks",
    "read_table": "readers.tables",
    "register": "registry",
    "write_table": "export.tables",
}

__all__ = [
    "PromptClassifier",
    "PromptEstimator",
    "Settings",
    "Split",
    "Table",
    "Task",
    "few_shot",
    "load_task",
    "read_table",
    "register",
    "write_table",
]

moved.keep_importable()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"coregate.{_MODULES[name]}"), name)
    if find_spec(f"coregate.{name}"):  # such as coregate.data, after a bare `import coregate`
        return import_module(f"coregate.{name}")
    raise AttributeError(f"module 'coregate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
