"""A reproducible companion to the CoRe and IGATE prompt-tuning papers.

The names below are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_MODULES = {
    "CoReTrainer": "trainer",
    "InstanceGate": "models.gate",
    "OsgrMeter": "models.osgr",
    "SimilaritySampler": "models.sampling",
    "PromptClassifier": "classifier.prompt_classifier",
    "PromptEstimator": "own_data.estimator",
    "Settings": "classifier.settings",
    "Split": "data.splits",
    "Table": "tables",
    "Task": "data.tasks",
    "few_shot": "data.splits",
    "load_task": "data.tasks",
    "read_table": "tables",
    "register": "classifier.registry",
    "write_table": "tables.writing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"coregate.{_MODULES[name]}"), name)
    if find_spec(f"coregate.{name}"):  # such as coregate.data, after a bare `import coregate`
        return import_module(f"coregate.{name}")
    raise AttributeError(f"module 'coregate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
