"""How a notebook stops: with a line or two, where the reader is looking."""

import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

from IPython import get_ipython
from IPython.display import Javascript, display

from coregate.runs import SweepError
from coregate.utils.progress import is_interactive_notebook

_LIBRARY = Path(__file__).parents[1]
_REFUSALS = (ValueError, OSError, MemoryError, FloatingPointError, SweepError)
# It waits, since JupyterLab runs an output's script before it puts that output on the page.
_SCROLL_HERE = 'setTimeout(() => element.scrollIntoView({block: "end"}), 500)'


class _Finished(BaseException):
    """Ends Run All Cells. IPython would show a SystemExit as an error, whatever its handler."""


def shorten_errors() -> None:
    """Show an interrupt, or one of the library's refusals, without its traceback.

    An error that arises in the user's own code, or in another library, keeps its traceback.
    """
    if shell := get_ipython():
        shell.set_custom_exc((*_REFUSALS, KeyboardInterrupt, _Finished), _show)


def stop(message: str) -> NoReturn:
    """End the notebook here, as a success for papermill and without a red box in JupyterLab."""
    print(message)
    if is_interactive_notebook():
        raise _Finished
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's advice on SystemExit
    raise SystemExit(0)


def _show(shell: Any, kind: type, error: BaseException, trace: Any, **_: Any) -> None:
    raised_in = Path(traceback.extract_tb(trace)[-1].filename)
    if isinstance(error, KeyboardInterrupt):
        error = KeyboardInterrupt(
            "Stopped. What had finished is kept; run the cell again to go on."
        )
    if isinstance(error, _REFUSALS) and not raised_in.is_relative_to(_LIBRARY):
        shell.showtraceback((kind, error, trace))
    elif kind is not _Finished:
        shell.showtraceback((kind, error, None), exception_only=True)
    if is_interactive_notebook():  # Run All Cells has moved the view to the last cell
        display(Javascript(_SCROLL_HERE))
