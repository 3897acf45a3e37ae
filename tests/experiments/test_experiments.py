"""Notebook parameters, the grid that they choose, and the settings behind each profile."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coregate.experiments import Cell, Experiment, core_settings, study
from coregate.experiments.parameters import as_list
from coregate.runs import Executor
from support import ROOT

XL, GPTJ = "openai-community/gpt2-xl", "EleutherAI/gpt-j-6b"
ARMS = {"baseline": {"sequence_size": 1}, "CoRe": {"sequence_size": 2}}


def start(**parameters):
    return Experiment("test", parameters, own=["tasks", "prompts"])


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("seeds", 3, 3),
        ("seeds", "2", 2),
        ("seeds", "[7]", [7]),
        ("seeds", "4, 5", [4, 5]),
        ("seeds", [0], [0]),
        ("retrain", "false", False),
        ("dry_run", "true", True),
        ("retrain", "true", True),
        ("data_dir", "2026", Path("2026")),
        ("overrides", '{"epochs": 2}', {"epochs": 2}),
        ("overrides", {"learning_rate": "1e-4"}, {"learning_rate": 1e-4}),
    ],
)
def test_parameters_are_converted(name, value, expected):
    assert getattr(start(**{name: value}), name) == expected


def test_an_executor_is_read_from_its_three_parameters():
    experiment = start(executor="slurm", workers="3", slurm='{"time": 60}', device="cuda")
    assert experiment.executor == Executor("slurm", 3, {"time": 60})
    assert experiment.device == "cuda"  # though this machine may have none


def test_a_relative_figures_dir_is_the_project_s_only_from_within_it(tmp_path, monkeypatch):
    root = tmp_path / "project"
    for folder in ("figures", "notebooks"):
        (root / folder).mkdir(parents=True)
    (root / ".coregate").touch()
    for place, expected in ((root / "notebooks", root), (tmp_path, tmp_path)):
        monkeypatch.chdir(place)
        experiment = start(figures_dir="figures")
        assert experiment.figures_dir.resolve() == expected / "figures"


@pytest.mark.parametrize("value", ["cb,rte", "[cb, rte]", "['cb', \"rte\"]", ["cb", "rte"]])
def test_a_list_may_arrive_as_text(value):
    assert as_list("tasks", value) == ["cb", "rte"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"profile": "fast"}, "Unknown profile 'fast'. Choose from: quick, cpu, paper"),
        ({"seeds": 0}, r"write \[0\]\) must be a whole number of at least 1"),
        ({"seeds": True}, "must be a whole number"),
        ({"seeds": 1.5}, "must be a whole number"),
        ({"seeds": "1,x"}, "must be a whole number"),
        ({"seeds": [1, 1]}, "each only once"),
        ({"seeds": "[]"}, "at least one value"),
        ({"model": 7}, "model must list names"),
        ({"runs_dir": __file__}, "is a file"),
        ({"figures_dir": 202601}, "give it with -r"),
        ({"overrides": "epochs"}, "must map settings to values"),
        ({"overrides": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"In": ["", '# Parameters\ntasks = "cb"\nseed = 3\n']}, "parameter 'seed'.*mean 'seeds'"),
    ],
)
def test_parameters_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        start(**parameters)


def test_the_default_folders_do_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert start().store.folder == ROOT / "figures" / "runs"
    assert start(runs_dir="figures/runs").store.folder == start().store.folder


@pytest.mark.parametrize(
    ("model", "task", "prompt", "size", "rate", "steps", "seeds"),
    [
        (XL, "cb", "p-tuning", 2, 4e-4, 30 * 8, 10),
        (XL, "rte", "softprompt", 1, 2e-2, 20 * 78, 10),
        (XL, "boolq", "prefix", 2, 2e-4, 20 * 78, 10),
        (XL, "multirc", "p-tuning", 1, 4e-4, 20 * 78, 5),
        (GPTJ, "wic", "prefix", 1, 1e-4, 20 * 170, 5),
        (GPTJ, "wsc", "prefix", 2, 2e-4, 30 * 18, 5),
        (GPTJ, "copa", "softprompt", 4, 1e-2, 30 * 13, 5),
        (GPTJ, "multirc", "p-tuning", 2, 2e-4, 20 * 78, 3),
    ],
)
def test_the_paper_profile_is_the_paper_s(model, task, prompt, size, rate, steps, seeds):
    rows = {"cb": 250, "rte": 2490, "wic": 5428, "wsc": 554, "copa": 400}.get(task, 9427)
    runs = start(profile="paper").runs(Cell(task, prompt, model=model), sequence_size=size)
    settings = runs[0].settings
    assert (settings.learning_rate, settings.steps_for(rows), len(runs)) == (rate, steps, seeds)
    assert (settings.batch_size, settings.max_length) == (32, 512 if task == "multirc" else 256)


def test_the_layouts_are_the_paper_s():
    assert core_settings("cpu", XL, "multirc", "p-tuning").template == (
        "{soft} {paragraph}{soft} {question}{soft} {column:answer}{soft}{answer}"
    )
    assert core_settings("cpu", XL, "cb", "prefix").template == "{premise} {hypothesis}{answer}"


def test_standard_sampling_shares_its_runs_with_table_1():
    paper, cell = start(profile="paper"), Cell("cb")
    assert paper.runs(cell, sequence_size=2) == paper.runs(
        cell, sequence_size=2, sampling="standard"
    )
    similar = paper.runs(cell, sequence_size=2, sampling="max")[0].settings
    assert similar.similarity_model == "sentence-transformers/stsb-roberta-large"


@pytest.mark.parametrize(
    ("parameters", "cell", "expected"),
    [
        ({}, Cell("cb"), True),
        ({}, Cell("cb", model="openai-community/gpt2"), False),
        ({}, Cell("boolq@1933"), False),
        ({"overrides": {"steps": 5}}, Cell("cb"), False),
        ({"profile": "cpu"}, Cell("cb", model=XL), False),
    ],
)
def test_only_the_paper_s_model_and_schedule_count_as_published(parameters, cell, expected):
    experiment = start(**{"profile": "paper"} | parameters)
    assert experiment._is_as_published(experiment.runs(cell)[0]) == expected


CELLS = [
    Cell("sst2", seeds=range(24)),
    Cell("sst2", "prefix", seeds=range(12)),
    Cell("sst2", seeds=range(24, 36), setup="longer", settings={"steps": 480}),
    Cell("rte", "softprompt", seeds=[0]),
    Cell("boolq@1933"),
]


def keys(**parameters):
    experiment = start(**parameters)
    return {run.key for run in experiment.grid(experiment.cells(cpu=CELLS), ARMS)}


@given(st.data())
def test_narrowing_to_what_a_cell_has_never_asks_for_more_training(data):
    cell = data.draw(st.sampled_from(CELLS))
    choices = {"tasks": cell.task.partition("@")[0], "prompts": cell.prompt}
    choices["seeds"] = [data.draw(st.sampled_from(list(cell.seeds) or [0, 1, 2]))]
    narrowed = {name: choices[name] for name in data.draw(st.sets(st.sampled_from(list(choices))))}
    assert set() < keys(**narrowed) <= keys()


@pytest.mark.parametrize(
    ("parameters", "new_runs"),
    [({"tasks": "wic"}, 3 * 2), ({"tasks": "rte", "seeds": [0, 5]}, 2), ({"tasks": "rte,wic"}, 6)],
)
def test_any_other_value_adds_just_its_own_runs(parameters, new_runs):
    assert len(keys(**parameters) - keys()) == new_runs


def test_another_task_keeps_the_model_that_all_cells_share():
    (cell,) = start(tasks="rte").cells(cpu=[Cell("cb", "prefix", model=GPTJ)])
    assert (cell.task, cell.prompt, cell.model) == ("rte", "prefix", GPTJ)


def test_an_override_of_the_length_replaces_a_cell_s_in_either_unit():
    (run, *_) = start(overrides={"epochs": 2}).runs(CELLS[2])
    assert (run.settings.epochs, run.settings.steps) == (2, None)


@pytest.mark.parametrize("value", ["1e-5,0.5", ["1e-5", 0.5], (1e-5, 0.5)])
def test_rates_may_arrive_as_text(value):
    assert as_list("rates", value, float) == [1e-5, 0.5]


@pytest.mark.parametrize("value", ["fast", "nan", 0, [True]])
def test_a_rate_must_be_a_number_above_zero(value):
    with pytest.raises(ValueError, match="Each of rates must be a number above zero"):
        as_list("rates", value, float)


def test_a_name_may_hold_brackets_and_commas():
    assert as_list("columns", "Comment (optional)") == ["Comment (optional)"]
    assert as_list("columns", '["Why, or why not?", "b"]') == ["Why, or why not?", "b"]


def test_a_folder_that_cannot_be_written_is_named_before_any_sweep(tmp_path):
    (tmp_path / "cpu").touch()  # which stops root too
    with pytest.raises(ValueError, match=r"Cannot write figures.*another figures_dir"):
        start(figures_dir=str(tmp_path))


def test_the_plan_s_claims_are_those_of_the_manual_and_each_is_published_at_most_once():
    rows = re.findall(r"(?m)^\| (\d+) \|.*\| ([\d.]+) \|$", (ROOT / "docs/study.md").read_text())
    assert rows == [(planned["number"], planned["margin"]) for planned in study.PLANNED]
    files = (ROOT / "figures" / "published").glob("*_claims.json")
    numbers = [claim["primary"] for file in files for claim in json.loads(file.read_text())]
    waiting = re.search(r"Not run yet: claims? (.*?)\.", (ROOT / "docs/study.md").read_text())
    numbers += map(int, re.findall(r"\d+", waiting[1])) if waiting else []
    assert sorted(filter(None, numbers)) == list(range(1, len(rows) + 1))
