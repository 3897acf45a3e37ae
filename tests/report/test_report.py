"""Pairing runs, the papers' numbers and the files that a figure writes."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from coregate import report
from coregate.report.intervals import Estimate
from coregate.utils.metrics import classification_metrics
from support import record

LABELS = [0, 1, 1, 2]


def test_metrics_on_a_case_worked_by_hand():
    # F1 by class: 2/3, 1/2 and 0.
    assert classification_metrics([0, 0, 1, 1], LABELS, 3) == pytest.approx(
        {"accuracy": 50, "macro_f1": 100 * (2 / 3 + 1 / 2) / 3, "majority": 50}
    )


def test_a_contrast_refuses_two_copies_of_one_benchmark():
    terms = [(1, [record(0, LABELS, copy, name="cb")], "accuracy") for copy in "ab"]
    with pytest.raises(ValueError, match="fingerprints differ"):
        report.contrast(terms)


def test_a_gate_s_changed_predictions_are_counted_over_all_runs():
    def gated(seed, **controls):
        gate = {name: {"predictions": found} for name, found in controls.items()}
        return replace(record(seed, LABELS), probes={"gate": gate | {"mean": [0.5], "std": [seed]}})

    runs = [gated(0, swapped=[0, 1, 1, 0]), gated(1, swapped=[1, 0, 1, 2], jittered=[0, 0, 1, 2])]
    (row,) = report.gate_swaps(report.results(runs), ["task"]).itertuples()
    assert (row.spread, row.predictions, row.another_gate, row.rounding_alone) == (0.5, 8, 3, 1)


def test_reading_records_and_comparing_them_loads_no_model_library():
    program = """
import sys
from coregate.report import compare
from coregate.experiments import Cell, Experiment
experiment = Experiment("test", {"data_dir": None})
arms = {"baseline": {"sequence_size": 1}, "CoRe": {"sequence_size": 2}}
compare(experiment.results(experiment.grid([Cell("cb")], arms), arms), ["task"], "baseline")
assert not {"torch", "transformers", "datasets"} & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"COREGATE_DATA": ""}
    )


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
        report.score([record(0, LABELS)] * 2, "accuracy")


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
            report.interval_plot(ax, [r"$\oops$"], [ours], ["core"], [81.0], 40.0)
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
    assert sorted(files[0]) == ["figure.csv", "figure.pdf", "figure.png", "figure.tex"]
    assert files[0] == files[1]


def test_the_interval_over_seeds_is_student_s():
    found = report.over_seeds([1, 2, 6])  # the standard error is the root of 7/3, and t is 4.303
    assert (found.mean, found.low, found.high) == pytest.approx((3, -3.572, 9.572), abs=1e-3)
    assert f"{report.over_seeds([2])}" == "2.0"


def test_differences_that_cancel_print_without_a_minus():
    assert f"{report.over_seeds([0.3 - 0.1 - 0.2]):+.1f}" == "+0.0"
    assert f"{report.over_seeds([0.3 - 0.1 - 0.2] * 2):+.1f}" == "+0.0 [+0.0, +0.0]"


@pytest.mark.parametrize(
    ("low", "high", "spec", "shown"),
    [
        (-4.3, -0.02, "+.1f", "[-4.3, -0.02]"),
        (-4.3, 0.02, "+.1f", "[-4.3, +0.02]"),
        (-0.004, 4.3, ".2f", "[-0.004, 4.30]"),
        (0.049, 4.3, "+z.1f", "[+0.05, +4.3]"),
        (0, 4.3, "", "[0.0, 4.3]"),
    ],
)
def test_a_printed_interval_shows_whether_it_covers_zero(low, high, spec, shown):
    assert format(report.Estimate((low + high) / 2, low, high, ()), spec).endswith(shown)


@pytest.mark.parametrize("index", ["model", ["model", "task"]])
@pytest.mark.parametrize(
    ("models", "shown"),
    [
        (["openai-community/gpt2", "my/folder/", "."], ["gpt2", "folder", "."]),
        (["first/model", "second/model"], ["first/model", "second/model"]),
    ],
)
def test_a_table_shortens_the_names_of_models_that_stay_distinct(index, models, shown):
    table = pd.DataFrame({"model": models, "task": "cb", "score": 1.0}).set_index(index)
    assert list(report.readable(table).index.get_level_values("model")) == shown
    assert list(table.index.get_level_values("model")) == models
