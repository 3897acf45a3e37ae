"""Dry runs, and through them that each `paper` grid is the paper's.

The expected values are written out from the papers, not read from the library's own tables.
"""

import json

import pandas as pd
import pytest

from support import ROOT, execute, in_process

XL, GPTJ = "openai-community/gpt2-xl", "EleutherAI/gpt-j-6b"
TASKS = {"cb", "rte", "wsc", "wic", "copa", "boolq", "multirc"}
PROMPTS = {"p-tuning", "softprompt", "prefix"}
# CoRe's Appendix B. BoolQ and MultiRC take RTE's steps: 20 epochs of 78 batches.
EPOCHS = {"cb": 30, "wsc": 30, "copa": 30, "rte": 20, "wic": 20}
RATES = {  # its Table 6: alone, and with CoRe
    (XL, "p-tuning"): (4e-4, 4e-4),
    (XL, "softprompt"): (2e-2, 2e-2),
    (XL, "prefix"): (2e-4, 2e-4),
    (GPTJ, "p-tuning"): (2e-4, 2e-4),
    (GPTJ, "softprompt"): (1e-2, 1e-2),
    (GPTJ, "prefix"): (1e-4, 2e-4),
}
TABLE5 = {
    (XL, "p-tuning"): {2e-4, 4e-4, 8e-4},
    (XL, "softprompt"): {2e-3, 2e-2, 2e-1},
    (XL, "prefix"): {8e-6, 4e-5, 2e-4},
    (GPTJ, "p-tuning"): {1e-4, 2e-4, 4e-4, 8e-4},
    (GPTJ, "softprompt"): {2e-3, 1e-2, 5e-2},
    (GPTJ, "prefix"): {2e-5, 1e-4, 2e-4, 4e-4},
}
CORE = {  # each notebook's runs, models, tasks and prompts
    "table1_main": (948, {XL, GPTJ}, TASKS, PROMPTS),
    "figure2_sequence_size": (948, {XL, GPTJ}, TASKS, PROMPTS),
    "table2_ablation": (240, {XL}, {"cb", "rte"}, PROMPTS),
    "table3_osgr": (120, {XL}, {"cb", "rte"}, PROMPTS),
    "table4_similarity": (150, {XL}, {"cb", "rte", "wic"}, {"p-tuning"}),
    "figure3_few_shot": (60, {XL}, {"cb", "rte", "wic"}, {"p-tuning"}),
    "beyond_core_with_gate": (80, {XL}, {"cb", "rte"}, {"p-tuning"}),
    "beyond_rope_prefix": (60, {GPTJ}, {"cb", "rte", "wic"}, {"prefix"}),
    "appendix_a_objective": (1, {XL}, {"cb"}, {"p-tuning"}),
}
IGATE = {  # each notebook's runs, tasks and gates
    "igate_table1_patterns": (60, {"mrpc"}, {"none"}),
    "igate_table2_main": (2270, {"mrpc", "qqp"}, {"none", "trained"}),
    "igate_table3_nli": (180, {"rte", "snli", "qnli"}, {"none", "trained"}),
    "igate_table4_ablation": (
        75,
        {"mrpc"},
        {"trained", "no-cnn", "no-sigmoid", "no-dense", "none"},
    ),
    "beyond_gate_controls": (120, {"mrpc", "qqp"}, {"trained", "frozen", "constant", "none"}),
    "igate_figure2_gate_weights": (30, {"mrpc", "qqp"}, {"trained"}),
    "igate_figure3_cosine": (30, {"mrpc", "qqp"}, {"trained"}),
    "igate_figure4_prompt_length": (450, {"mrpc"}, {"trained"}),
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """A notebook's plan, from its own cells run in this process, where no model can be loaded."""

    def refuse(*_, **__):
        raise AssertionError("A dry run loaded a model.")

    def make(name, **given):
        monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", refuse)
        given = {"profile": "paper", "runs_dir": tmp_path / "runs"} | given
        given |= {"dry_run": True, "figures_dir": tmp_path}
        with pytest.raises(SystemExit, match=r"^0$"):
            in_process(ROOT / "notebooks" / f"{name}.ipynb", tmp_path, **given)
        listing = tmp_path / given["profile"] / f"{name}_plan.csv"
        assert [path for path in tmp_path.rglob("*.*") if path != listing] == []
        return pd.read_csv(listing) if listing.exists() else None

    return make


@pytest.mark.parametrize("name", CORE)
def test_a_paper_grid_of_core_is_the_paper_s(plan, name):
    runs = plan(name)
    assert (len(runs), *(set(runs[key]) for key in ("model", "task", "prompt"))) == CORE[name]
    for run in runs.itertuples():
        assert run.learning_rate == RATES[run.model, run.prompt][run.sequence_size > 1]
        assert run.epochs == EPOCHS[run.task] if run.task in EPOCHS else run.steps == 20 * 78
        assert (run.batch_size, run.train_backbone) == (32, False)
    arm = ["model", "task", "prompt", "sequence_size", "objective", "sampling"]
    arm += ["gate", "rotate_prefix"]
    for (model, task, *_), seeds in runs.groupby(arm)["seed"]:
        count = {XL: (10, 5), GPTJ: (5, 3)}[model][task == "multirc"]
        assert list(seeds) == list(range(1 if name == "appendix_a_objective" else count))
    if len(runs) == 948:
        for (task, prompt), sizes in runs.groupby(["task", "prompt"])["sequence_size"]:
            assert set(sizes) == (
                {1, 2} if "multirc" in task or prompt == "prefix" else {1, 2, 3, 4}
            )


def test_the_search_for_rates_is_table_5_s(plan):
    runs = plan("table6_learning_rates")
    assert (len(runs), set(runs["task"]), set(runs["epochs"])) == (1160, {"cb"}, {30})
    assert runs.groupby(["model", "prompt"])["learning_rate"].agg(set).to_dict() == TABLE5
    assert set(runs["batch_size"]) == {32, 64}
    assert runs.groupby("model")["seed"].nunique().to_dict() == {XL: 2 * 10, GPTJ: 2 * 5}  # pilots


@pytest.mark.parametrize("name", IGATE)
def test_a_paper_grid_of_igate_is_the_paper_s(plan, name):
    runs = plan(name)
    assert (len(runs), set(runs["task"]), set(runs["gate"])) == IGATE[name]
    assert set(runs["model"]) == {"FacebookAI/roberta-large"} and runs["train_backbone"].all()
    assert set(runs["split"]) == {13, 21, 42, 87, 100}
    assert set(runs["seed"] - 1000 * runs["split"]) == {0, 1, 2}
    rates = {1e-5, 5e-5, 1e-4} if "figure4" in name else {5e-5}
    for task, soft in runs.query("prompt == 'p-tuning'").groupby("task"):
        assert set(soft["learning_rate"]) == rates
        schedule = soft[["steps", "batch_size", "backbone_learning_rate"]].drop_duplicates()
        assert schedule.to_numpy().tolist() == [[200 if task == "qqp" else 1000, 8, 1e-5]]
    assert set(runs.query("prompt == 'none'")["steps"]) <= {1000}
    if "figure4" in name:
        assert set(runs["template"].str.count("{soft}")) == set(range(1, 11))


@pytest.mark.parametrize(
    "name", ["figure1_method", "igate_figure1_method", "00_start_here", "your_data", "scorecard"]
)
def test_a_notebook_without_runs_stops_too(plan, name):
    assert plan(name) is None


@pytest.mark.parametrize("name", ["igate_table5_datasets", "speed"])
def test_measurements_are_listed_without_a_cost(plan, name):
    jobs = plan(name, profile="cpu", runs_dir=None)
    assert jobs["recorded"].all() and jobs["gpu_hours"].isna().all()


def test_only_what_is_missing_has_a_cost_and_it_is_near_the_recorded_one(plan):
    runs = plan("table1_main", profile="cpu", runs_dir=None, tasks="cb", seeds=[0, 99])
    assert list(runs["recorded"]) == list(runs["seed"] == 0) == list(runs["two_core_hours"] == 0)
    paths = (ROOT / "figures" / "runs").glob("cb-prefix-s?-seed?-*.json")
    origins = [json.loads(path.read_text())["provenance"] for path in paths]
    seconds = min(origin["seconds"] for origin in origins if origin["precision"] == "fp32")
    assert 3600 * runs["two_core_hours"].max() == pytest.approx(seconds, rel=0.3)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("table1_main", {"prompts": "prefix"}),
        ("table1_main", {"tasks": "cb"}),
        ("igate_table2_main", {"methods": "dart"}),
        ("igate_table2_main", {"splits": "13"}),
        ("igate_table3_nli", {"tasks": "snli"}),
        ("igate_table3_nli", {"tasks": "qnli"}),
    ],
)
def test_a_part_of_an_uneven_cpu_grid_needs_no_training(plan, name, given):
    assert plan(name, profile="cpu", runs_dir=None, **given)["recorded"].all()


def test_a_dry_run_shows_its_arms_and_seeds(plan, monkeypatch):
    shown = []
    monkeypatch.setattr("coregate.experiments.plan.display", shown.append)
    plan("beyond_core_controls", profile="cpu", seeds=12)
    (table,) = shown
    assert list(table["seeds"]) == ["0 to 11"] * 4
    assert table.index[1][-1] == "sequence_size=2, context=none"


def test_under_papermill_a_dry_run_succeeds_with_no_hub_and_no_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = {"profile": "paper", "dry_run": "true", "executor": "slurm"}
    printed, errors = execute(ROOT / "notebooks" / "table1_main.ipynb", tmp_path, **options)
    assert not errors
    assert "948 asked for, 0 recorded, 948 to run" in printed and "GPU hours" in printed
    assert not (tmp_path / "runs").exists()


def test_igate_s_grid_search_is_appendix_a2_s(plan):
    options = {"tasks": "mrpc", "methods": "igate", "splits": "13", "seeds": 1}
    trials = plan("igate_table2_main", grid_search=True, **options).iloc[:-1]
    trials["length"] = trials["template"].str.count("{soft}")
    space = ["batch_size", "learning_rate", "epochs", "length", "max_length", "eval_every"]
    assert trials[space].nunique().tolist() == [2, 3, 5, 10, 2, 2]
    assert len(trials.drop_duplicates(space)) == len(trials) == 1200
