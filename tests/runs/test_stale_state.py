"""Stored state is used only when it is whole and still applies."""

import errno
import io
import json
import os
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from coregate import PromptClassifier
from coregate.experiments import core_run
from coregate.runs import Measurement, RunStore, sweep
from coregate.runs.record import read_record, write_record
from support import ROOT, run_cell, tiny_grid, write_cb

RECORD = min((ROOT / "figures" / "runs").glob("sst2-draw0-p-tuning-s1-*.json"))


def interrupted(model, rows, folder):
    def stop(entry):
        if entry["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.fit(rows, on_step=stop, checkpoint_dir=folder, checkpoint_seconds=0)


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def own_copy(tiny, tmp_path):
    return shutil.copytree(tiny["gpt2"], tmp_path / "gpt2")


def change_one_weight(folder):
    """One that the sampled fingerprint does not look at."""
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][0, 1] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def change_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"activation_function": "relu"}))


def test_a_layer_frozen_by_hand_makes_a_fresh_run(make, rows, tmp_path):
    options = {"model": "roberta", "train_backbone": True, "steps": 4}
    interrupted(make(**options), rows, tmp_path)
    model = make(**options)
    model.backbone.base_model.encoder.layer[0].requires_grad_(False)
    assert model.fit(rows, checkpoint_dir=tmp_path).resumed_at == 0
    assert make(**options).fit(rows, checkpoint_dir=tmp_path).resumed_at == 2


@pytest.mark.parametrize("change", [change_one_weight, change_the_config])
def test_a_changed_backbone_folder_is_noticed(make, rows, own_copy, tmp_path, change):
    interrupted(model := make(model=own_copy, steps=4), rows, tmp_path / "checkpoints")
    model.save(tmp_path / "model")
    change(own_copy)
    fresh = make(model=own_copy, steps=4).fit(rows, checkpoint_dir=tmp_path / "checkpoints")
    assert fresh.resumed_at == 0
    with pytest.raises(ValueError, match=r"does not have the weights|config\.json in .* changed"):
        PromptClassifier.load(tmp_path / "model")


def test_a_checkpoint_with_one_changed_byte_is_refused(make, rows, tmp_path):
    interrupted(make(steps=4), rows, tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        make(steps=4).fit(rows, checkpoint_dir=tmp_path)


def test_truncated_weights_are_named(make, own_copy):
    os.truncate(own_copy / "model.safetensors", 5000)
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        make(model=own_copy)


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["predictions"].pop(),
        lambda record: record.pop("labels"),
        lambda record: record["probes"]["probabilities"].pop(),
        lambda record: record["probes"]["scores"].update(float32_base64="AAAAAA=="),
        lambda record: record["metrics"].pop("accuracy"),
        lambda record: record["data"].pop("fingerprint"),
        lambda record: record["config"].pop("settings"),
        lambda record: record["metrics"].pop("log_loss"),
        lambda record: record.update(predictions=None),
        lambda record: record.update(predictions=[None] * len(record["labels"])),
        lambda record: record.update(predictions=[7] * len(record["labels"])),
        lambda record: record.update(format="1"),
        lambda record: record.update(history=[{"step": 1, "loss": "low"}]),
        lambda record: record["provenance"].pop("precision"),
    ],
)
def test_a_record_with_a_missing_or_short_field_is_named(tmp_path, damage):
    damage(record := json.loads(RECORD.read_text()))
    (tmp_path / "broken.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"broken\.json is damaged"):
        read_record(tmp_path / "broken.json")


@pytest.mark.parametrize("through", ["data_dir", "COREGATE_DATA"])
def test_a_corrected_row_is_never_answered_with_the_old_record(
    tiny, rows, tmp_path, monkeypatch, through
):
    def ask(folder):
        monkeypatch.setenv("COREGATE_DATA", str(folder) if through == "COREGATE_DATA" else "")
        data_dir = folder if through == "data_dir" else None
        return sweep(tiny_grid(tiny, "cb@7+7"), tmp_path / "runs", data_dir=data_dir)

    assert ask(write_cb(tmp_path / "first", rows)) == ask(tmp_path / "first")
    rows[0]["label"] = (rows[0]["label"] + 1) % 3
    with pytest.raises(ValueError, match="differs from the one behind its records"):
        ask(write_cb(tmp_path / "second", rows))


def test_a_record_holds_no_path_and_is_scored_again_only_on_its_own_backbone(own_copy, tmp_path):
    (record,) = sweep(tiny_grid({"gpt2": own_copy}, "sample-nli"), tmp_path / "runs")
    (path,) = (tmp_path / "runs").iterdir()
    assert str(tmp_path) not in path.read_text()
    with pytest.raises(ValueError, match="Give that folder as model="):
        read_record(path).classifier()
    assert read_record(path).classifier(model=own_copy).labels == [0, 1, 2]
    change_one_weight(own_copy)
    with pytest.raises(ValueError, match="the model that this run was made with"):
        record.classifier()


def test_a_hub_model_is_loaded_at_its_recorded_commit(monkeypatch):
    monkeypatch.setattr(
        "coregate.classifier.prompt_classifier.inspect_model",
        lambda name, **hub: {}[hub["revision"]],
    )
    record = read_record(RECORD)
    with pytest.raises(KeyError, match=record.provenance["model_revision"]):
        record.classifier()


def test_a_full_disk_names_the_path_and_loses_nothing(make, rows, tmp_path, monkeypatch):
    (model := make(steps=4, eval_every=3)).save(tmp_path / "model")
    monkeypatch.setattr("coregate.classifier.folder.save_file", full_disk)
    with pytest.raises(OSError, match=r"too full to write .*model\. Free some space"):
        model.save(tmp_path / "model")
    assert PromptClassifier.load(tmp_path / "model").predict(rows) == model.predict(rows)

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"too full to write .*record\.json"):
        write_record(tmp_path / "record.json", read_record(RECORD))

    monkeypatch.setattr("tempfile.TemporaryFile", type("Full", (io.BytesIO,), {"write": full_disk}))
    with pytest.raises(OSError, match="set TMPDIR"):
        model.fit(rows, rows)
    assert [entry["step"] for entry in model.history] == [1, 2, 3]


def test_every_path_may_start_at_home(make, rows, own_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = make(model="~/gpt2", steps=1).fit(rows, checkpoint_dir="~/checkpoints")
    model.save("~/model")
    assert PromptClassifier.load("~/model", model="~/gpt2").predict(rows) == model.predict(rows)
    assert RunStore("~/runs").folder == tmp_path / "runs"
    assert (tmp_path / "checkpoints").is_dir()


GPT2 = "openai-community/gpt2"
OURS = RunStore(ROOT / "figures" / "runs")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"sequence_size": 2}, "sequence_size"),
        ({"seed": 1}, "draw, .*seed"),
        ({"seed": 12, "sequence_size": 2, "context": "restarted"}, "draw"),
    ],
)
def test_a_record_under_another_s_name_is_refused(tmp_path, other, message):
    baseline, another = (core_run("cpu", GPT2, "sst2", "p-tuning", **x) for x in ({}, other))
    copy = shutil.copy(OURS.path(another), RunStore(tmp_path).path(baseline))
    with pytest.raises(ValueError, match=f"{copy.name} was made for another request.*{message}"):
        sweep([baseline], tmp_path)


def test_a_record_of_one_s_own_rows_is_known_by_its_key(tiny, sample, tmp_path):
    fewer = replace(sample, splits=sample.splits | {"train": sample.train.select(range(9))})
    first, second = (tiny_grid(tiny, task)[0] for task in (sample, fewer))
    sweep([first], store := RunStore(tmp_path))
    shutil.copy(store.path(first), store.path(second))
    with pytest.raises(ValueError, match="differs in its key"):
        store.get(second)


@pytest.mark.parametrize("pattern", ["sst2-draw0-p-tuning-s1-*", "mrpc-split13-dart-*"])
def test_a_key_that_a_later_version_adds_to_a_draw_or_a_split_is_ignored(tmp_path, pattern):
    original = min(OURS.folder.glob(pattern))
    content = json.loads(original.read_text())
    content["config"].get("draw", content["config"].get("split"))["later"] = 1
    (tmp_path / "copy.json").write_text(json.dumps(content))
    found, expected = read_record(tmp_path / "copy.json"), read_record(original)
    assert (found.draw, found.split) == (expected.draw, expected.split) != (None, None)


def test_a_record_of_another_commit_of_its_model_is_never_taken_silently(
    tmp_path, monkeypatch, capsys
):
    run = core_run("cpu", GPT2, "sst2", "p-tuning")
    store = RunStore(tmp_path / "runs", OURS.folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert sweep([run], store)  # with no model at all

    cached = tmp_path / "models--openai-community--gpt2"
    for name, text in [("refs/main", "f" * 40), (f"snapshots/{'f' * 40}/config.json", "{}")]:
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    moved = "commit 607a30d7, and your copy is ffffffff"
    unrecorded = replace(run, settings=replace(run.settings, seed=99))
    for jobs, options in [([run], {}), ([run, unrecorded], {"any_commit": True})]:
        with pytest.raises(ValueError, match=moved):
            sweep(jobs, store, **options)
    assert sweep([run], store, any_commit=True) and moved in capsys.readouterr().out


def test_a_measurement_s_key_follows_its_code_and_its_model_s_folder(own_copy):
    def job(rank, **options):
        run_cell(f"def measure(task, model):\n    return dict(r={rank})", namespace := {})
        return Measurement("cb", "m", namespace["measure"], {"model": str(own_copy)}, **options)

    first = job(8)
    assert first.key == job(8).key != job(4).key
    known = {"same_as_recorded": first.code}
    assert "code" not in job(8, **known).request() and job(4, **known).key == job(4).key
    before = first.key
    (own_copy / "config.json").write_text("{}")
    assert first.key != before


def test_a_measurement_s_key_ignores_a_variable_that_is_named_like_an_attribute():
    run_cell("def measure(task):\n    return {'name': task.name}", namespace := {"name": "a"})
    before = Measurement("cb", "m", namespace["measure"]).key
    namespace["name"] = "b"
    assert Measurement("cb", "m", namespace["measure"]).key == before
