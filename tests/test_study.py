"""Drawn training rows, the simple rules, and the plan."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from coregate import load_task, report
from coregate.experiments import core_run, study
from coregate.experiments.core import with_osgr
from coregate.experiments.sizes import trained_parameters
from coregate.runs import Draw, Run, RunStore, SimpleRules, sweep
from coregate.runs.retraining import difference
from coregate.runs.rules import predictions, with_rules
from support import ROOT

RECORDED = RunStore(ROOT / "figures" / "runs")
GPT2 = "openai-community/gpt2"


def test_each_seed_draws_its_own_balanced_rows_and_all_share_the_test_rows(sample):
    first, again, other = (Draw(seed, 12, test_rows=20).of(sample) for seed in (0, 0, 1))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert first.test_fingerprint == other.test_fingerprint and len(first.validation) == 20
    assert Counter(first.train["label"]) == {0: 4, 1: 4, 2: 4}


@pytest.mark.parametrize(("rows", "message"), [(10, "multiple of 3"), (300, "needs 100")])
def test_a_draw_that_the_classes_cannot_fill_is_refused(sample, rows, message):
    with pytest.raises(ValueError, match=message):
        Draw(0, rows).of(sample)


def test_a_pilot_draws_none_of_the_rows_that_it_is_scored_on(make, sample):
    task = Run(sample, make().settings, 30, draw=Draw(0, 24)).rows(sample)
    pairs = [{(r["premise"], r["hypothesis"]) for r in part} for part in task.splits.values()]
    assert [len(part) for part in pairs] == [24, 30] and not pairs[0] & pairs[1]


def test_runs_on_drawn_rows_are_paired_by_their_draw(make, tmp_path):
    def run(seed, size, rows=12):
        settings = make(steps=1, seed=seed, sequence_size=size).settings
        return Run("sample-nli", settings, draw=Draw(seed, rows))

    records = sweep([run(seed, size) for size in (1, 2) for seed in (0, 1)], tmp_path)
    assert len(report.gain(records[2:], records[:2]).by_seed) == 2
    assert records[0].draw == Draw(0, 12)
    assert softmax(records[0].scores, axis=1) == pytest.approx(
        np.array(records[0].probes["probabilities"]), abs=1e-4
    )
    assert report.score(records[:1], "log_loss").mean == pytest.approx(
        records[0].metrics["log_loss"]
    )


def test_the_rules_on_cb_are_as_worked_out(benchmarks):
    task = load_task("cb", benchmarks)
    right = {k: np.equal(p, task.validation["label"]).sum() for k, p in predictions(task).items()}
    assert right["dialogue rule"] == 38 and right.keys() >= {"TF-IDF", "hypothesis alone"}


def test_cb_was_not_learned():
    runs = [core_run("cpu", GPT2, "cb", "p-tuning", seed=seed) for seed in range(3)]
    rules = RECORDED.get(SimpleRules.beside(runs[0]))
    records = [with_rules(RECORDED.get(run), rules) for run in runs]
    assert report.rule_scores(records)["dialogue rule"] == pytest.approx(67.86, abs=0.01)
    assert not report.learned(records)


def test_every_recorded_run_of_the_plan_is_in_fp32_where_pinned_and_has_its_simple_rules():
    recorded = [run for runs in study.plan().values() for run in runs if RECORDED.has(run)]
    assert recorded
    for run in recorded:
        assert RECORDED.has(SimpleRules.beside(run))
        assert run.settings.precision in ("auto", RECORDED.get(run).provenance["precision"])


def test_the_plan_is_the_one_on_its_page():
    rows = re.findall(r"(?m)^\| (`\w+`[^|]*)\| (\d+) \|", (ROOT / "docs" / "study.md").read_text())
    stated = {tuple(re.findall(r"\w+", parts)): int(count) for parts, count in rows}
    assert {part for parts in stated for part in parts} == study.plan().keys()
    for parts, count in stated.items():
        assert sum(len(study.plan()[part]) for part in parts) == count
    for run in study.plan()["table1"]:
        assert run.draw == Draw(run.settings.seed, 256) and run.settings.steps_for(256) == 160


def test_a_loaded_benchmark_is_drawn_from_like_its_name(benchmarks):
    task = load_task("sst2", benchmarks)
    loaded, named = (core_run("cpu", GPT2, t, "prefix", seed=3) for t in (task, "sst2"))
    assert (loaded.settings, loaded.draw) == (named.settings, Draw(3, 256))
    namesake = core_run("cpu", GPT2, replace(task, labels=["a", "b"]), "prefix")
    assert (namesake.draw, namesake.settings.steps) == (None, 200)


def test_a_cell_ends_at_its_first_seed_with_a_missing_arm():
    grid = [run for run in study.plan()["table1"] if run.settings.prompt != "softprompt"]
    mine = [replace(run, settings=replace(run.settings, gate="trained")) for run in grid[:8:2]]
    elsewhere = core_run("cpu", GPT2, "rte", "p-tuning", seed=7)

    def is_recorded(run):
        s = run.settings
        return (s.prompt, s.seed, s.sequence_size) != ("p-tuning", 2, 2)

    kept = study.so_far([*grid, *mine, elsewhere], is_recorded)
    seeds = Counter((run.task, run.settings.prompt, run.settings.gate) for run in kept)
    assert list(seeds.values()) == [2 * 2, 2 * 12, 2, 1]


def test_ag_news_s_part_is_cut_from_a_complete_copy(benchmarks, monkeypatch):
    part = load_task("ag_news", benchmarks)
    complete = part.splits | {"train": part.train.select(np.arange(120_000) % len(part.train))}
    monkeypatch.setattr("coregate.data.tasks._from_folder", lambda *_: complete)
    assert load_task("ag_news@10429", benchmarks).fingerprint == part.fingerprint


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "prefix"},
        {"prompt": "p-tuning", "gate": "frozen"},
        {"prompt": "dart", "model": "roberta", "gate": "no-cnn", "train_backbone": True},
    ],
)
def test_an_old_record_s_parameters_are_counted_as_a_new_one_stores_them(make, tmp_path, options):
    (record,) = sweep([Run("sample-nli", make(steps=1, **options).settings)], tmp_path)
    assert trained_parameters(replace(record, metrics={})) == record.metrics["trained_parameters"]


def test_retraining_takes_the_record_s_precision_and_sets_it_among_the_seeds(
    make, tmp_path, monkeypatch, capsys
):
    runs = [Run("sample-nli", make(steps=3, seed=s, precision="auto").settings) for s in range(3)]
    flags = {"avx512_bf16": True}
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: flags)
    records = sweep(runs, tmp_path, device="cpu")
    flags.clear()
    (fresh,) = sweep(runs[:1], tmp_path, device="cpu", retrain=True)
    assert fresh.provenance["precision"] == records[0].provenance["precision"] == "bf16"
    told = capsys.readouterr().out
    assert "The first losses agree. The score lies within the spread of the 3 recorded" in told

    astray = replace(fresh, history=records[1].history, metrics={"accuracy": 100})
    assert re.search("first losses differ.*lies outside", difference(astray, records[0], records))


@pytest.mark.parametrize("task", ["sst2", "ag_news", "snli"])
def test_a_drawn_task_s_schedule_reaches_past_the_steps_whose_osgr_is_measured(task):
    run = with_osgr(core_run("cpu", GPT2, task, "p-tuning"), "cpu")
    rows = run.draw.train_rows
    assert run.settings.steps_for(rows) >= run.osgr.window(run.settings, rows)[-1]


def test_a_short_last_batch_counts_as_one_of_the_measured_steps():
    run = core_run("cpu", GPT2, "sst2", "p-tuning", batch_size=17)  # 16 steps an epoch
    assert with_osgr(run, "cpu").settings.epochs == 4
