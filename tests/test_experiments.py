"""Notebook parameters, and the settings behind each profile."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from coregate import load_task
from coregate.data.encoding import Encoder
from coregate.experiments import Experiment, as_list, core_settings, not_run
from coregate.experiments.cost import MEAN_TOKENS, cost_estimate
from coregate.experiments.experiment import COMMON
from coregate.engine.loading import inspect_model
from coregate.runs import Executor

XL, GPTJ = "openai-community/gpt2-xl", "EleutherAI/gpt-j-6b"


def start(**given):
    defaults = dict.fromkeys(COMMON) | {"profile": "cpu", "retrain": False, "device": "auto"}
    return Experiment.start("test", defaults | given, own=["tasks"])


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("seeds", 3, [0, 1, 2]),
        ("seeds", "2", [0, 1]),
        ("seeds", "[7]", [7]),
        ("seeds", "4, 5", [4, 5]),
        ("seeds", [0], [0]),
        ("retrain", "false", False),
        ("dry_run", "true", True),
        ("retrain", "true", True),
        ("runs_dir", 2026, Path("2026")),
        ("overrides", '{"epochs": 2}', {"epochs": 2}),
        ("overrides", {"learning_rate": "1e-4"}, {"learning_rate": 1e-4}),
    ],
)
def test_parameters_are_converted(name, given, expected):
    assert getattr(start(**{name: given}), name) == expected


def test_an_executor_is_read_from_its_three_parameters():
    experiment = start(executor="slurm", workers="3", slurm='{"time": 60}', device="cuda")
    assert experiment.executor == Executor("slurm", 3, {"time": 60})
    assert experiment.worker_device == "cuda"  # though this machine may have none


def test_a_worker_chooses_an_experiment_s_device_anew():
    on_the_login_node = replace(start(executor="local", device="cpu"), device="another")
    assert str(pickle.loads(pickle.dumps(on_the_login_node)).device) == "cpu"


def test_a_relative_figures_dir_is_the_project_s_only_from_within_it(tmp_path, monkeypatch):
    root = tmp_path / "project"
    for folder in ("figures", "notebooks"):
        (root / folder).mkdir(parents=True)
    monkeypatch.setattr("coregate.utils.files.project_root", lambda: root)
    for place, expected in ((root / "notebooks", root), (tmp_path, tmp_path)):
        monkeypatch.chdir(place)
        experiment = start(figures_dir="figures", data_dir="figures")
        assert experiment.figures_dir.resolve() == expected / "figures"
        assert experiment.data_dir == root / "figures"


@pytest.mark.parametrize("given", ["cb,rte", "[cb, rte]", "['cb', \"rte\"]", ["cb", "rte"]])
def test_a_list_may_arrive_as_text(given):
    assert as_list("tasks", given) == ["cb", "rte"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"profile": "fast"}, "Unknown profile 'fast'. Choose from: quick, cpu, paper"),
        ({"seeds": 0}, r"write \[0\]\) must be a whole number of at least 1"),
        ({"seeds": True}, "must be a whole number"),
        ({"seeds": 1.5}, "must be a whole number"),
        ({"seeds": "1,x"}, "must be a whole number"),
        ({"seeds": [1, 1]}, "each only once"),
        ({"seeds": "[]"}, "at least one value"),
        ({"retrain": "maybe"}, "retrain must be True or False"),
        ({"model": 7}, "model must list names"),
        ({"runs_dir": __file__}, "is a file"),
        ({"figures_dir": True}, "must be the path of a folder"),
        ({"overrides": "epochs"}, "must map settings to values"),
        ({"overrides": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"In": ["", '# Parameters\ntasks = "cb"\nseed = 3\n']}, "parameter 'seed'.*mean 'seeds'"),
    ],
)
def test_parameters_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        start(**given)


def test_the_default_folders_do_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert start().runs_dir == Path(__file__).resolve().parents[1] / "figures" / "runs"
    assert start(runs_dir="figures/runs").runs_dir == start().runs_dir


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
    runs = start(profile="paper").core_runs(model, task, prompt, size)
    settings = runs[0].settings
    assert (settings.learning_rate, settings.steps_for(rows), len(runs)) == (rate, steps, seeds)
    assert (settings.batch_size, settings.max_length) == (32, 512 if task == "multirc" else 256)


def test_the_layouts_are_the_paper_s():
    assert core_settings("cpu", XL, "multirc", "p-tuning").template == (
        "{soft} {paragraph}{soft} {question}{soft} {column:answer}{soft}{answer}"
    )
    assert core_settings("cpu", XL, "cb", "prefix").template == "{premise} {hypothesis}{answer}"


def test_standard_sampling_shares_its_runs_with_table_1():
    paper = start(profile="paper")
    assert core_settings("paper", XL, "cb", "p-tuning", 2) == (
        paper.core_runs(XL, "cb", "p-tuning", 2, "standard")[0].settings
    )
    similar = paper.core_runs(XL, "cb", "p-tuning", 2, "max")[0].settings
    assert similar.similarity_model == "sentence-transformers/stsb-roberta-large"


def test_only_the_paper_s_model_and_schedule_count_as_published():
    changed = start(profile="paper", overrides={"steps": 5})
    assert changed.core_runs(XL, "cb", "prefix", 1)[0].settings.steps_for(250) == 5
    assert start(profile="paper").as_published(XL)
    assert not start(profile="paper").as_published("openai-community/gpt2")
    assert not changed.as_published(XL)
    assert not start(profile="paper").as_published(XL, "boolq@1933")
    assert not start().as_published(XL)


def test_the_cost_of_a_grid_worked_by_hand():
    # 5 seeds x 20 epochs x 2,490 rows x 70 tokens, at 4 x 12 x 28 x 4096^2 operations each.
    # Scoring adds 5 x 277 rows, at half as many.
    runs = start(profile="paper").core_runs(GPTJ, "rte", "p-tuning", 2)
    assert cost_estimate(runs).startswith("5 runs to train, about 18 million tokens: roughly 1.1 ")


@pytest.mark.parametrize("name", MEAN_TOKENS)
def test_the_cost_estimate_s_token_counts_are_the_data_s(benchmarks, name):
    settings = core_settings("paper", "openai-community/gpt2", name, "p-tuning")
    encoder = Encoder(settings, *reversed(inspect_model(settings.model)))
    examples = encoder.encode(load_task(name, benchmarks).train.to_list()[::5])
    assert np.mean([len(e.ids) for e in examples]) == pytest.approx(MEAN_TOKENS[name], rel=0.1)


@pytest.mark.parametrize("given", ["1e-5,0.5", ["1e-5", 0.5], (1e-5, 0.5)])
def test_rates_may_arrive_as_text(given):
    assert as_list("rates", given, float) == [1e-5, 0.5]


@pytest.mark.parametrize("given", ["fast", "nan", 0, [True]])
def test_a_rate_must_be_a_number_above_zero(given):
    with pytest.raises(ValueError, match="Each of rates must be a number above zero"):
        as_list("rates", given, float)


def test_what_was_not_run_is_named_with_the_parameters_that_add_it():
    assert not_run(tasks=(["boolq@1933"], ["boolq"])) == []
    assert '`tasks = ["cb", "boolq@1933"]`' in not_run(tasks=(["boolq@1933"], ["cb", "boolq"]))[0]
    assert not_run(tasks=(["cb"], ["cb", "rte"]), sequence_sizes=([1], [1, 2])) == [
        "- Not run here: tasks RTE; sequence sizes 2. To train them, set "
        '`tasks = ["cb", "rte"]` and `sequence_sizes = [1, 2]` in the parameters cell.'
    ]


def test_a_name_may_hold_brackets_and_commas():
    assert as_list("columns", "Comment (optional)") == ["Comment (optional)"]
    assert as_list("columns", '["Why, or why not?", "b"]') == ["Why, or why not?", "b"]


@pytest.mark.parametrize(("seeds", "ending"), [([7], ". Seed 7."), (2, ". Seeds 0, 1.")])
def test_an_experiment_names_its_seeds_and_does_not_seem_to_count_them(seeds, ending):
    assert str(start(seeds=seeds)).endswith(ending)


def test_the_note_counts_the_missing_runs_and_not_the_recorded_ones_that_wait_for_them(monkeypatch):
    experiment = start()
    grid = [
        run
        for size in (1, 2, 3)
        for run in experiment.core_runs(
            "openai-community/gpt2", "sst2", "p-tuning", sequence_size=size
        )
    ]
    absent = {run.key for run in grid if run.settings.sequence_size == 3 and run.settings.seed > 4}
    monkeypatch.setattr("coregate.runs.RunStore.has", lambda _, run: run.key not in absent)
    assert len(experiment.so_far(grid)) == 3 * 5
    assert "for this notebook: 7 on SST-2." in experiment.notes[0]
