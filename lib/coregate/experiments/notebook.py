"""A notebook's kernel: which code it has run, how it shows figures, and how it stops."""

import json
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import matplotlib
from IPython import get_ipython
from IPython.display import Javascript, display

from coregate.runs import SweepError
from coregate.utils.files import shipped
from coregate.utils.progress import is_interactive_notebook

_LIBRARY = Path(__file__).parents[1]
_REFUSALS = (ValueError, OSError, MemoryError, FloatingPointError, SweepError)
# It waits, since JupyterLab runs an output's script before it puts that output on the page.
_SCROLL_HERE = 'setTimeout(() => element.scrollIntoView({block: "end"}), 500)'


class _Finished(BaseException):
    """Ends Run All Cells. IPython would show a SystemExit as an error, whatever its handler."""


def is_edited(name: str, history: Sequence[str]) -> bool:
    """Whether the kernel has run code that our notebook `name` lacks, apart from its parameters.

    `history` is IPython's `In`. A name that we do not use has no code to differ from.
    """
    path = shipped() / "notebooks" / f"{name}.ipynb"
    if not path.is_file():
        return False
    ours = {"".join(cell["source"]).strip() for cell in json.loads(path.read_bytes())["cells"]}
    code = {
        cell.strip() for cell in history if not cell.startswith(("# Parameters\n", "profile ="))
    }
    return bool(code - ours - {""})


def show_figures() -> None:
    """Put figures into the notebook, even if MPLBACKEND names a backend for files."""
    shell = get_ipython()
    if hasattr(shell, "kernel") and matplotlib.get_backend().lower() in ("agg", "pdf", "svg", "ps"):
        shell.run_line_magic("matplotlib", "inline")


class ShortErrors:
    """Shows an interrupt, or one of the library's refusals, without its traceback.

    An error that arises in the user's own code, or in another library, keeps its traceback.
    """

    def __init__(self) -> None:
        self.has_result = False  # whether the notebook has shown and saved its result
        shell = get_ipython()
        if shell:
            handled = (*_REFUSALS, KeyboardInterrupt, _Finished)
            shell.set_custom_exc(handled, lambda *details, **_: self._show(*details))

    def _show(self, shell: Any, kind: type, error: BaseException, trace: Any) -> None:
        is_ours = Path(traceback.extract_tb(trace)[-1].filename).is_relative_to(_LIBRARY)
        if isinstance(error, KeyboardInterrupt):
            error = KeyboardInterrupt(
                "Stopped. What had finished is kept; run the cell again to go on."
            )
        elif self.has_result and _comes_from_the_hub(error):
            kind, is_ours = OSError, True
            error = OSError(
                "The result above is complete, and its files are written. Only this live example "
                f"needs a model, which could not be downloaded. {error}"
            )
        if isinstance(error, _REFUSALS) and not is_ours:
            shell.showtraceback((kind, error, trace))
        elif kind is not _Finished:
            shell.showtraceback((kind, error, None), exception_only=True)
        if is_interactive_notebook():  # Run All Cells has moved the view to the last cell
            display(Javascript(_SCROLL_HERE))


def _comes_from_the_hub(error: BaseException | None) -> bool:
    while error and not type(error).__module__.startswith("huggingface_hub"):
        error = error.__cause__ or error.__context__
    return error is not None


def stop(message: str) -> NoReturn:
    """End the notebook here, as a success for papermill and without a red box in JupyterLab."""
    print(message)
    if is_interactive_notebook():
        raise _Finished
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's advice on SystemExit
    raise SystemExit(0)
