"""Intervals, verdicts, the papers' numbers and the files that a figure writes."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from coregate import Settings, report
from coregate.metrics import classification_metrics
from coregate.report.stats import Estimate, estimate
from coregate.runs import Record
from support import TEMPLATES, WORDS

LABELS = [0, 1, 1, 2]


def record(seed, predictions, fingerprint="a"):
    settings = Settings("model", TEMPLATES["p-tuning"], WORDS, seed=seed)
    metrics = classification_metrics(predictions, LABELS, 3)
    data = {"name": "toy", "fingerprint": fingerprint}
    return Record(
        1, "run", {"settings": settings.to_json()}, metrics, data, {}, predictions, LABELS
    )


def test_metrics_on_a_case_worked_by_hand():
    # F1 by class: 2/3, 1/2 and 0.
    assert classification_metrics([0, 0, 1, 1], LABELS, 3) == pytest.approx(
        {"accuracy": 50, "macro_f1": 100 * (2 / 3 + 1 / 2) / 3, "majority": 50}
    )


def test_the_standard_error_equals_the_bootstrap_s_exact_one():
    points = np.random.default_rng(0).normal(size=(3, 40)) + np.array([[0.0], [0.3], [0.5]])
    by_seed, by_row = points.mean(1), points.mean(0)
    residual = points - by_seed[:, None] - by_row
    variance = by_seed.var() / 3 + by_row.var() / 40 + residual.var() / 120
    found = estimate(points)
    margin = stats.t.ppf(0.975, 2) * math.sqrt(variance)
    assert (found.high - found.mean, found.mean - found.low) == pytest.approx(
        [margin] * 2, rel=0.04
    )


@pytest.mark.parametrize("seeds", [3, 5])
def test_without_an_effect_the_interval_covers_zero(seeds):
    rng = np.random.default_rng(seeds)

    def arm(difficulty):
        skill = rng.normal(0, 0.8, (seeds, 1))
        return 100.0 * (skill + difficulty + rng.logistic(size=(seeds, 56)) > 0)

    difficulties = rng.normal(0.7, 2, (100, 56))
    intervals = [estimate(arm(rows) - arm(rows)) for rows in difficulties]
    assert sum(found.low <= 0 <= found.high for found in intervals) >= 90


def test_a_gain_is_paired_by_seed_whatever_the_order():
    baseline = [record(0, [0, 0, 0, 0]), record(1, [0, 1, 0, 0])]
    better = [record(1, [0, 1, 1, 0]), record(0, [0, 1, 1, 2])]
    found = report.gain(better, baseline)
    assert (found.mean, found.by_seed) == (50, (75, 25))
    assert report.gain(baseline, baseline) == Estimate(0, 0, 0, (0, 0))


def test_unlike_runs_are_not_compared():
    with pytest.raises(ValueError, match="same seeds"):
        report.gain([record(0, LABELS)], [record(1, LABELS)])
    with pytest.raises(ValueError, match="fingerprints differ"):
        report.gain([record(0, LABELS)], [record(0, LABELS, "b")])
    with pytest.raises(ValueError, match="each seed once"):
        report.accuracy([record(0, LABELS)] * 2)


@pytest.mark.parametrize(
    ("low", "high", "claimed", "as_published", "expected"),
    [
        (0.1, 2, 5, True, "supported"),
        (0, 4.9, 5, False, "not seen at this scale"),
        (-3, 4.9, 5, True, "contradicted"),
        (-3, 5, 5, True, "inconclusive"),
        (-3, -1, -2, False, "no gain claimed"),
        (1, 2, -2, False, "supported"),
        (1, 2, math.nan, False, "not in the paper"),
    ],
)
def test_verdicts(low, high, claimed, as_published, expected):
    effect = Estimate((low + high) / 2, low, high, (low, high))
    assert report.verdict(effect, claimed, as_published=as_published) == expected


def test_one_seed_gives_no_interval_and_no_verdict():
    effect = report.gain([record(0, LABELS)], [record(0, [0] * 4)])
    assert (f"{effect:+.1f}", report.verdict(effect, 5)) == ("+75.0", "no verdict from one seed")


def test_a_summary_flags_collapse_and_shows_the_majority():
    runs = report.results([record(0, [1] * 4), record(1, LABELS)])
    (row,) = report.summary(runs, ["task"]).itertuples()
    assert (row.seeds, row.collapsed, row.majority) == (2, 1, 50)
    assert row.accuracy == Estimate(75, 0, 100, (50, 100))


def test_table_1_prints_the_best_sequence_size_in_41_of_42_cells():
    cell = ["model", "method", "task"]
    sizes = pd.concat(report.published(f"core_table{n}") for n in (7, 8, 9))
    best = sizes[sizes["sequence_size"] > 1].groupby(cell)["value"].max()
    printed = report.published("core_table1").query("variant == 'core'").set_index(cell)["value"]
    differs = (best - printed).abs() > 0.005
    assert (len(differs), list(differs[differs].index)) == (42, [("gpt-j", "prefix", "wsc")])


def test_a_figure_plots_and_saves_the_numbers_it_was_given(tmp_path):
    ours = Estimate(60.0, 50.0, 70.0, (55.0, 65.0))
    table = pd.DataFrame({"arm": ["a", "b"], "gain": [math.nan, ours]})
    files = []
    for folder in ("first", "second"):
        with plt.rc_context():
            report.use_style()
            figure, ax = plt.subplots()
            report.interval_plot(ax, [r"$\oops$"], [ours], ["core"], [81.0], (40.0, "majority"))
            report.save_figure(figure, table, tmp_path / folder / "figure")
        plt.close(figure)
        files.append({path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()})
    plotted = [list(line.get_xdata()) for line in ax.lines]
    assert plotted == [[40, 40], [50, 70], [60], [55, 65], [81]]
    assert files[0]["figure.csv"].decode().splitlines() == [
        "arm,gain,gain_low,gain_high,gain_by_seed",
        "a,,,,",
        'b,60.0,50.0,70.0,"[55.0, 65.0]"',
    ]
    assert sorted(files[0]) == ["figure.csv", "figure.pdf", "figure.png"]
    assert files[0] == files[1]


def test_the_interval_over_seeds_is_student_s():
    found = report.over_seeds([1, 2, 6])  # the standard error is the root of 7/3, and t is 4.303
    assert (found.mean, found.low, found.high) == pytest.approx((3, -3.572, 9.572), abs=1e-3)
    assert f"{report.over_seeds([2])}" == "2.0"
