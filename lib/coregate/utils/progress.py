"""Progress bars, and loading a model without the notices that would litter every notebook.

A bar is a widget in JupyterLab, and a line of text in a terminal or in papermill's log.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from tqdm import tqdm

# transformers patches its classes while it loads a model, so two loads must never overlap.
_LOADING = threading.RLock()
_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


class Progress:
    """One bar for many runs, which says which run of how many, and the time left."""

    def __init__(self, runs: int, *, visible: bool = True) -> None:
        self.runs = runs
        self._bar = bar(
            desc=f"{runs} to run",
            total=runs,
            bar_format=_LAYOUT,
            smoothing=0,
            miniters=0,
            mininterval=2,
            visible=visible,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:  # a widget that is closed short of its end stays on the page, in red
            self._bar.n = self.runs
        self._bar.close()

    def finished(self, runs: int, starting: str = "") -> None:
        """Say how many runs are over, and which one is `starting` now, if that is known."""
        self._bar.update(runs - self._bar.n)
        now = f"Run {runs + 1} of {self.runs}, {starting}"
        self._bar.set_description_str(
            now if starting else f"{runs} of {self.runs} runs done", False
        )
        if starting:
            self._bar.refresh()

    def advance(self, share: float) -> None:
        """Move on by a share of one run."""
        self._bar.update(min(share, self.runs - self._bar.n))


def is_interactive_notebook() -> bool:
    """Whether an editor sent the running cell: editors name it, and papermill does not."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return False
    return bool(shell.get_parent().get("metadata", {}).get("cellId"))


def bar(iterable: Any = None, *, visible: bool, **options: Any) -> tqdm:
    """A tqdm bar that goes away when it is done. TQDM_DISABLE=1 hides even a `visible` one."""
    if not visible:
        return tqdm(iterable, disable=True, **options)
    if not is_interactive_notebook():
        return tqdm(iterable, leave=False, **options)
    from tqdm.notebook import tqdm as widget  # it loads ipywidgets

    return widget(iterable, leave=False, **options)


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Silence transformers and the hub client, but for a download's bar. One thread at a time."""
    from huggingface_hub.utils import logging as hub_logging
    from transformers.utils import logging

    # Without it, a model that has no safetensors, such as GPT-J, is downloaded again as those.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _LOADING:
        levels = logging.get_verbosity(), hub_logging.get_verbosity()
        hook = logging.set_tqdm_hook(
            lambda bar, args, options: bar(*args, **options | {"disable": True})
        )
        logging.set_verbosity_error()
        hub_logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(levels[0])
            hub_logging.set_verbosity(levels[1])
            logging.set_tqdm_hook(hook)
