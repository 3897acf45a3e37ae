"""A dry run's estimate."""

import numpy as np
import pandas as pd
import pytest

from coregate import load_task
from coregate.classifier.encoding import Encoder
from coregate.classifier.engine.loading import inspect_model
from coregate.data.catalog import BENCHMARKS
from coregate.experiments import Cell, Experiment, core_settings, plan

GPTJ = "EleutherAI/gpt-j-6b"


def test_a_run_s_operations_worked_by_hand():
    (run, *_) = Experiment("test", {"profile": "paper"}).runs(Cell("rte", model=GPTJ))
    weights, tokens = 12 * 28 * 4096**2, 70
    assert plan.operations(run) == pytest.approx(weights * tokens * (4 * 20 * 2490 + 2 * 277))


@pytest.mark.parametrize("name", ["cb", "rte", "wsc", "wic", "copa", "sst2", "snli-binary"])
def test_the_token_counts_are_the_data_s(benchmarks, name):
    settings = core_settings("paper", "openai-community/gpt2", name, "p-tuning")
    encoder = Encoder(settings, *reversed(inspect_model(settings.model)))
    examples = encoder.encode(load_task(name, benchmarks).train.to_list()[:5000:5])
    mean = np.mean([len(example.ids) for example in examples])
    assert mean == pytest.approx(BENCHMARKS[name].tokens, rel=0.15)


@pytest.mark.parametrize(
    ("where", "unit", "how"),
    [
        ({"device": "cpu"}, "hours on this CPU", "timed on cpu"),
        ({"executor": "slurm"}, "GPU hours", "an assumed"),
    ],
)
def test_a_dry_run_has_a_line_for_each_model_and_task(tmp_path, capsys, tiny, where, unit, how):
    parameters = {"dry_run": True, "figures_dir": tmp_path, "runs_dir": tmp_path, **where}
    experiment = Experiment("test", parameters)
    cells = [Cell(task, model=str(tiny["gpt2"])) for task in ("cb", "rte")]
    with pytest.raises(SystemExit, match="0"):
        experiment.sweep(experiment.grid(cells, {"a": {}, "b": {"sequence_size": 2}}))
    printed = capsys.readouterr().out
    assert "12 asked for, 0 recorded, 12 to run" in printed
    assert unit in printed and how in printed
    assert len(printed.splitlines()) < 12
    listing = pd.read_csv(tmp_path / "cpu" / "test_plan.csv")
    assert len(listing) == 12 and (listing[["hours", "memory_gb"]] > 0).all(axis=None)
