"""What nbval's pass over a notebook gains: one worker, no benchmarks, and a check of its tables."""

import json
import os
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pandas as pd
import pytest

NOTEBOOKS = Path(__file__).resolve().parent / "notebooks"
WRITTEN, PUBLISHED = (NOTEBOOKS.parent / "figures" / name for name in ("cpu", "published"))
# Their scores are freshly trained, and so differ a little between processors.
FRESH = {"00_start_here", "extending", "your_data", "your_experiment"}
FRESH_TOLERANCE = 12  # points of accuracy
# A model's first download would add a progress bar to a cell's output.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


class CommittedTables(pytest.Item):
    """Follows a notebook's last cell, and compares what it wrote with the tracked copies."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.collected = time.time()

    def runtest(self) -> None:
        tables = list(PUBLISHED.glob(f"{self.path.stem}*.csv"))
        for path in PUBLISHED.glob(f"{self.path.stem}_claims.json"):
            found, committed = (
                [(claim["question"], claim["verdict"]) for claim in json.loads(file.read_bytes())]
                for file in (WRITTEN / path.name, path)
            )
            assert found == committed or self.path.stem in FRESH
        for path in tables:
            written = WRITTEN / path.name
            assert written.stat().st_mtime > self.collected, f"{path.name} was not rebuilt"
            found, committed = pd.read_csv(written), pd.read_csv(path)
            if self.path.stem in FRESH:
                assert (found.shape, list(found)) == (committed.shape, list(committed))
                scores = [table.filter(regex="accuracy$") for table in (found, committed)]
                pd.testing.assert_frame_equal(*scores, atol=FRESH_TOLERANCE, check_dtype=False)
            else:
                pd.testing.assert_frame_equal(found, committed, atol=1e-3)


def _is_notebook(node: pytest.Item | pytest.Collector) -> bool:
    return node.path.suffix == ".ipynb" and node.path.resolve().parent == NOTEBOOKS


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    # A reader's own notebook has no tracked copies. A test makes sure that each of ours has.
    if _is_notebook(collector) and (PUBLISHED / f"{collector.path.stem}.csv").exists():
        report.result.append(CommittedTables.from_parent(collector, name="Tables"))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Under pytest-xdist, all cells of a notebook must go to the worker that holds its kernel."""
    for item in filter(_is_notebook, items):
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    """A kernel starts with no benchmarks within reach, since the records must be enough."""
    with pytest.MonkeyPatch.context() as patch:
        if _is_notebook(item):
            patch.setenv("COREGATE_DATA", "absent")
        return (yield)
