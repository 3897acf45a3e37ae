"""The one-step generalization ratio."""

from dataclasses import replace

import pytest
import torch

from coregate import Task, report
from coregate.runs import Osgr, Run, sweep
from coregate.runs.probes import osgr_drops
from reference import Reference


@pytest.fixture
def task(rows, sample):
    test = sample.validation.to_list()[:4]
    return Task.from_rows("few", rows[:6], test, fields=sample.fields, labels=[0, 1, 2])


def test_a_case_worked_by_hand():
    history = [
        {"step": 1},
        {"step": 2, "validation_loss": 1.0, "next_batch_loss": 2.0, "row_losses": [1, 1]},
        {"step": 3, "validation_loss": 0.75, "batch_loss": 1.0, "next_batch_loss": 1.5},
        {"step": 4, "validation_loss": 0.875, "batch_loss": 1.25, "row_losses": [0.75, 1]},
        {"step": 5},
    ]
    drops = osgr_drops(history)
    assert drops.pop("row_drops") == [0.25, 0]
    assert drops == {"steps": [3, 4], "batch_drops": [1, 0.25], "validation_drops": [0.25, -0.125]}
    assert report.osgr(drops) == (0.25 - 0.125) / (1 + 0.25)
    assert report.osgr(drops, "mean of ratios") == (0.25 / 1 - 0.125 / 0.25) / 2


@pytest.mark.parametrize("size", [1, 2])
def test_the_drops_equal_those_of_plain_transformers(make, task, tmp_path, size):
    model = make(sequence_size=size, epochs=3, batch_size=4)
    (record,) = sweep([Run(task, model.settings, osgr=Osgr(3, after_epochs=1))], tmp_path)

    reference, prompts = Reference(model), {}
    reference.settings = replace(model.settings, sequence_size=1)
    model.fit(
        task.train, on_step=lambda e: prompts.update({e["step"]: model.prompt().detach().clone()})
    )

    @torch.no_grad()
    def drop(step, rows):
        losses = []
        for vectors in (prompts[step - 1], prompts[step]):
            reference.prompt = vectors.clone
            losses.append(reference.loss(rows.to_list()).item())
        return losses[0] - losses[1]

    drops = record.probes["osgr"]
    assert drops["steps"] == [3, 4, 5]
    on_batch = [drop(step, task.train.select(model.batches[step - 1])) for step in (3, 4, 5)]
    assert drops["batch_drops"] == pytest.approx(on_batch, abs=1e-4)
    on_validation = [drop(step, task.validation) for step in (3, 4, 5)]
    assert drops["validation_drops"] == pytest.approx(on_validation, abs=1e-4)
    by_row = [sum(drop(s, task.validation.select([i])) for s in (3, 4, 5)) for i in range(4)]
    assert drops["row_drops"] == pytest.approx(by_row, abs=1e-4)

    without_rows = {name: values for name, values in drops.items() if name != "row_drops"}
    for stored in (record, replace(record, probes={"osgr": without_rows})):
        assert report.osgr_by_row(stored).mean() == pytest.approx(report.osgr(drops), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"model": "roberta", "train_backbone": True}])
def test_measuring_leaves_training_unchanged(make, task, tmp_path, options):
    settings = make(epochs=3, batch_size=4, **options).settings
    plain, measured = sweep([Run(task, settings), Run(task, settings, osgr=Osgr(3, 1))], tmp_path)
    assert "osgr" not in plain.probes
    assert [step["loss"] for step in plain.history] == [step["loss"] for step in measured.history]
    assert plain.probes["probabilities"] == measured.probes["probabilities"]


@pytest.mark.parametrize("architecture", ["gpt2", "roberta"])
def test_loss_is_the_training_loss_of_rows_read_alone(make, rows, architecture):
    model = make(model=architecture)
    assert model.loss(rows) == pytest.approx(model.backward(rows), rel=1e-5)


def test_a_run_too_short_to_measure_is_refused(make, task, tmp_path):
    with pytest.raises(ValueError, match="needs 106 steps, and this run takes 6"):
        sweep([Run(task, make(epochs=3, batch_size=4).settings, osgr=Osgr())], tmp_path)
