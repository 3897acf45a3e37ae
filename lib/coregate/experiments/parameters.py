"""Notebook parameters, converted or refused.

papermill's `-p` hands over lists and `false` as strings, and only warns about an unknown name.
"""

import ast
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from coregate.data.tasks import Task
from coregate.experiments.core import PROFILES
from coregate.runs import Executor, RunStore
from coregate.utils.checks import one_of, positive_number, whole_number
from coregate.utils.files import find, project_root, shipped

# Every notebook takes these. The first ones change its grid, and the others how that is reached.
GRID_PARAMETERS = ("seeds", "model", "overrides")
COMMON = (
    *GRID_PARAMETERS,
    *("profile", "data_dir", "runs_dir", "figures_dir", "retrain"),
    *("device", "executor", "workers", "slurm", "dry_run"),
)
OVERRIDABLE = ("epochs", "steps", "batch_size", "learning_rate", "max_length", "precision")


class Parameters:
    """A notebook's parameters, read from its `globals()`. `own` names those beyond `COMMON`."""

    def __init__(self, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> None:
        reject_unknown(namespace.get("In", ()), [*COMMON, *own])
        given = {key: namespace[key] for key in (*COMMON, *own) if namespace.get(key) is not None}
        self.given = given
        self.profile = one_of("profile", given.get("profile", "cpu"), PROFILES)
        self.seeds = as_seeds(given.get("seeds"))
        self.models = as_list("model", given.get("model"))
        on_splits = ("backbone_learning_rate", "eval_every") if "splits" in own else ()
        self.overrides = as_settings("overrides", given.get("overrides"), OVERRIDABLE + on_splits)
        self.retrain: bool | list[str]  # or the names of the arms to retrain
        try:
            self.retrain = as_bool("retrain", given.get("retrain", False))
        except ValueError:
            self.retrain = as_list("retrain", given["retrain"]) or []
        self.dry_run = as_bool("dry_run", given.get("dry_run", False))
        self.device = given.get("device", "auto")
        slurm = as_mapping("slurm", given.get("slurm")) or {}
        (workers,) = as_list("workers", given.get("workers"), int) or [None]
        self.executor = Executor(given.get("executor", "inline"), workers, slurm)

        self.data_dir, runs_dir, figures_dir = (
            as_folder(key, given.get(key)) for key in ("data_dir", "runs_dir", "figures_dir")
        )
        self.figures_dir = figures_dir or project_root() / "figures"
        ours = None if runs_dir else shipped() / "figures" / "runs"
        self.store = RunStore(runs_dir or project_root() / "figures" / "runs", ours)
        # Only the notebook's own grid tests the study's claims.
        self.is_default = not (self.retrain or any(map(given.get, (*GRID_PARAMETERS, *own))))

    def values(self, name: str, default: Iterable[Any], among: Any = str) -> list[Any]:
        """A list parameter, or else `default`. `among` is its items' type, or its choices."""
        return as_list(name, self.given.get(name), among) or list(default)

    @property
    def first_seed(self) -> int:
        """The seed for a notebook that trains just once."""
        return self.seeds[0] if isinstance(self.seeds, list) else 0


def reject_unknown(history: Sequence[str], known: Collection[str]) -> None:
    """Refuse a parameter that the notebook does not have. `history` is IPython's `In`."""
    injected = [cell for cell in history if cell.startswith("# Parameters\n")]  # papermill's cell
    for statement in ast.parse(injected[-1] if injected else "").body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            name = ast.unparse(statement).partition(" = ")[0]
            one_of("notebook parameter", name, known)


def as_list(name: str, value: Any, choices: Collection[str] | type = str) -> list[Any] | None:
    """A list of names among `choices`, or of `str`, `int` or `float`. None stays None.

    Takes a list, one item, "a,b" or "[a, b]". The list of `tasks` may also hold a `Task`.
    """
    if value is None:
        return None
    items: list[Any]
    if isinstance(value, str) and value.lstrip().startswith('["'):
        with suppress(ValueError):
            value = json.loads(value)  # so that an item may hold a comma
    if isinstance(value, str):
        inside = re.sub(r"^[\[(](.*)[\])]$", r"\1", value.strip(), flags=re.DOTALL)
        items = [item.strip(" '\"") for item in inside.split(",")]
        items = [item for item in items if item]
    else:
        items = list(value) if isinstance(value, list | tuple | range) else [value]
    converted = [_item(name, item, choices) for item in items]
    if not converted or len(set(converted)) < len(converted):
        raise ValueError(f"{name} must list at least one value, and each only once, not {value!r}.")
    return converted


def as_seeds(value: Any) -> int | list[int] | None:
    """A count of seeds, or a list that names them."""
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, int):
        return whole_number("The count of seeds (for seed 0 alone, write [0])", value)
    return as_list("seeds", value, int)


def as_bool(name: str, value: Any) -> bool:
    """True or False, also when spelled as text or as 1 and 0."""
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if str(value).lower() not in words:
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return words[str(value).lower()]


def as_text(name: str, value: Any) -> str | None:
    """One name or path. None stays None."""
    if value is None or (isinstance(value, str) and value):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise ValueError(
        f"{name} must be text, not {value!r}. papermill's -p makes a number of whatever looks like "
        "one, so give it with -r instead. In YAML, put quotes around it."
    )


def as_folder(name: str, value: Any) -> Path | None:
    """A folder, which need not exist yet. None stays None."""
    text = as_text(name, value)
    if text is None:
        return None
    path = Path(text).expanduser()
    file = next(filter(Path.is_file, (path, *path.parents)), None)
    if file:
        raise ValueError(f"{name} must be a folder, but {str(file)!r} is a file.")
    # Someone who works elsewhere and writes to "figures" does not mean the project's.
    elsewhere = name == "figures_dir" and not Path.cwd().is_relative_to(project_root())
    return path if elsewhere else find(path)


def as_mapping(name: str, value: Any) -> dict[Any, Any] | None:
    """A mapping, also from its JSON. None stays None."""
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping | None):
        raise ValueError(f'{name} must be a mapping, as {{"a": "b"}}, not {value!r}.')
    return None if value is None else dict(value)


def as_settings(name: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """Values for some of the `known` settings, from a mapping or its JSON."""
    try:
        settings = as_mapping(name, value) or {}
        for key, rate in settings.items():
            if str(key).endswith("learning_rate") and isinstance(rate, str):
                settings[key] = float(rate)  # YAML reads 1e-4 as text
    except ValueError:
        raise ValueError(
            f'{name} must map settings to values, as {{"epochs": 10}}, not {value!r}.'
        ) from None
    return {one_of(f"setting in {name}", key, known): settings[key] for key in settings}


def _item(name: str, item: Any, choices: Collection[str] | type) -> Any:
    if choices is int:
        number = int(item) if isinstance(item, str) and item.isdecimal() else item
        return whole_number(f"Each of {name}", number, minimum=0)
    if choices is float:
        with suppress(ValueError):
            item = float(item) if isinstance(item, str) else item
        return positive_number(f"Each of {name}", item)
    if name == "tasks" and isinstance(item, Task):
        return item
    if not isinstance(item, str):
        raise ValueError(f"{name} must list names, not {item!r}.")
    return item if isinstance(choices, type) else one_of(f"value in {name}", item, choices)
