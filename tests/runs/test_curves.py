"""Held-out curves: they are the scores along the way, and they change nothing."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from coregate import PromptClassifier, report
from coregate.runs import Curve, Draw, Run, sweep


@pytest.fixture
def run(make):
    settings = make(steps=5, batch_size=4, learning_rate=0.5).settings
    return Run("sample-nli", settings, draw=Draw(0, 12, dev_rows=6), curve=Curve(2))


def test_a_curve_changes_the_key_and_not_the_training(run, tmp_path):
    plain = replace(run, curve=None, draw=Draw(0, 12))
    followed, alone = sweep([run, plain], tmp_path)
    assert run.key != plain.key and followed.curve_steps == [2, 4, 5]
    assert [step["loss"] for step in followed.history] == [step["loss"] for step in alone.history]
    np.testing.assert_array_equal(followed.scores, alone.scores)
    with pytest.raises(ValueError, match="has no held-out curve"):
        alone.at(2)


def test_each_point_is_the_model_at_that_step_and_dev_rows_alone_stop_it(run, sample, tmp_path):
    task, model = run.draw.of(sample), PromptClassifier(**vars(run.settings), progress=False)
    assert not set(task.dev["hypothesis"]) & set(task.train["hypothesis"])
    test, dev_loss = {}, {}

    def look(entry):
        test[entry["step"]] = model.predict_proba(task.validation)
        of_truth = model.predict_proba(task.dev).to_numpy()[range(6), list(task.dev["label"])]
        dev_loss[entry["step"]] = -np.log(of_truth).mean()

    model.fit(task.train, on_step=look)
    (record,) = sweep([run], tmp_path)
    for step in record.curve_steps:
        np.testing.assert_allclose(softmax(record.at(step).scores, 1), test[step], atol=2e-3)
    best = min(record.curve_steps, key=dev_loss.get)
    assert record.early_stopped().metrics == record.at(best).metrics


def test_curves_have_intervals_and_paired_gains(run, tmp_path):
    arms = {"baseline": {"sequence_size": 1}, "CoRe": {"sequence_size": 2}}
    grid = [
        replace(run, settings=replace(run.settings, seed=seed, **arm))
        for arm in arms.values()
        for seed in (0, 1)
    ]
    records = sweep(grid, tmp_path)
    curves = report.curves(report.results(records, arms), ["task"], "baseline")
    assert list(curves["step"]) == [2, 4, 5] * 2
    last = curves.iloc[-1]
    assert last["auc_gain"].mean == pytest.approx(
        report.gain(records[2:], records[:2], "auc").mean, abs=0.2
    )
    figure = report.curve_plot(curves, ["task"], {"log_loss": "Loss"}, "Title")
    assert list(figure.axes[0].lines[1].get_ydata()) == [x.mean for x in curves["log_loss"][3:]]
