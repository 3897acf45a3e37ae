"""The interval and the verdicts."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from coregate import report
from coregate.report import Estimate
from coregate.report.metrics import by_row
from coregate.report.verdicts import rule_scores
from coregate.runs.record import array_to_json
from support import record


def test_the_interval_on_a_case_worked_by_hand():
    # The seeds' means are 2 and 4, so A is 6. The rows' are 0.5, 3 and 5.5, so B is 12.5. E is 0.5.
    found = report.estimate(np.array([[0, 2, 4], [1, 4, 7]]))
    half_width = math.sqrt(12.7062**2 * 6 / 6 + 4.3027**2 * (12.5 - 0.5) / 6)
    assert (found.mean, found.high - 3, 3 - found.low) == pytest.approx(
        (3, half_width, half_width), rel=1e-4
    )


@pytest.mark.parametrize(("seeds", "rows"), [(3, 56), (20, 872)])
@pytest.mark.parametrize(
    ("metric", "seed_spread"), [("accuracy", 0.2), ("accuracy", 1), ("f1", 0.5)]
)
def test_without_an_effect_the_interval_covers_zero_93_to_98_times_in_100(
    seeds, rows, metric, seed_spread
):
    rng, blank = np.random.default_rng(seeds), record(0, [0, 1], labels=[0, 1])

    def arm(labels, difficulty):
        liking = rng.normal(0, 0.5, rows)  # a method's own easy rows, the same for all its seeds
        skill = rng.normal(0, seed_spread, (seeds, 1))
        right = skill + difficulty + liking + rng.logistic(size=(seeds, rows)) > 0
        runs = [
            replace(blank, predictions=p, labels=labels)
            for p in right * (2 * labels - 1) + 1 - labels
        ]
        return np.array([by_row(run, metric) for run in runs])

    covered = []
    for _ in range(1000):
        task = rng.integers(2, size=rows), rng.normal(0.7, 2, rows)
        found = report.estimate(arm(*task) - arm(*task))
        covered.append(found.low <= 0 <= found.high)
    assert 0.93 <= np.mean(covered) <= 0.98


def test_across_tasks_the_rows_parts_add():
    points = np.random.default_rng(0).normal(size=40)

    def term(task):
        runs = [record(seed, [0] * 40, task, [0, 1] * 20, task) for seed in range(3)]
        return 0.5, runs, lambda run: points

    one, two = (report.contrast(map(term, tasks)) for tasks in (["cb", "cb"], ["cb", "rte"]))
    assert one.mean == pytest.approx(points.mean()) == two.mean
    half_width = stats.t.ppf(0.975, 39) * stats.sem(points)
    assert one.high - one.mean == pytest.approx(half_width)
    assert two.high - two.mean == pytest.approx(half_width / math.sqrt(2))


def test_a_score_on_few_rows_has_a_binomial_interval():
    labels = [0, 1] * 4
    found = report.score([record(seed, labels, labels=labels) for seed in range(3)], "accuracy")
    assert (found.mean, found.low, found.high) == pytest.approx((100, 67.56, 100), abs=0.01)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_rows_points_average_to_scikit_learn_s_scores(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=200)
    scores = torch.tensor(rng.normal(size=(200, classes)) + np.eye(classes)[labels]).round(
        decimals=1
    )
    run = record(0, scores.argmax(1).tolist(), labels=labels.tolist())
    run = replace(run, probes={"scores": array_to_json(scores.numpy())})
    p = scores.softmax(1).numpy()
    auc = roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert report.score([run], "auc").mean == pytest.approx(100 * auc, abs=0.1)
    assert report.score([run], "log_loss").mean == pytest.approx(
        -np.log(p[range(200), labels]).mean()
    )
    if classes == 2:
        assert report.score([run], "f1").mean == pytest.approx(
            100 * f1_score(labels, run.predictions)
        )


def test_rows_with_one_stored_probability_tie_however_the_other_classes_share_the_rest():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=200)
    p = (1 + random.multinomial(17, [1 / 3] * 3, size=200)) / 20
    run = record(0, p.argmax(1).tolist(), labels=labels.tolist())
    run = replace(run, probes={"probabilities": p.tolist()})
    auc = roc_auc_score(labels, p, multi_class="ovr")
    assert report.score([run], "auc").mean == pytest.approx(100 * auc, abs=1e-9)


def test_auc_tells_rows_apart_whose_probabilities_are_saturated():
    scores = torch.tensor([[0.0, 20], [0, 30], [0, 25], [0, 40]])
    run = replace(
        record(0, [1] * 4, labels=[0, 1, 0, 1]), probes={"scores": array_to_json(scores.numpy())}
    )
    assert report.score([run], "auc").mean == 100


@pytest.mark.parametrize(
    ("low", "high", "claimed", "options", "expected"),
    [
        (0.1, 6, 5, {}, "supported"),
        (0.1, 1.5, 5, {}, "supported, below the paper's size"),
        (-3, -0.1, 5, {}, "harm"),
        (-1.5, -0.1, -2, {}, "harm"),
        (-0.45, 0.36, math.nan, {}, "no effect"),
        (-2, 2, 5, {"as_published": True}, "no effect"),
        (-1, 1, 0.5, {"margin": 0.5}, "inconclusive"),
        (0, 4.9, 5, {}, "not seen at this scale"),
        (-3, 4.9, 5, {"as_published": True}, "contradicted"),
        (-3, 5, 5, {"as_published": True}, "inconclusive"),
        (-3, 0.1, math.nan, {}, "inconclusive"),
        (1, 2, -2, {}, "a gain, where the paper has none"),
        (1, 2, math.nan, {}, "supported"),
        (0, 0, 5, {}, "no verdict: the arms never differ"),
        (1, 9, 5, {"learned": False}, "not learned"),
    ],
)
def test_verdicts(low, high, claimed, options, expected):
    effect = Estimate((low + high) / 2, low, high, (low, high))
    assert report.verdict(effect, claimed, **options) == expected


def test_a_task_is_learned_only_if_the_best_rule_is_clearly_beaten():
    labels = [0, 1] * 100

    def wrong_on(count):
        return [1 - label for label in labels[:count]] + labels[count:]

    run = replace(record(0, wrong_on(40), labels=labels), probes={})
    assert report.learned([run])
    for rule_errors, expected in ((70, True), (42, False), (20, False)):
        beside = replace(run, probes={"rules": {"TF-IDF": wrong_on(rule_errors)}})
        assert report.learned([beside]) == expected
        assert next(iter(rule_scores([beside]))) == "TF-IDF"


def test_a_test_set_of_one_class_has_no_auc_and_the_rules_have_none():
    probes = {"scores": array_to_json(np.eye(2))}
    runs = [replace(record(seed, [0, 1], labels=[1, 1]), probes=probes) for seed in range(2)]
    assert math.isnan(report.score(runs, "auc").mean)
    with pytest.raises(ValueError, match="Unknown metric for the simple rules 'auc'"):
        report.learned(runs, "auc")


def test_f1_must_also_beat_always_answering_yes():
    labels = [0] * 120 + [1] * 80
    run = record(0, [1] * 199 + [0], labels=labels)
    assert rule_scores([run], "f1") == pytest.approx({"always yes": 400 / 7, "majority class": 0})
    assert not report.learned([run], "f1")
