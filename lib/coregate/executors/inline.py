"""Doing a sweep's jobs in this process."""

import time
import traceback
from contextlib import closing
from itertools import filterfalse
from typing import TYPE_CHECKING

import torch

from coregate.progress import Progress

if TYPE_CHECKING:
    from coregate.runs.sweep import Sweep

_PAUSE = 0.5  # seconds between two looks at what another sweep is doing


def run_inline(sweep: "Sweep", device: torch.device, progress: Progress) -> None:
    """Do every job that no other sweep does, and wait for those that one does.

    A failure does not stop the others. The first is raised at the end, with a note of each.
    """
    failures: dict[str, Exception] = {}

    def over() -> int:
        return len(sweep.jobs) - len(sweep.unfinished(failures))

    def do_what_is_free() -> None:
        with closing(sweep.take(sweep.unfinished(failures))) as ours:
            for name in filterfalse(failures.__contains__, ours):
                progress.finished(over(), starting=sweep.jobs[name].name)
                try:
                    sweep.make(name, device, progress.advance)
                except Exception as error:
                    print(f"{name} failed: {type(error).__name__}: {error}")
                    failures[name] = _without_frames(error)
                    failures.update(dict.fromkeys(sweep.failing_with(name, error), error))

    do_what_is_free()
    if others := sweep.unfinished(failures):
        print(f"Waiting for {len(others)} that another sweep has in hand.")
    while sweep.unfinished(failures):
        time.sleep(_PAUSE)
        do_what_is_free()
    progress.finished(over())

    if failures:
        first = next(iter(failures.values()))
        first.add_note(f"{len(failures)} of {len(sweep.jobs)} failed; the others are recorded.")
        for name, error in failures.items():
            first.add_note(f"{name}: {type(error).__name__}: {error}")
        raise first


def _without_frames(error: Exception) -> Exception:
    """A traceback's variables would keep the failed run's model in memory."""
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error
