"""What nbval's pass over a notebook gains: one worker, no benchmarks, and a check of its tables."""

import io
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pandas as pd
import pytest

NOTEBOOKS = Path(__file__).resolve().parent / "notebooks"
FIGURES = NOTEBOOKS.parent / "figures" / "cpu"


class CommittedTables(pytest.Item):
    """Follows a notebook's last cell: compares the tables it wrote, then puts its files back."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.committed = {path: path.read_bytes() for path in FIGURES.glob(f"{self.path.stem}*")}
        self.written = {path: path.stat().st_mtime_ns for path in self.committed}

    def runtest(self) -> None:
        tables = [path for path in self.committed if path.suffix == ".csv"]
        assert tables, "the notebook has no committed table"
        for path in tables:
            assert path.stat().st_mtime_ns != self.written[path], f"{path.name} was not rebuilt"
            # Its scores are freshly trained, and a test of its own holds them within a tolerance.
            if self.path.stem != "your_data":
                committed = pd.read_csv(io.BytesIO(self.committed[path]))
                pd.testing.assert_frame_equal(pd.read_csv(path), committed, atol=1e-3)

    def teardown(self) -> None:
        for path, content in self.committed.items():
            path.write_bytes(content)


def _is_notebook(node: pytest.Item | pytest.Collector) -> bool:
    return node.path.suffix == ".ipynb" and node.path.resolve().parent == NOTEBOOKS


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if _is_notebook(collector):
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
