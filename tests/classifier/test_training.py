"""What `fit` does, and what it leaves alone."""

import re
import time

import numpy as np
import pytest
import torch

from coregate import PromptClassifier
from coregate.classifier.loop import rate_factor
from support import PROMPTS, gradient, relative_error, weights


@pytest.mark.parametrize("prompt", PROMPTS)
def test_one_step_changes_the_prompt_and_not_the_backbone(make, rows, prompt):
    model = make(prompt, steps=1)
    prompt_before, backbone_before = weights(model.prompt), weights(model.backbone)
    assert model.fit(rows) is model
    assert not torch.equal(weights(model.prompt), prompt_before)
    assert torch.equal(weights(model.backbone), backbone_before)
    assert all(p.grad is None for p in model.backbone.parameters())


@pytest.mark.parametrize(
    ("prompt", "rate"), [("softprompt", 0.05), ("p-tuning", 0.005), ("prefix", 0.005)]
)
def test_a_tiny_dataset_is_overfitted(make, rows, prompt, rate):
    rows = rows[:3]
    options = {} if prompt == "prefix" else {"template": "{soft}" * 8 + "{hypothesis}{answer}"}
    model = make(prompt, steps=200, learning_rate=rate, **options)
    assert model.predict(rows) != [0, 1, 2]
    assert model.fit(rows).predict(rows) == [0, 1, 2]


def test_a_step_is_adamw_on_the_clipped_batch_gradient(make, rows):
    model = make(steps=3, batch_size=4, sequence_size=2, learning_rate=0.03).fit(rows)
    by_hand = make(sequence_size=2)
    optimizer = torch.optim.Adam(by_hand.prompt.parameters())
    for batch, rate in zip(model.batches, (0.03, 0.02, 0.01), strict=True):
        by_hand.backward([rows[i] for i in batch])
        assert torch.nn.utils.clip_grad_norm_(by_hand.prompt.parameters(), 1.0) > 1
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(model.prompt), weights(by_hand.prompt))


def test_the_rate_rises_for_a_tenth_of_the_steps_and_then_falls():
    factors = [rate_factor(step, 20) for step in range(1, 21)]
    assert factors == pytest.approx([0.5, 1.0, *(n / 18 for n in range(18, 0, -1))])


def test_backward_accumulates(make, rows):
    model = make("p-tuning")
    model.backward(rows)
    once = gradient(model)
    model.backward(rows)
    model.backward(rows)
    assert relative_error(gradient(model), 2 * once) < 1e-6


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_sequence_size_sees_the_same_batches(make, rows, size):
    plain = make(epochs=2, batch_size=4).fit(rows)
    packed = make(epochs=2, batch_size=4, sequence_size=size).fit(rows)
    assert packed.batches == plain.batches
    assert [len(batch) for batch in packed.batches] == [4, 3, 4, 3]
    assert packed.history[0]["loss"] != plain.history[0]["loss"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_run_is_the_same_alone_and_after_another(make, rows, prompt):
    alone = make(prompt, steps=3, batch_size=4, seed=1).fit(rows)
    other = make(prompt, steps=3, batch_size=4, seed=2).fit(rows)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    after = make(prompt, steps=3, batch_size=4, seed=1)
    after.backward(rows)  # a stale gradient must not enter the first step
    after.fit(rows)
    assert torch.equal(weights(after.prompt), weights(alone.prompt))
    assert not torch.equal(weights(other.prompt), weights(alone.prompt))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_frozen_backbone_has_no_dropout(make, rows):
    model = make()
    assert model.backbone.config.resid_pdrop > 0
    assert model.backward(rows) == model.backward(rows)


def test_evaluating_more_often_does_not_change_training(make, rows):
    def losses(dev=None, **options):
        model = make("p-tuning", steps=6, batch_size=2, **options).fit(rows, dev)
        return [step["loss"] for step in model.history]

    assert losses() == losses(rows, eval_every=1) == losses(rows, eval_every=4)


def test_the_best_checkpoint_on_dev_is_kept(make, sample):
    dev = sample.validation.to_list()[:30]
    model = make(steps=12, batch_size=2, eval_every=1, learning_rate=0.5).fit(sample.train, dev)
    scores = [step["dev_accuracy"] for step in model.history]
    assert max(scores) > scores[-1], "the test needs a run whose last checkpoint is not its best"
    kept = 100 * np.mean(np.equal(model.predict(dev), [row["label"] for row in dev]))
    assert kept == pytest.approx(max(scores))


def test_a_non_finite_loss_fails_the_run(make, rows):
    model = make(steps=2)
    model.prompt.vectors.data[0, 0] = torch.inf
    with pytest.raises(FloatingPointError, match="Step 1 has a non-finite loss"):
        model.fit(rows)
    with pytest.raises(FloatingPointError, match="non-finite scores"):
        model.predict(rows)


def test_a_checkpoint_stored_in_bf16_is_run_in_the_precision_asked_for(make, tmp_path):
    model = make(model="llama")
    model.backbone.to(torch.bfloat16).save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    assert {p.dtype for p in make(model=tmp_path).backbone.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")],
)
def test_the_default_is_fp32_but_an_earlier_saved_model_follows_the_processor(
    make, monkeypatch, tmp_path, flags, expected
):
    if torch.cpu.get_capabilities()["architecture"] == "x86_64":
        assert flags.keys() <= torch.cpu.get_capabilities().keys()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    make(precision=None).save(tmp_path)
    assert make(precision="auto").precision == PromptClassifier.load(tmp_path).precision == "fp32"
    manifest = tmp_path / "coregate.json"
    manifest.write_text(manifest.read_text().replace('"format": 4', '"format": 3'))
    assert PromptClassifier.load(tmp_path, device="cpu").precision == expected


def test_the_prompts_have_the_documented_shapes(make):
    softprompt = make("softprompt")
    (vectors,) = softprompt.prompt.parameters()
    vocabulary = softprompt.backbone.get_input_embeddings().weight
    assert vectors.shape == (3, 32)
    assert all((vocabulary == vector).all(1).any() for vector in vectors)
    lstm = make("p-tuning").prompt.lstm
    assert (lstm.hidden_size, lstm.num_layers, lstm.bidirectional) == (16, 2, True)
    assert make("prefix", "llama", prefix_length=4).prompt().shape == (4, 2, 2, 2, 8)


def test_progress_shows_the_time_remaining(make, rows, capsys):
    make(steps=2, progress=True).fit(rows, on_step=lambda _: time.sleep(0.11))  # tqdm's interval
    assert re.search(r"2/2 \[\d\d:\d\d<\d\d:\d\d", capsys.readouterr().err)
    make(steps=2, progress=False).fit(rows)
    assert not capsys.readouterr().err
