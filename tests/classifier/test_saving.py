"""Saved models."""

import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from coregate import PromptClassifier
from coregate.classifier import folder as saved

TRAINED = {"model": "roberta", "train_backbone": True, "backbone_learning_rate": 1e-2}
ARMS = {
    "softprompt": {"sequence_size": 2, "objective": "filtering"},
    "p-tuning": {"prompt": "p-tuning", "model": "gptj", "gate": "frozen"},
    "prefix": {"prompt": "prefix", "model": "llama"},
    "bf16": {"precision": "bf16"},
    "causal, trained": TRAINED | {"model": "gpt2"},
    "igate": TRAINED | {"prompt": "p-tuning", "gate": "trained"},
    "lm-bff": TRAINED | {"prompt": "none", "gate": "constant"},
    "dart": TRAINED | {"prompt": "dart", "model": "bert"},
}

PREDICT = """
import json, sys
from coregate import PromptClassifier
folders, rows = json.loads(sys.argv[1])
models = [PromptClassifier.load(folder, device="cpu") for folder in folders]
print(json.dumps([model.predict_proba(rows).to_numpy().tolist() for model in models]))
"""


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit_manifest(folder, **changes):
    path = folder / saved.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_moved_folder_predicts_the_same_in_a_new_process(make, rows, tiny, tmp_path):
    expected = []
    for name, options in ARMS.items():
        if trained := options.get("train_backbone"):  # it must do without the model it began as
            options = options | {
                "model": shutil.copytree(tiny[options["model"]], tmp_path / options["model"])
            }
        model = make(steps=3, **options).fit(rows, rows[:4])
        model.save(tmp_path / "first" / name)
        expected.append(model.predict_proba(rows))
        if trained:
            shutil.rmtree(options["model"])
    (tmp_path / "first").rename(tmp_path / "moved")

    given = json.dumps([[f"moved/{name}" for name in ARMS], rows])
    found = subprocess.check_output([sys.executable, "-c", PREDICT, given], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(found), expected, atol=1e-5)
    kinds = {path.suffix for path in contents(tmp_path / "moved")}
    assert kinds == {".json", ".md", ".safetensors"}


def test_a_frozen_backbone_is_left_out(make, tmp_path):
    make().save(tmp_path)
    (stored,) = tmp_path.rglob("*.safetensors")
    assert {name: tuple(x.shape) for name, x in load_file(stored).items()} == {"vectors": (3, 32)}
    assert stored.stat().st_mode == (tmp_path / saved.MANIFEST).stat().st_mode


def test_a_hub_model_is_pinned_to_its_commit(make, rows, tmp_path):
    model = make(model="distilbert/distilgpt2")
    model.save(tmp_path)
    backbone = json.loads((tmp_path / saved.MANIFEST).read_text())["backbone"]
    assert len(backbone["revision"]) == 40
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    assert loaded.revision == backbone["revision"]
    assert loaded.predict_proba(rows[:1]).equals(model.predict_proba(rows[:1]))


@pytest.mark.parametrize("labels", [["NA", "01", "1"], [2, 0, 1], [True, False], [0.5, "é"]])
def test_settings_labels_and_history_survive(make, tmp_path, labels):
    model = make(label_words=dict(zip(labels, ["yes", "no", "maybe"], strict=False)), steps=1)
    model.fit([{"premise": "a", "hypothesis": "b", "label": labels[0]}]).save(tmp_path)
    loaded = PromptClassifier.load(tmp_path)
    assert (loaded.settings, loaded.history) == (model.settings, model.history)
    assert repr(loaded.labels) == repr(labels)


def test_the_saved_model_is_the_best_checkpoint(make, rows, sample, tmp_path):
    dev = sample.validation.to_list()
    model = make(steps=12, eval_every=1, learning_rate=0.5).fit(rows, dev)
    model.save(tmp_path)
    scores = [step["dev_accuracy"] for step in model.history]
    right = np.equal(PromptClassifier.load(tmp_path).predict(dev), [row["label"] for row in dev])
    assert 100 * right.mean() == pytest.approx(max(scores))
    assert max(scores) > scores[-1]


def test_a_loaded_model_trains_on_and_is_saved_over_itself(make, rows, tmp_path):
    make(steps=1, **ARMS["igate"]).fit(rows).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        model = PromptClassifier.load(tmp_path, device="cpu").fit(rows)
        model.save(tmp_path)
    assert (
        PromptClassifier.load(tmp_path, device="cpu")
        .predict_proba(rows)
        .equals(model.predict_proba(rows))
    )
    assert len(list(tmp_path.glob("weights-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_second_save_at_the_same_moment_is_refused(make, rows, tmp_path, monkeypatch):
    def interrupted(*arguments):
        write_modules(*arguments)
        with pytest.raises(ValueError, match="Another model is being saved"):
            make("prefix").save(tmp_path)

    model, write_modules = make(), saved.write_modules
    monkeypatch.setattr(saved, "write_modules", interrupted)
    model.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    assert loaded.predict_proba(rows).equals(model.predict_proba(rows))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("step", ["save_file", "fsync", "fingerprint", "replacing"])
def test_a_save_that_fails_leaves_the_earlier_model(make, rows, tmp_path, monkeypatch, step):
    earlier = make(seed=1)
    earlier.save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saved, step, lambda *_: 1 / 0)
        make("prefix").save(tmp_path)
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    assert loaded.predict_proba(rows).equals(earlier.predict_proba(rows))


def test_a_frozen_backbone_may_move_but_not_change(make, rows, tiny, tmp_path):
    model = make(model=shutil.copytree(tiny["gpt2"], tmp_path / "here"))
    model.save(tmp_path / "saved")
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(ValueError, match="If its backbone has moved, give the new place as model="):
        PromptClassifier.load(tmp_path / "saved")
    loaded = PromptClassifier.load(tmp_path / "saved", model=tmp_path / "there", device="cpu")
    assert loaded.predict_proba(rows).equals(model.predict_proba(rows))
    assert PromptClassifier.load(tmp_path / "saved", model=tmp_path / "there", precision="bf16")
    with pytest.raises(ValueError, match="does not have the weights that"):
        PromptClassifier.load(tmp_path / "saved", model=tiny["gptj"])


def flip_last_bit(folder):
    (path,) = folder.rglob("prompt.safetensors")
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_bit, "is damaged.*prompt.safetensors has changed"),
        (lambda f: next(f.rglob("prompt.*")).unlink(), "is damaged.*prompt.safetensors is missing"),
        (lambda f: (f / saved.MANIFEST).write_text('{"form'), "is damaged"),
        (lambda f: (f / saved.MANIFEST).unlink(), "is no saved model"),
        (lambda f: edit_manifest(f, settings={}), "is damaged"),
        (lambda f: edit_manifest(f, weights=".."), "is damaged.*weights"),
        (lambda f: edit_manifest(f, sha256=[]), "is damaged.*sha256"),
        (lambda f: edit_manifest(f, backbone="gpt2"), "is damaged.*backbone"),
        (lambda f: edit_manifest(f, history=None), "is damaged.*history"),
        (lambda f: edit_manifest(f, format=5), "has format 5.*Upgrade coregate"),
    ],
)
def test_a_damaged_or_newer_folder_is_named_and_kept(make, tmp_path, damage, message):
    make().save(tmp_path / "mine")
    damage(tmp_path / "mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"mine.* {message}"):
        PromptClassifier.load(tmp_path / "mine")
    assert contents(tmp_path) == before


def test_a_newer_folder_is_not_saved_over(make, tmp_path):
    make().save(tmp_path)
    edit_manifest(tmp_path, format=5)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="has format 5"):
        make().save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_layer_thawed_by_hand_survives_any_number_of_saves(make, rows, tmp_path, precision):
    model = make(steps=2, backbone_learning_rate=1e-2, precision=precision)
    model.backbone.transformer.h[-1].requires_grad_(True)
    model.fit(rows).save(tmp_path)
    for _ in range(2):
        (loaded := PromptClassifier.load(tmp_path, device="cpu")).save(tmp_path)
        loaded.save(tmp_path)
    found = PromptClassifier.load(tmp_path, device="cpu").predict_proba(rows)
    np.testing.assert_allclose(found, model.predict_proba(rows), atol=1e-6)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_layers_are_refused_before_anything_is_written_and_kept_once_merged(
    make, rows, tmp_path
):
    model = make(steps=2, backbone_learning_rate=1e-2, template="{soft} {premise}{answer}")
    wrapped = peft.get_peft_model(model.backbone, peft.LoraConfig())
    model.fit(rows)
    for write in (model.save, model.export_peft):
        with pytest.raises(ValueError, match=r"Cannot (save|export)"):
            write(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    expected = model.predict_proba(rows)
    wrapped.merge_and_unload()
    model.save(tmp_path)
    found = PromptClassifier.load(tmp_path, device="cpu").predict_proba(rows)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_pickled_backbone_never_reaches_torch_load(make, tmp_path, monkeypatch):
    (model := make(**TRAINED)).save(tmp_path)
    (backbone,) = tmp_path.glob("weights-*/backbone")
    torch.save(model.backbone.state_dict(), backbone / "pytorch_model.bin")
    (backbone / "model.safetensors").rename(backbone / "other.safetensors")
    edit_manifest(tmp_path, sha256={})
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ValueError, match="not stored as safetensors alone"):
        PromptClassifier.load(tmp_path)


def test_loading_runs_no_code_from_the_folder(make, tmp_path):
    make(**TRAINED).save(tmp_path)
    (backbone,) = tmp_path.glob("weights-*/backbone")
    (backbone / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((backbone / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.A", "AutoModelForMaskedLM": "custom.B"}
    (backbone / "config.json").write_text(json.dumps(config))
    sums = json.loads((tmp_path / saved.MANIFEST).read_text())["sha256"]
    del sums["backbone/config.json"]
    edit_manifest(tmp_path, sha256=sums)
    assert PromptClassifier.load(tmp_path).backbone.config.model_type == "roberta"
    assert not (tmp_path / "ran").exists()
