"""Each notebook under papermill, and the means by which nbval can fail."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

from coregate.experiments.experiment import COMMON
from coregate.runs import RunStore

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# For each notebook that trains: the runs of its quick grid, and of its paper grid.
GRIDS = {
    "table1_main": (12, 948),
    "table4_similarity": (10, 150),
    "igate_table2_main": (6, 2270),
    "igate_table4_ablation": (5, 75),
    "igate_figure2_gate_weights": (1, 30),
    "igate_figure3_cosine": (1, 30),
}
WITHOUT_RUNS = {"igate_figure1_method", "igate_table5_datasets"}

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def execute(notebook, folder, **parameters):
    """Run papermill's command from `folder`, with no benchmarks within reach."""
    parameters = {"runs_dir": "runs", "figures_dir": "figures", "data_dir": "absent"} | parameters
    options = [word for pair in parameters.items() for word in ("-p", *pair) if pair[1]]
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", *options]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    errors = [f"{o.ename}: {o.evalue}" for o in outputs if o.output_type == "error"]
    assert bool(result.returncode) == bool(errors), result.stderr
    return printed, errors


@each_notebook
def test_quick_trains_every_arm_from_an_empty_store(notebook, tmp_path):
    printed, errors = execute(notebook, tmp_path, profile="quick", retrain="false")
    assert not errors
    stem = tmp_path / "figures" / "quick" / notebook.stem
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert stem.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    table = pd.read_csv(stem.with_suffix(".csv"))
    assert len(table)
    if notebook.stem in WITHOUT_RUNS:
        return

    # A search's trials score one test row, and appear in no table.
    runs = [record for record in RunStore(tmp_path / "runs") if len(record.labels) > 1]
    assert len(runs) == GRIDS[notebook.stem][0]
    assert f"0 recorded, {len(runs)} to run" in printed
    assert "the scores mean nothing more" in printed
    if "method" in table:
        table = table[~table["method"].str.contains("Majority|best")]
    if "table" in notebook.stem:
        recorded = np.mean([run.metrics["accuracy"] for run in runs])
        assert table["accuracy"].mean() == pytest.approx(recorded, abs=1e-3)


@each_notebook
def test_the_default_rebuilds_the_committed_tables_without_data(notebook, tmp_path):
    printed, errors = execute(notebook, tmp_path, runs_dir=None)
    assert not errors
    assert set(re.findall(r"(\d+) to run", printed)) <= {"0"}
    committed = sorted((ROOT / "figures" / "cpu").glob(f"{notebook.stem}*.csv"))
    assert committed
    for path in committed:
        rebuilt = pd.read_csv(tmp_path / "figures" / "cpu" / path.name)
        pd.testing.assert_frame_equal(rebuilt, pd.read_csv(path), atol=1e-3)


@pytest.mark.parametrize("name", GRIDS)
def test_paper_states_its_cost_and_then_asks_for_the_data(name, tmp_path):
    printed, (error,) = execute(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, profile="paper")
    assert re.search(rf"{GRIDS[name][1]:,} runs to train.* GPU hours", printed)
    assert re.match(r"ValueError: Cannot load (cb|mrpc).*COREGATE_DATA", error)


@pytest.mark.parametrize("name", ["table1_main", "igate_figure2_gate_weights"])
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"profle": "quick"}, "Unknown notebook parameter 'profle'.*Did you mean 'profile'"),
        ({"tasks": "rte,wsd"}, "Unknown task 'wsd'"),
    ],
    ids=["parameter", "task"],
)
def test_a_typo_stops_the_notebook_in_its_setup(name, tmp_path, parameters, message):
    printed, (error,) = execute(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, **parameters)
    assert re.match(f"ValueError: {message}", error)
    assert not printed


@each_notebook
def test_papermill_recognizes_every_parameter(notebook):
    (cell,) = [c for c in nbformat.read(notebook, 4).cells if c.metadata.get("tags")]
    assigned = re.findall(r"^(\w+) =", cell.source, re.MULTILINE)
    assert list(papermill.inspect_notebook(str(notebook))) == assigned
    assert set(COMMON) <= set(assigned)
    assert f'Experiment.start("{notebook.stem}", globals()' in "".join(
        cell.source for cell in nbformat.read(notebook, 4).cells
    )


@each_notebook
def test_nbval_has_every_stored_output_to_compare(notebook):
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("nbval" in str(cell.metadata) + cell.source.lower() for cell in cells)


def test_nbval_fails_when_a_stored_score_is_altered(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "table1_main.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    altered = [cell.id for cell in code].index("accuracy")
    data = code[altered].outputs[0].data
    score = re.search(r"\d+\.\d\d(?= \[)", data["text/plain"]).group()
    for form in data:
        data[form] = data[form].replace(score, f"{float(score) + 0.01:.2f}", 1)
    notebook.cells = code[: altered + 1]
    nbformat.write(notebook, tmp_path / "altered.ipynb")

    command = [sys.executable, "-m", "pytest", "--nbval", "-c", "pyproject.toml", "-rf"]
    command += ["-p", "no:cacheprovider", os.fspath(tmp_path / "altered.ipynb")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"1 failed, {altered} passed" in result.stdout
    assert re.search(rf"FAILED .*Cell {altered}\b", result.stdout)
