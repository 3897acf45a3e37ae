"""Doing a sweep's work in this process."""

import time
import traceback

import torch
from tqdm import tqdm

from coregate.runs.work import Item, Work

_PAUSE = 0.5  # seconds between two looks at what another sweep is doing


def work_inline(work: Work, device: torch.device, bar: tqdm) -> None:
    """Do every item that no other sweep does, and wait for those that one does.

    A failure does not stop the others. The first is raised at the end, with a note of each.
    """
    failures: dict[str, Exception] = {}

    def show_progress() -> None:
        bar.update(len(work.items) - len(work.unfinished(failures)) - bar.n)

    def handle(item: Item) -> None:
        try:
            work.do(item, device, lambda share: bar.update(min(share, len(work.items) - bar.n)))
        except Exception as error:
            bar.write(f"{item.record.stem} failed: {type(error).__name__}: {error}")
            failures[item.record.stem] = _without_frames(error)
        show_progress()

    work.go_through(work.items, handle)
    if others := work.unfinished(failures):
        bar.write(f"Waiting for {len(others)} that another sweep has in hand.")
    while others := work.unfinished(failures):
        time.sleep(_PAUSE)
        work.go_through(others, handle)
    show_progress()

    if failures:
        first = next(iter(failures.values()))
        first.add_note(f"{len(failures)} of {len(work.items)} failed; the others are recorded.")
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
