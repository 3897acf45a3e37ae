"""What nbval's one pass over each notebook cannot show: other parameters, and that it can fail.

`make test-full` also trains every notebook's quick grid, under papermill and from an empty store.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

import publish
from coregate.classifier.samplers import TrainingRows
from coregate.experiments import Experiment, core
from coregate.experiments.plan import Shape
from coregate.runs import RunStore, making
from support import ROOT, code_cells, execute, in_process

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TABLE_1 = ROOT / "notebooks" / "table1_main.ipynb"
# These send functions of their own to the workers.
ON_WORKERS = {"table4_similarity", "figure3_few_shot", "igate_table5_datasets", "extending"}

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.mark.full
@each_notebook
def test_quick_runs_under_papermill_from_an_empty_store(notebook, tmp_path):
    executor = "local" if notebook.stem in ON_WORKERS else "inline"
    printed, errors = execute(
        notebook, tmp_path, profile="quick", retrain="false", executor=executor
    )
    assert not errors
    assert set(re.findall(r"asked for: (\d+) recorded", printed)[:1]) <= {"0"}
    stem = tmp_path / "figures" / "quick" / notebook.stem
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert stem.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert "\\toprule" in stem.with_suffix(".tex").read_text()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, "sst2") for name in ("table1_main", "table3_osgr", "table4_similarity")),
        *((name, "sst2") for name in ("appendix_a_objective", "beyond_core_controls")),
        ("figure3_few_shot", "ag_news"),
        ("table6_learning_rates", "snli-binary"),
    ],
)
def test_quick_takes_the_drawn_tasks(name, task, tmp_path, on_tiny_models, benchmarks):
    options = {"profile": "quick", "tasks": task, "seeds": 1, "data_dir": benchmarks}
    assert not in_process(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, **options)[1]
    runs = [record for record in RunStore(tmp_path / "runs") if record.kind == "run"]
    assert runs and all(run.draw.seed == run.settings.seed for run in runs)


def test_a_notebook_trains_a_user_s_task_and_one_more_arm(tmp_path, on_tiny_models, sample):
    def add_an_arm(cell, namespace):
        if "experiment.results" in cell.source:
            grid = namespace["grid"]
            grid += [replace(r, settings=replace(r.settings, gate="trained")) for r in grid[2:]]

    options = {"profile": "quick", "tasks": [replace(sample, name="mine")], "prompts": "p-tuning"}
    printed, errors = in_process(TABLE_1, tmp_path, edit=add_an_arm, **options)
    assert not errors and "6 asked for: 0 recorded" in printed
    table = pd.read_csv(tmp_path / "figures" / "quick" / "table1_main.csv")
    assert list(table["arm"]) == ["baseline", "CoRe, s = 2", "CoRe, s = 2, gate=trained"]
    assert set(table["task"]) == {"mine"} and table["gain"][1:].notna().all()
    runs = [record for record in RunStore(tmp_path / "runs") if record.kind == "run"]
    recorded = np.mean([run.metrics["accuracy"] for run in runs])
    assert table["accuracy"].mean() == pytest.approx(recorded, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("table1_main", {"tasks": ["rte"]}),
        ("table1_main", {"tasks": ["boolq"]}),
        ("table1_main", {"prompts": "prefix", "seeds": 3}),
        ("figure3_few_shot", {"per_class": [1, 2]}),
        ("igate_table2_main", {"splits": [13]}),
        ("beyond_gate_controls", {"gates": "constant"}),
    ],
)
def test_narrowing_a_parameter_trains_nothing(name, parameters, tmp_path):
    notebook = ROOT / "notebooks" / f"{name}.ipynb"
    printed, errors = in_process(notebook, tmp_path, runs_dir=None, **parameters)
    assert not errors and set(re.findall(r"(\d+) to run", printed)) == {"0"}


@each_notebook
def test_the_default_trains_nothing(notebook):
    """nbval compares these stored outputs with a fresh execution's."""
    cells = code_cells(notebook)
    if notebook.stem == "scorecard":  # its live cell sweeps four short runs into a temporary folder
        cells = [cell for cell in cells if "TemporaryDirectory" not in cell.source]
    printed = "".join(o.get("text", "") for cell in cells for o in cell.outputs)
    trains_a_toy = notebook.stem in ("extending", "your_experiment")
    assert trains_a_toy or set(re.findall(r"(\d+) to run", printed)) <= {"0"}


def test_an_evening_s_complete_cells_reach_table_1_and_the_readme(
    tmp_path, on_tiny_models, sample, monkeypatch
):
    """A tiny model stands in for GPT2-XL, and a few of the sample's rows for CB."""

    def few_rows(task, data_dir):
        splits = {name: rows.select(range(6)) for name, rows in sample.splits.items()}
        return replace(sample, name=task, splits=splits)

    def evening(**options):
        subset = {"model": "openai-community/gpt2-xl", "tasks": "cb", "sequence_sizes": [2]}
        return in_process(TABLE_1, tmp_path, profile="paper", device="cpu", **subset, **options)

    def stop_in_the_second_cell(job, *arguments):
        if job.settings.prompt != "p-tuning" and job.settings.seed:
            raise KeyboardInterrupt
        return make(job, *arguments)

    make = making.make
    with monkeypatch.context() as patch:
        patch.setattr("coregate.runs.jobs.load_task", few_rows)
        patch.setitem(core._PAPER_EPOCHS, "cb", 1)
        patch.setattr(making, "make", stop_in_the_second_cell)
        with pytest.raises(SystemExit, match="0"):
            evening(dry_run=True)
        with pytest.raises(KeyboardInterrupt):
            evening()
    assert len(list(RunStore(tmp_path / "runs"))) == 2 * 10 + 2

    # Contributing is adding those records to ours. The default then shows the complete cell alone.
    monkeypatch.setitem(core._PAPER_EPOCHS, "cb", 1)
    monkeypatch.setattr("coregate.report.comparison.learned", lambda *_: True)
    monkeypatch.setattr(Experiment, "_simple_rules", lambda _, grid: [None] * len(grid))
    (tmp_path / ".coregate").touch()
    shutil.copytree(tmp_path / "runs", tmp_path / "figures" / "runs")
    assert not in_process(TABLE_1, tmp_path, runs_dir=None)[1]
    table = pd.read_csv(tmp_path / "figures" / "cpu" / "table1_main.csv")
    at_scale = table[table["model"] == "openai-community/gpt2-xl"]
    assert at_scale[["prompt", "paper"]].to_numpy().tolist() == [
        ["p-tuning", 76.79],
        ["p-tuning", 81.79],
    ]
    readme = "<!-- at the paper's scale --><!-- end of at the paper's scale -->"
    (finding,) = publish.fresh_readme(readme, tmp_path / "figures" / "cpu").splitlines()[1:-1]
    assert "gpt2-xl on CB, P-tuning" in finding and "10 seeds; the paper has +5.0" in finding


@pytest.mark.parametrize("name", ["table1_main", "igate_figure2_gate_weights"])
def test_the_paper_profile_asks_for_the_data(name, tmp_path):
    notebook = ROOT / "notebooks" / f"{name}.ipynb"
    _, (error,) = in_process(notebook, tmp_path, profile="paper", device="cpu")
    assert re.match(r"ValueError: Cannot load (cb|mrpc).*COREGATE_DATA", error)


def test_speed_records_nothing_under_another_machine_s_name(tmp_path, benchmarks):
    options = {"parts": "few-shot", "rounds": 1, "data_dir": str(benchmarks)}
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
    assert "asked for" not in printed


@each_notebook
def test_papermill_recognizes_every_parameter(notebook):
    (cell,) = [
        c for c in nbformat.read(notebook, 4).cells if "parameters" in c.metadata.get("tags", ())
    ]
    assigned = re.findall(r"^(\w+) =", cell.source, re.MULTILINE)
    assert list(papermill.inspect_notebook(str(notebook))) == assigned
    assert not cell.metadata.get("jupyter", {}).get("source_hidden")
    source = "".join(cell.source for cell in nbformat.read(notebook, 4).cells)
    assert re.search(rf'Experiment\(\s*"{notebook.stem}", globals\(\)', source)


@each_notebook
def test_nbval_has_every_stored_output_to_compare(notebook):
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    exempt = [cell for cell in cells if "nbval" in str(cell.metadata) + cell.source.lower()]
    # These show freshly trained scores, which conftest.py compares within a tolerance.
    assert not exempt or notebook.stem in (
        "00_start_here",
        "your_data",
        "extending",
        "your_experiment",
    )
    assert (ROOT / "figures" / "published" / f"{notebook.stem}.csv").exists()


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
    notebook = nbformat.read(ROOT / "notebooks" / "igate_table3_nli.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = [cell for cell in cells if "live" not in cell.metadata.get("tags", ())]
    altered = [cell.source for cell in code].index("comparison.scores()")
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


TABLE_4 = ROOT / "notebooks" / "table4_similarity.ipynb"


def test_one_run_can_be_retrained_by_its_arm_s_name(tmp_path):
    options = {"runs_dir": None, "tasks": "sst2", "seeds": [0], "dry_run": True}
    plan = tmp_path / "figures" / "cpu" / "table4_similarity_plan.csv"
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr("coregate.experiments.plan._measured_rate", lambda *_: 1e12)
        patch.setattr("coregate.experiments.plan._shape", lambda _: Shape(12, 768, 50257))
        in_process(TABLE_4, tmp_path, retrain="max 10%", **options)
    assert list(pd.read_csv(plan).query("to_run")["sampling"]) == ["max_10pct"]
    _, (error,) = in_process(TABLE_4, tmp_path, retrain="maybe", **options)
    assert "retrain must be True or False, or some of the arms ['max', 'max 10%'" in error


def test_an_edited_copy_neither_passes_for_ours_nor_replaces_it(tmp_path):
    def without_an_arm(cell, namespace):
        cell.source = cell.source.replace('"max 10%": {"sampling": "max_10pct"},', "")
        namespace["In"].append(cell.source)

    assert not in_process(TABLE_4, tmp_path, runs_dir=None, edit=without_an_arm)[1]
    written = list((tmp_path / "figures" / "cpu").iterdir())
    assert all(path.name.startswith("table4_similarity_edited") for path in written)
    (claims,) = [json.loads(path.read_text()) for path in written if path.suffix == ".json"]
    assert claims and not any(claim["primary"] for claim in claims)

    (tmp_path / "figures" / "cpu" / "table4_similarity_claims.json").write_text("[]")
    assert not in_process(ROOT / "notebooks" / "scorecard.ipynb", tmp_path)[1]
    assert 5 in set(pd.read_csv(tmp_path / "figures" / "cpu" / "scorecard.csv")["primary"])


def test_another_rank_of_lora_asks_for_new_runs(tmp_path):
    def lower_the_rank(cell, namespace):
        cell.source = cell.source.replace("r=8,", "r=4,")

    notebook = ROOT / "notebooks" / "beyond_generation.ipynb"
    assert "24 recorded, 0 to run" in in_process(notebook, tmp_path, runs_dir=None)[0]
    _, (error,) = in_process(notebook, tmp_path, runs_dir=None, edit=lower_the_rank)
    assert "Cannot load e2e" in error


def test_a_copy_of_your_experiment_pairs_by_label_under_its_own_name(tmp_path, on_tiny_models):
    copy = tmp_path / "mine.ipynb"
    original = (ROOT / "notebooks" / "your_experiment.ipynb").read_text()
    copy.write_text(original.replace("your_experiment", "mine"))
    seen = []
    printed, errors = in_process(copy, tmp_path, edit=lambda _, namespace: seen.append(namespace))
    assert not errors and "0 recorded, 6 to run" in printed
    assert "same label" in (tmp_path / "figures" / "cpu" / "mine.tex").read_text()
    assert "6 recorded, 0 to run" in in_process(copy, tmp_path)[0]

    labels = np.array([0, 1] * 10 + [1])
    rows = TrainingRows(labels, [""] * 21, None)
    order = np.concatenate(list(seen[0]["same_label"](rows, 4, np.random.default_rng(0))))
    assert sorted(order) == list(range(21))
    assert (labels[order[0:20:2]] == labels[order[1:20:2]]).all()
