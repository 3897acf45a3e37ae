"""A run that is cut short goes on to the same weights."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from coregate import PromptClassifier, Task
from coregate.runs import Osgr, Run, RunStore, sweep
from support import weights

ARMS = {
    "core": {"prompt": "p-tuning", "sequence_size": 2},
    "prefix": {"prompt": "prefix"},
    "igate": {"prompt": "p-tuning", "model": "roberta", "gate": "trained", "train_backbone": True},
    "dart": {"prompt": "dart", "model": "bert", "train_backbone": True, "patience": 3},
}
SCHEDULE = {"steps": 8, "batch_size": 3, "eval_every": 1, "backbone_learning_rate": 1e-2}

KILLED = """
import json, os, signal, sys
from coregate import PromptClassifier, Settings
settings, rows, folder = json.loads(sys.argv[1])
PromptClassifier(**vars(Settings.from_json(settings)), device="cpu").fit(
    rows,
    rows[:4],
    checkpoint_dir=folder,
    checkpoint_seconds=0,
    on_step=lambda entry: entry["step"] == 5 and os.kill(os.getpid(), signal.SIGKILL),
)
"""


def stop_at(step):
    def on_step(entry):
        if entry["step"] == step:
            raise KeyboardInterrupt

    return on_step


def cut_short(model, rows, step=3, **options):
    with pytest.raises(KeyboardInterrupt):
        model.fit(rows, on_step=stop_at(step), checkpoint_seconds=0, **options)


def assert_same(a, b):
    for part in ("prompt", "gate", "backbone"):
        if getattr(a, part):
            assert torch.equal(weights(getattr(a, part)), weights(getattr(b, part))), part
    assert (a.history, a.batches) == (b.history, b.batches)


@pytest.mark.parametrize("with_dev", [False, True])
@pytest.mark.parametrize("arm", ARMS)
def test_a_resumed_run_equals_an_uninterrupted_one(make, rows, tmp_path, arm, with_dev):
    options = {"dev": rows[:4] if with_dev else None, "checkpoint_dir": tmp_path}
    whole = make(**ARMS[arm], **SCHEDULE).fit(rows, **options)
    last = len(whole.history)
    for step in (2, last):
        cut_short(make(**ARMS[arm], **SCHEDULE), rows, step, **options)
    resumed = make(**ARMS[arm], **SCHEDULE).fit(rows, **options)
    assert (whole.resumed_at, resumed.resumed_at) == (0, last - 1)
    assert_same(resumed, whole)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("architecture", "length"), [("gpt2", 256), ("roberta", 128)])
def test_a_run_from_before_the_defaults_changed_goes_on_as_it_began(
    make, rows, tmp_path, architecture, length
):
    options = {"model": architecture, "steps": 4}
    if architecture == "gpt2":
        options["label_words"] = {0: "no", 1: "no way", 2: "yes"}
    then = {"max_length": length, "start_token": False, "phrase_scoring": "sum"}
    cut_short(make(**options, **then), rows, checkpoint_dir=tmp_path)
    fresh = make(**options).fit(rows, checkpoint_dir=tmp_path)  # since those were asked for
    assert fresh.resumed_at == 0 and fresh.settings == make(**options).settings

    (path,) = tmp_path.iterdir()
    with safe_open(path, "pt") as file:  # as an earlier version wrote it
        metadata = {name: x for name, x in file.metadata().items() if name != "exact"}
    save_file({name: x.clone() for name, x in load_file(path).items()}, path, metadata)
    cut_short(make(**options), rows, step=4, checkpoint_dir=tmp_path)
    resumed = make(**options).fit(rows, checkpoint_dir=tmp_path)
    assert resumed.resumed_at == 3 and resumed.settings != fresh.settings
    assert_same(resumed, make(**options, **then).fit(rows))


def test_a_killed_process_is_resumed(make, rows, tmp_path):
    model = make(**ARMS["igate"], **SCHEDULE)
    script = f"import torch; torch.set_num_threads({torch.get_num_threads()})" + KILLED
    given = json.dumps([model.settings.to_json(), rows, str(tmp_path)])
    assert subprocess.run([sys.executable, "-c", script, given]).returncode == -signal.SIGKILL
    assert model.fit(rows, rows[:4], checkpoint_dir=tmp_path).resumed_at == 4
    assert_same(model, make(**ARMS["igate"], **SCHEDULE).fit(rows, rows[:4]))


def test_fit_checkpoints_itself_without_being_told_where(make, rows, cache_folder):
    cut_short(make(steps=4), rows)
    assert make(steps=4).fit(rows).resumed_at == 2
    assert not list(cache_folder.iterdir())


def test_a_short_run_writes_nothing(make, rows, tmp_path):
    make(steps=3).fit(rows, checkpoint_dir=tmp_path, keep_checkpoint=True)
    assert not list(tmp_path.iterdir())


def test_only_the_same_run_takes_up_a_checkpoint(make, rows, tmp_path):
    cut_short(make(steps=4), rows, checkpoint_dir=tmp_path)
    moved_prompt, other_backbone = make(steps=4), make(steps=4)
    moved_prompt.prompt.vectors.data += 1e-6
    other_backbone.backbone.transformer.ln_f.bias.data += 1
    relabelled = [rows[0] | {"label": (rows[0]["label"] + 1) % 3}, *rows[1:]]
    for model, train, dev in [
        (make(steps=4, learning_rate=1e-3), rows, None),
        (make(steps=4), relabelled, None),
        (make(steps=4), rows, rows),
        (moved_prompt, rows, None),
        (other_backbone, rows, None),
    ]:
        assert model.fit(train, dev, checkpoint_dir=tmp_path).resumed_at == 0
    assert make(steps=4).fit(rows, checkpoint_dir=tmp_path).resumed_at == 2


@pytest.mark.parametrize("message", ["is damaged", "has format 2.*Upgrade"])
def test_an_unreadable_checkpoint_is_named_and_kept(make, rows, tmp_path, message):
    cut_short(make(steps=4), rows, checkpoint_dir=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-10])
    if "format" in message:
        save_file({}, path, {"format": "2"})
    with pytest.raises(ValueError, match=f"{path.name} {message}"):
        make(steps=4).fit(rows, checkpoint_dir=tmp_path)
    assert path.exists()


def test_a_folder_that_cannot_be_written_is_refused_before_training(make, rows, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"Cannot write checkpoints.*checkpoint_dir"):
        make().fit(rows, checkpoint_dir=tmp_path / "file" / "below", on_step=pytest.fail)


def test_a_full_disk_warns_and_training_goes_on(make, rows, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("coregate.classifier.checkpoint.save_file", full)
    with pytest.warns(UserWarning, match="Cannot write the checkpoint.*No space"):
        model = make(steps=2).fit(rows, checkpoint_dir=tmp_path, checkpoint_seconds=0)
    assert len(model.history) == 2


@pytest.mark.parametrize(("method", "resumed_at"), [("loss", 2), ("label_scores", 8)])
def test_a_sweep_resumes_a_run(make, rows, sample, tmp_path, monkeypatch, method, resumed_at):
    task = Task.from_rows("few", rows, rows, fields=sample.fields, labels=[0, 1, 2])
    run = Run(task, make(**SCHEDULE | {"eval_every": None}).settings, osgr=Osgr(3, 1))
    monkeypatch.setitem(PromptClassifier.fit.__kwdefaults__, "checkpoint_seconds", 0)
    (whole,) = sweep([run], tmp_path / "whole")

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(f"coregate.PromptClassifier.{method}", lambda *_: 1 / 0)
        sweep([run], tmp_path / "cut")
    assert not list(RunStore(tmp_path / "cut"))
    (resumed,) = sweep([run], tmp_path / "cut")
    assert resumed.provenance["resumed_at"] == resumed_at
    assert replace(resumed, provenance={}) == replace(whole, provenance={})
    assert [path.suffix for path in (tmp_path / "cut").iterdir()] == [".json"]


def test_a_cache_that_cannot_be_used_does_not_stop_a_run(make, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "coregate.classifier.checkpoint.default_folder", lambda: tmp_path / ("x" * 300)
    )
    assert len(make(steps=1).fit(rows).history) == 1


def test_a_slow_disk_gets_fewer_checkpoints(make, rows, tmp_path, monkeypatch):
    clock, written = SimpleNamespace(now=0, monotonic=lambda: clock.now), []

    def take_a_minute(tensors, path, metadata):
        written.append(len(json.loads(metadata["state"])["history"]))
        clock.now += 60
        path.touch()

    def step(_):
        clock.now += 200

    monkeypatch.setattr("coregate.classifier.checkpoint.time", clock)
    monkeypatch.setattr("coregate.classifier.checkpoint.save_file", take_a_minute)
    make(steps=9).fit(rows, checkpoint_dir=tmp_path, on_step=step)
    assert written == [2, 8]  # after 300 seconds, and then after 20 times 60
