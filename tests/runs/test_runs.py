"""The run store: what is a hit, what is a miss, and what survives a failure."""

import json
import re
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

from coregate import Settings, Task, report
from coregate.runs import Measurement, Run, RunStore, making, sweep
from coregate.runs.jobs import RECIPE
from coregate.runs.retraining import difference
from support import TEMPLATES, WORDS, write_cb


@pytest.fixture
def run(tiny):
    def build(task="sample-nli", prompt="softprompt", holdout=0, **options):
        defaults = {"model": tiny["gpt2"], "template": TEMPLATES[prompt], "label_words": WORDS}
        defaults |= {"steps": 2, "batch_size": 4, "precision": "fp32"}
        return Run(task, Settings(prompt=prompt, **defaults | options), holdout=holdout)

    return build


def test_a_sweep_trains_what_is_missing_and_reads_the_rest(run, tmp_path, capsys):
    (fresh,) = sweep([run()], tmp_path)
    cached, other, again = sweep([run(), run(seed=1), run()], tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        "1 asked for: 0 recorded, 1 to run.",
        "2 asked for: 1 recorded, 1 to run.",
    ]
    assert fresh == cached == again != other
    assert len(list(tmp_path.iterdir())) == 2


def test_a_record_has_the_documented_keys_and_no_text(run, tmp_path, sample):
    sweep([run(max_length=30)], tmp_path)
    (path,) = tmp_path.iterdir()
    stored = json.loads(path.read_text())
    assert stored["format"] == 2
    assert stored["labels"] == list(sample.validation["label"])
    hits = np.equal(stored["predictions"], stored["labels"])
    assert stored["metrics"]["accuracy"] == pytest.approx(100 * hits.mean())
    assert stored["history"]["step"] == [1, 2]
    assert stored["data"]["rows"] == {"train": 87, "test": 57}
    assert stored["data"]["truncated"]["train"] > 0
    assert stored["config"]["settings"]["max_length"] == 30
    wanted = {"commit", "model_revision", "versions", "hardware", "precision", "seconds"}
    assert wanted <= stored["provenance"].keys()
    assert not any(text in path.read_text() for text in sample.validation["premise"])


@pytest.mark.parametrize("prompt", ["softprompt", "p-tuning"])
def test_a_run_is_scored_again_from_its_stored_vectors(run, tmp_path, sample, prompt):
    (record,) = sweep([run(prompt=prompt)], tmp_path)
    model = record.classifier(progress=False)
    assert model.predict(sample.validation) == record.predictions
    found = model.predict_proba(sample.validation)
    np.testing.assert_allclose(found, record.probes["probabilities"], atol=1e-4)


def test_retraining_reports_the_difference_and_keeps_the_record(run, tmp_path, capsys):
    (first,) = sweep([run()], tmp_path, device="cpu")
    (path,) = tmp_path.iterdir()
    stored = path.read_bytes()
    (again,) = sweep([run()], tmp_path, retrain=True, device="cpu")
    assert "(+0.00); 0 of 57 predictions differ" in capsys.readouterr().out
    assert (again.history, again.probes) == (first.history, first.probes)
    assert path.read_bytes() == stored


@pytest.mark.parametrize("other", [{"precision": "bf16"}, {"hardware": "an abacus"}, {}])
def test_a_retrained_run_that_differs_names_another_machine(run, tmp_path, other):
    (fresh,) = sweep([run()], tmp_path, device="cpu")
    elsewhere = replace(fresh, provenance=fresh.provenance | other)
    assert "rounding" not in difference(fresh, elsewhere)

    changed = [(fresh.predictions[0] + 1) % 3, *fresh.predictions[1:]]
    told = difference(fresh, replace(elsewhere, predictions=changed))
    assert "1 of 57 predictions differ" in told
    assert ("rounding differs" in told) == bool(other)
    assert all(value in told for value in other.values())


def test_whatever_changes_the_result_changes_the_key(run, tiny, monkeypatch):
    variants = [
        run(),
        run(seed=1),
        run(steps=3),
        run(holdout=9),
        run(precision="bf16"),
        run(sequence_size=2),
        run(model=tiny["llama"]),
        run(task="cb"),
        run(task="cb@100"),
        run(label_words={1: "no", 0: "yes", 2: "maybe"}),
    ]
    keys = [variant.key for variant in variants]
    monkeypatch.setattr("coregate.runs.jobs.RECIPE", RECIPE + 1)
    assert len({*keys, run().key}) == len(variants) + 1


def test_defaults_and_number_types_do_not_change_the_key(run):
    @dataclass(frozen=True)
    class Later(Settings):
        novelty: str = "none"

    plain = run()
    assert run(seed=np.int64(0), max_length=256).key == plain.key
    assert replace(plain, settings=Later(**vars(plain.settings))).key == plain.key
    assert replace(plain, settings=Later(**vars(plain.settings), novelty="on")).key != plain.key


def test_editing_one_cell_of_a_file_misses_the_cache(run, rows, tmp_path):
    def key():
        pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
        files = [tmp_path / "rows.csv"] * 2
        task = Task.from_rows("mine", *files, fields=["premise", "hypothesis"], labels=[0, 1, 2])
        return run(task).key

    before = key()
    assert key() == before
    rows[3]["premise"] += "!"
    assert key() != before


def test_new_weights_in_a_model_folder_miss_the_cache(run, make, tmp_path):
    model = make()
    model.backbone.save_pretrained(tmp_path)
    before = run(model=tmp_path).key
    model.backbone.get_input_embeddings().weight.data += 1
    model.backbone.save_pretrained(tmp_path)
    assert run(model=tmp_path).key != before


def test_a_benchmark_record_is_found_without_the_data(run, rows, tmp_path):
    job, store = run("cb@7+7"), tmp_path / "runs"
    recorded = sweep([job], store, data_dir=write_cb(tmp_path / "data", rows))
    assert sweep([job], store, data_dir=tmp_path / "absent") == recorded


def test_other_data_is_never_mixed_in(run, rows, tmp_path, capsys):
    store, data = tmp_path / "runs", write_cb(tmp_path / "a", rows)
    with pytest.raises(ValueError, match=r"partial.*ask for the task 'cb@7\+7'"):
        sweep([run("cb")], store, data_dir=data)
    sweep([run("cb@7+7")], store, data_dir=data)
    edited = write_cb(tmp_path / "b", rows[::-1])
    with pytest.raises(ValueError, match="fingerprints differ"):
        sweep([run("cb@7+7"), run("cb@7+7", seed=1)], store, data_dir=edited)
    assert len(list(store.iterdir())) == 1
    sweep([run("cb@7+7", seed=1)], store, data_dir=edited)
    with pytest.raises(ValueError, match="fingerprints differ"):
        report.results(list(RunStore(store)))
    sweep([run("cb@7+7")], store, data_dir=edited, retrain=True)
    assert "not comparable" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "rte"}, "Cannot load rte"),
        ({"template": "{soft}{question}{answer}"}, r"reads \['question'\]"),
        ({"label_words": {0: "yes", 1: "no"}}, r"label ids \[0, 1, 2\]"),
        ({"sequence_size": 16, "batch_size": 16}, "lower sequence_size"),
        ({"holdout": 500}, "Cannot hold out 500"),
        ({"eval_every": 1, "patience": 1}, "need the dev rows of a few-shot split"),
    ],
)
def test_a_bad_run_stops_the_sweep_before_any_training(run, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        sweep([run(), run(**options)], tmp_path, data_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_store_is_refused_before_training(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Choose another runs_dir"):
        sweep([run()], tmp_path / "file" / "runs")


def test_an_interrupted_write_leaves_finished_runs_and_nothing_else(run, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    sweep([run()], tmp_path)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep([run(), run(seed=1)], tmp_path)
    assert list(tmp_path.iterdir()) == [RunStore(tmp_path).path(run())]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 1, "ki', "damaged"), ('{"format": 1}', "damaged"), ('{"format": 3}', "Upgrade")],
)
def test_an_unreadable_record_is_named_and_left_alone(run, tmp_path, content, message):
    path = RunStore(tmp_path).path(run())
    path.write_text(content)
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        sweep([run()], tmp_path)
    assert path.read_text() == content


def test_a_measurement_is_taken_once_for_each_set_of_options(tmp_path, capsys):
    def count(task, label):
        return {"rows": task.train["label"][:].count(label)}

    for label in (0, 1, 0):
        (record,) = sweep([Measurement("sample-nli", "count", count, {"label": label})], tmp_path)
    assert capsys.readouterr().out.count("1 to run") == 2
    assert (record.metrics, record.predictions) == ({"rows": 29}, [])


def test_a_measurement_that_finds_nothing_is_recorded_too(tmp_path):
    sweep([Measurement("sample-nli", "nothing", lambda task: {})], tmp_path)
    assert [record.metrics for record in RunStore(tmp_path)] == [{}]


def test_one_bar_follows_the_whole_sweep(run, tmp_path, capsys):
    sweep([run(steps=3), run(steps=3, seed=1)], tmp_path)
    shown = capsys.readouterr().err
    assert "Run 1 of 2, sample-nli, seed=0" in shown
    assert re.search(r"Run 2 of 2, sample-nli, seed=1: +50%.* left", shown)
    assert "Training" not in shown


def test_a_run_reports_each_step_as_a_share_of_its_work(run, sample):
    shares = []
    making.make(run(steps=4), sample, torch.device("cpu"), shares.append)
    assert len(shares) == 4 and 0.5 < sum(shares) < 1  # the rest is the scoring


def test_a_moved_model_folder_finds_its_records_under_its_new_name(run, tiny, tmp_path, capsys):
    moved = shutil.copytree(tiny["gpt2"], tmp_path / "moved")
    sweep([run()], tmp_path / "runs")
    records = sweep([run(model=moved), run(model=moved, seed=1)], tmp_path / "runs")
    assert "1 recorded, 1 to run" in capsys.readouterr().out
    assert set(report.results(records)["model"]) == {str(moved)}
