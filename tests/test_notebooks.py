"""Each notebook in the quick profile, and the means by which nbval can fail.

`make test` runs the quick grids in this process on tiny models, and a few under papermill.
`make test-full` also runs them all under papermill on the pretrained ones.
"""

import os
import re
import subprocess
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

from coregate import PromptClassifier, read_table
from coregate.experiments.experiment import COMMON, EXECUTION
from coregate.runs import RunStore
from support import PUBLISHED, ROOT, code_cells, execute, in_process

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
    "beyond_core_controls": 4,
    "extending": 10,
    "scorecard": 6,
}
WITHOUT_RUNS = {"figure1_method", "igate_figure1_method", "igate_table5_datasets"}
WITHOUT_RUNS |= {"speed", "your_data", "00_start_here"}
# These send functions of their own to the workers.
ON_WORKERS = {"table4_similarity", "figure3_few_shot", "igate_table5_datasets", "extending"}
UNDER_PAPERMILL = {"igate_table5_datasets"}  # in `make test`, beside your_data and a typo

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_quick_trains_every_arm_from_an_empty_store(notebook, tmp_path, on_tiny_models):
    options = {"profile": "quick", "retrain": "false", "executor": "inline"}
    if notebook.stem == "speed":  # each arm of each part starts a process, with a real model
        options["parts"] = "few-shot"
    check_quick(notebook, tmp_path, *in_process(notebook, tmp_path, **options))


@pytest.mark.parametrize(
    "notebook",
    [
        pytest.param(n, id=n.stem, marks=[] if n.stem in UNDER_PAPERMILL else [pytest.mark.full])
        for n in NOTEBOOKS
    ],
)
def test_quick_does_so_under_papermill_with_pretrained_models(notebook, tmp_path):
    executor = "local" if notebook.stem in ON_WORKERS else "inline"
    options = {"profile": "quick", "retrain": "false", "executor": executor}
    check_quick(notebook, tmp_path, *execute(notebook, tmp_path, **options))


def check_quick(notebook, tmp_path, printed, errors):
    assert not errors
    stem = tmp_path / "figures" / "quick" / notebook.stem
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert stem.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    table = pd.read_csv(stem.with_suffix(".csv"))
    assert len(table)
    assert "\\toprule" in stem.with_suffix(".tex").read_text()
    if notebook.stem in WITHOUT_RUNS:
        return

    # A search's trials score one test row, and appear in no table.
    runs = [record for record in RunStore(tmp_path / "runs") if len(record.labels) > 1]
    assert len(runs) == GRIDS[notebook.stem]
    assert f"0 recorded, {len(runs)} to run" in printed
    assert "the scores mean nothing more" in printed
    if "accuracy" in table:
        recorded = np.mean([run.metrics["accuracy"] for run in runs])
        assert table["accuracy"].mean() == pytest.approx(recorded, abs=1e-3)


CORE = [name for name in GRIDS if not re.search("igate|gate_controls|scorecard", name)]


@pytest.mark.parametrize(
    ("name", "task"),
    [(name, "sst2") for name in CORE if name != "table6_learning_rates"]
    + [pytest.param("table6_learning_rates", "sst2", marks=pytest.mark.full)]
    + [("figure3_few_shot", "ag_news"), ("table6_learning_rates", "snli@9999")],
)
def test_every_core_notebook_takes_the_drawn_tasks(
    name, task, tmp_path, on_tiny_models, benchmarks
):
    options = {"profile": "quick", "tasks": task, "seeds": 1, "executor": "inline"}
    options |= {"data_dir": benchmarks}
    assert not in_process(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, **options)[1]
    runs = [record for record in RunStore(tmp_path / "runs") if record.kind == "run"]
    assert runs and all(run.draw.seed == run.settings.seed for run in runs)


def test_a_notebook_takes_one_more_arm_and_a_user_s_task(tmp_path, on_tiny_models, sample):
    def add_an_arm(cell, namespace):
        if cell.id == "runs":
            grid = namespace["grid"]
            grid += [replace(r, settings=replace(r.settings, gate="trained")) for r in grid[2:]]

    options = {"profile": "quick", "tasks": [replace(sample, name="mine")], "prompts": "p-tuning"}
    notebook = ROOT / "notebooks" / "table1_main.ipynb"
    assert not in_process(notebook, tmp_path, edit=add_an_arm, **options)[1]
    table = pd.read_csv(tmp_path / "figures" / "quick" / "table1_main.csv")
    assert list(table["arm"]) == ["baseline", "CoRe, s = 2", "CoRe, s = 2, gate=trained"]
    assert set(table["task"]) == {"mine"} and table["gain"][1:].notna().all()


@pytest.mark.parametrize(
    "notebook",
    [n for n in NOTEBOOKS if n.stem not in ("your_data", "extending")],
    ids=lambda path: path.stem,
)
def test_the_default_trains_nothing(notebook):
    """nbval compares these stored outputs with a fresh execution's."""
    cells = nbformat.read(notebook, 4).cells
    printed = "".join(o.get("text", "") for cell in cells for o in cell.get("outputs", []))
    to_run = set(re.findall(r"(\d+) to run", printed))
    assert to_run <= {"0"}
    assert to_run or notebook.stem in {*WITHOUT_RUNS, "scorecard"}


def test_your_data_learns_its_sample_as_stored(tmp_path):
    assert not in_process(YOUR_DATA, tmp_path, seeds="1")[1]
    found, stored = (
        pd.read_csv(folder / "your_data.csv", index_col="arm")
        for folder in (tmp_path / "figures" / "cpu", PUBLISHED)
    )
    for arm in ("TF-IDF", "embeddings", "P-tuning", "CoRe"):
        expected = stored.loc[arm, "test_accuracy"]
        assert found.loc[arm, "test_accuracy"] == pytest.approx(expected, abs=9)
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
    options["profile"] = "quick"
    printed, errors = execute(YOUR_DATA, tmp_path, method="igate", folds="1", **options)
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


@pytest.mark.parametrize(
    ("options", "arms", "saved"),
    [
        ({"method": "auto"}, ["cloze prompt"], {"prompt": "none", "train_backbone": True}),
        ({"folds": 1, "keep": "CoRe"}, ["P-tuning", "CoRe"], {"sequence_size": 2}),
        ({"folds": 2, "keep": "P-tuning"}, ["P-tuning", "CoRe"], {"sequence_size": 1}),
    ],
    ids=["auto", "held out", "two folds"],
)
def test_your_data_leaves_the_comparison_beside_the_model(
    options, arms, saved, tmp_path, on_tiny_models
):
    (tmp_path / "new.csv").write_text("message\nI forgot my password and cannot log in.\n")
    options = options | {"profile": "quick", "output_dir": "out", "predict_file": "new.csv"}
    printed, errors = in_process(YOUR_DATA, tmp_path, **options)
    assert not errors
    comparison = pd.read_csv(tmp_path / "out" / "comparison.csv")
    simple = ["majority class", "TF-IDF", "embeddings", "untrained prompt"]
    assert list(comparison["arm"]) == simple + arms
    assert {"comparison", "confusion"} == {path.stem for path in tmp_path.glob("out/*.png")}
    (folder,) = re.findall(r"is saved to (.*)", printed)
    assert saved.items() <= vars(PromptClassifier.load(tmp_path / folder).settings).items()

    # The stand-in has random weights, so a simple classifier wins.
    assert "SimpleClassifier('embeddings'" in printed
    labeller = options.get("keep", "embeddings")
    assert f"Wrote 1 predictions of {labeller} to" in printed


def test_your_data_says_where_it_looked_for_a_mistyped_file(tmp_path):
    _, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", file="tikets.csv")
    assert "tikets.csv" in error and str(tmp_path) in error


def test_your_data_refuses_a_bad_second_file_before_training(tmp_path):
    (tmp_path / "new.csv").write_text("subject\nhello\n")
    printed, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", predict_file="new.csv")
    assert re.match("ValueError: .*has no column 'message'", error)
    assert "runs of" not in printed


@pytest.mark.parametrize("name", ["table1_main", "igate_figure2_gate_weights"])
def test_paper_states_its_cost_and_then_asks_for_the_data(name, tmp_path):
    printed, (error,) = in_process(
        ROOT / "notebooks" / f"{name}.ipynb", tmp_path, profile="paper", device="cpu"
    )
    assert re.search(r"\d+ runs to train.* GPU hours", printed)
    assert re.match(r"ValueError: Cannot load (cb|mrpc).*COREGATE_DATA", error)


def test_speed_records_nothing_under_another_machine_s_name(tmp_path, benchmarks):
    options = {"parts": "few-shot", "data_dir": str(benchmarks)}
    _, (error,) = in_process(ROOT / "notebooks" / "speed.ipynb", tmp_path, **options)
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
    run = execute if (name, *parameters) == ("table1_main", "profle") else in_process
    printed, (error,) = run(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, **parameters)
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
    fresh = {"your_data": ["train", "compare", "best", "conclusion"], "extending": ["runs"]}
    assert exempt == fresh.get(notebook.stem, [])


@each_notebook
def test_no_stored_output_is_an_error_a_warning_or_a_progress_bar(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def test_nbval_leaves_out_a_figure_s_size_at_any_resolution():
    (pattern,) = re.findall(r"regex: (.*)", (ROOT / "tests" / "nbval.cfg").read_text())
    for size in ("1000x640", "720x460.8", "662.4x288"):
        assert re.sub(pattern, "", f"<Figure size {size} with 2 Axes>") == " with 2 Axes>"


def test_git_ignores_all_that_a_notebook_writes():
    written = ["cpu/table1_main.csv", "paper/scorecard.png", "your_data/a/model/coregate.json"]
    paths = [f"figures/{name}" for name in (*written, "published/a.csv", "runs/cb-a.json")]
    ignored = subprocess.run(["git", "check-ignore", *paths], cwd=ROOT, capture_output=True)
    if ignored.returncode > 1:
        pytest.skip("needs a git checkout")
    assert ignored.stdout.decode().split() == paths[:3]


def test_nbval_fails_when_a_stored_score_is_altered(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "igate_table4_ablation.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = [cell for cell in cells if "live" not in cell.metadata.get("tags", ())]
    altered = [cell.id for cell in code].index("accuracy")
    data = code[altered].outputs[0].data
    score = re.search(r"\d+\.\d\d", data["text/plain"]).group()
    for form in data:
        data[form] = data[form].replace(score, f"{float(score) + 0.01:.2f}", 1)
    notebook.cells = code[: altered + 1]
    nbformat.write(notebook, tmp_path / "altered.ipynb")

    command = [sys.executable, "-m", "pytest", "--nbval", "-c", "pyproject.toml", "-rf"]
    command += ["-p", "no:cacheprovider", os.fspath(tmp_path / "altered.ipynb")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"1 failed, {altered} passed" in result.stdout
    assert re.search(rf"FAILED .*Cell {altered}\b", result.stdout)
