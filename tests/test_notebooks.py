"""Each notebook under papermill, and the means by which nbval can fail."""

import json
import os
import re
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

from coregate import PromptClassifier, read_table
from coregate.experiments.experiment import COMMON, EXECUTION
from coregate.runs import RunStore
from support import ROOT, execute

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
YOUR_DATA = ROOT / "notebooks" / "your_data.ipynb"
# For each notebook that trains: the runs of its quick grid.
GRIDS = {
    "table1_main": 12,
    "table4_similarity": 10,
    "table2_ablation": 8,
    "table3_osgr": 2,
    "figure2_sequence_size": 8,
    "figure3_few_shot": 2,
    "table6_learning_rates": 12,
    "appendix_a_objective": 1,
    "igate_table2_main": 6,
    "igate_table1_patterns": 5,
    "igate_table3_nli": 4,
    "igate_figure4_prompt_length": 4,
    "igate_table4_ablation": 5,
    "igate_figure2_gate_weights": 1,
    "igate_figure3_cosine": 1,
    "beyond_gate_controls": 4,
    "beyond_rope_prefix": 4,
    "beyond_core_with_gate": 4,
    "scorecard": 6,
}
WITHOUT_RUNS = {"figure1_method", "igate_figure1_method", "igate_table5_datasets"}
WITHOUT_RUNS |= {"speed", "your_data"}
# These send functions of their own to the workers.
ON_WORKERS = {"table4_similarity", "figure3_few_shot", "igate_table5_datasets"}

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_quick_trains_every_arm_from_an_empty_store(notebook, tmp_path):
    executor = "local" if notebook.stem in ON_WORKERS else "inline"
    options = {"profile": "quick", "retrain": "false", "executor": executor}
    printed, errors = execute(notebook, tmp_path, **options)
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
    assert len(runs) == GRIDS[notebook.stem]
    assert f"0 recorded, {len(runs)} to run" in printed
    assert "the scores mean nothing more" in printed
    if "method" in table:
        table = table[~table["method"].str.contains("Majority|best")]
    if "accuracy" in table:
        recorded = np.mean([run.metrics["accuracy"] for run in runs])
        assert table["accuracy"].mean() == pytest.approx(recorded, abs=1e-3)


@pytest.mark.parametrize(
    "notebook", [n for n in NOTEBOOKS if n != YOUR_DATA], ids=lambda path: path.stem
)
def test_the_default_trains_nothing(notebook):
    """nbval compares these stored outputs with a fresh execution's."""
    cells = nbformat.read(notebook, 4).cells
    printed = "".join(o.get("text", "") for cell in cells for o in cell.get("outputs", []))
    to_run = set(re.findall(r"(\d+) to run", printed))
    assert to_run <= {"0"}
    assert to_run or notebook.stem in {*WITHOUT_RUNS, "scorecard"}


def test_your_data_learns_its_sample_as_stored(tmp_path):
    assert not execute(YOUR_DATA, tmp_path, seeds="1")[1]
    found, stored = (
        pd.read_csv(root / "figures/cpu/your_data.csv", index_col="arm")
        for root in (tmp_path, ROOT)
    )
    for arm in ("P-tuning", "CoRe"):
        first_seed = json.loads(stored.loc[arm, "test_accuracy_by_seed"])[0]
        assert found.loc[arm, "test_accuracy"] == pytest.approx(first_seed, abs=9)  # two test rows
    assert found.loc["P-tuning", "test_accuracy"] > 2 * found.loc["majority class", "test_accuracy"]


def test_your_data_takes_a_users_files_and_keeps_their_text_as_text(tmp_path):
    labels = ["NA", "$\\oops$", "=<b>"]
    lines = [
        f"{i};<mask> <|endoftext|> {{x}} <script>é {i};a reply {i};{labels[i % 3]}"
        for i in range(15)
    ]
    content = "\r\n".join(
        ["My export", "", "Id; Question ;answer;LABEL", *lines, "15;no label;here;"]
    )
    (tmp_path / "mine.csv").write_bytes(content.encode("cp1252"))
    new = [
        {"question": "=1+1", "Answer": "b", "prediction": "01"},
        {"question": "c", "Answer": "d", "prediction": "x"},
    ]
    pd.DataFrame(new).to_csv(tmp_path / "new.csv.gz", index=False)

    options = {"file": "mine.csv", "predict_file": "new.csv.gz", "output_dir": "out", "seeds": "1"}
    printed, errors = execute(YOUR_DATA, tmp_path, profile="quick", method="igate", **options)
    assert not errors
    assert "['Question', 'answer'], and the labels in 'LABEL'" in printed
    assert "lack of a text or a label: 1 of 16 rows" in printed
    outputs = [
        o for c in nbformat.read(tmp_path / "out.ipynb", 4).cells for o in c.get("outputs", [])
    ]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "&lt;script&gt;é" in html and "<script>" not in html and "=<b>" not in html

    written = read_table(tmp_path / "out" / "new_predictions.csv")
    assert [(row["question"], row["prediction"]) for row in written] == [
        ("'=1+1", "01"),
        ("c", "x"),
    ]
    expected = PromptClassifier.load(tmp_path / "out" / "model").predict(new)
    assert [row["new prediction"].removeprefix("'") for row in written] == expected


def test_your_data_refuses_a_bad_second_file_before_training(tmp_path):
    (tmp_path / "new.csv").write_text("subject\nhello\n")
    printed, (error,) = execute(YOUR_DATA, tmp_path, profile="quick", predict_file="new.csv")
    assert re.match("ValueError: .*has no column 'message'", error)
    assert "runs of" not in printed


@pytest.mark.parametrize("name", ["table1_main", "igate_figure2_gate_weights"])
def test_paper_states_its_cost_and_then_asks_for_the_data(name, tmp_path):
    printed, (error,) = execute(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, profile="paper")
    assert re.search(r"\d+ runs to train.* GPU hours", printed)
    assert re.match(r"ValueError: Cannot load (cb|mrpc).*COREGATE_DATA", error)


def test_speed_records_nothing_under_another_machine_s_name(tmp_path, benchmarks):
    options = {"parts": "few-shot", "data_dir": str(benchmarks)}
    _, (error,) = execute(ROOT / "notebooks" / "speed.ipynb", tmp_path, **options)
    assert "Set here=True" in error
    assert not list(RunStore(tmp_path / "runs"))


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
    (cell,) = [
        c for c in nbformat.read(notebook, 4).cells if "parameters" in c.metadata.get("tags", ())
    ]
    assigned = re.findall(r"^(\w+) =", cell.source, re.MULTILINE)
    assert list(papermill.inspect_notebook(str(notebook))) == assigned
    assert {*COMMON, *EXECUTION} <= set(assigned)
    assert f'Experiment.start("{notebook.stem}", globals()' in "".join(
        cell.source for cell in nbformat.read(notebook, 4).cells
    )


@each_notebook
def test_nbval_has_every_stored_output_to_compare(notebook):
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    exempt = [cell.id for cell in cells if "nbval" in str(cell.metadata) + cell.source.lower()]
    # These show freshly trained scores, which the test of its default compares within a tolerance.
    assert exempt == (["train", "compare", "best", "conclusion"] if notebook == YOUR_DATA else [])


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
