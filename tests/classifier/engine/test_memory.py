"""Gradient checkpointing, and a token budget that gives way when the memory runs out."""

import numpy as np
import pytest
import torch

from coregate.classifier.engine.network import Network
from support import ARCHITECTURES, MASKED, PROMPTS, gradients, relative_error, weights


def all_gradients(model):
    return torch.cat(
        [*gradients(prompt=model.prompt, gate=model.gate, backbone=model.backbone).values()]
    )


@pytest.fixture
def run_out(monkeypatch):
    """Makes a pass fail, after its forward half, wherever `when(network, batch)` holds."""

    def install(when, error=torch.OutOfMemoryError):
        def failing(network, batch, *arguments, **options):
            found = whole(network, batch, *arguments, **options)
            if when(network, batch):
                raise error()
            return found

        whole = Network.run
        monkeypatch.setattr(Network, "run", failing)

    return install


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_checkpointing_keeps_the_gradient(make, rows, architecture, prompt, precision):
    options = {"sequence_size": 3, "objective": "exact", "precision": precision}
    plain, saving = (
        make(prompt, architecture, gradient_checkpointing=on, **options) for on in (False, True)
    )
    assert saving.backward(rows) == plain.backward(rows)
    assert relative_error(all_gradients(saving), all_gradients(plain)) < 1e-5


@pytest.mark.parametrize("architecture", MASKED)
def test_checkpointing_repeats_the_same_dropout(make, rows, architecture):
    options = {"gate": "trained", "train_backbone": True, "steps": 3}
    plain, saving = (
        make("p-tuning", architecture, gradient_checkpointing=on, **options).fit(rows).history
        for on in (False, True)
    )
    assert [step["gradient_norm"] for step in saving] == pytest.approx(
        [step["gradient_norm"] for step in plain], rel=1e-4
    )


@pytest.mark.parametrize("prompt", ["softprompt", "prefix"])
def test_checkpointing_keeps_less_for_the_backward_pass(make, rows, prompt):
    def kept_bytes(on):
        model, sizes = make(prompt, gradient_checkpointing=on), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x.detach(), lambda x: x
        ):
            model.backward(rows)
        assert not any("forward" in vars(module) for module in model.backbone.modules())
        return sum(sizes)

    assert kept_bytes(True) < 0.8 * kept_bytes(False)  # the last of the two blocks stays whole


def test_the_backbone_s_own_checkpointing_is_refused(make, rows):
    model = make("prefix")
    renamed = getattr(model.backbone, "activation_checkpointing_enable", None)  # by transformers
    (renamed or model.backbone.gradient_checkpointing_enable)()
    with pytest.raises(ValueError, match="gradient_checkpointing=True"):
        model.backward(rows)


def test_a_batch_that_runs_out_halfway_gives_the_same_gradient(make, rows, run_out):
    options = {"gate": "trained", "train_backbone": True, "token_budget": 200}
    roomy, tight = (make("p-tuning", "roberta", **options) for _ in range(2))
    expected = roomy.backward(rows[:2]), roomy.backward(rows)
    passes = []
    found = tight.backward(rows[:2])  # a gradient from before the failure must survive it
    run_out(lambda network, batch: passes.append(batch) or len(passes) == 2)
    with pytest.warns(UserWarning, match="going on with token_budget=100"):
        assert (found, tight.backward(rows)) == pytest.approx(expected, rel=1e-5)
    assert tight.token_budget == 100
    assert relative_error(all_gradients(tight), all_gradients(roomy)) < 1e-4


def test_a_failed_attempt_leaves_no_trace_in_the_random_draws(make, rows, run_out):
    options = {"train_backbone": True, "steps": 3}
    expected = make("dart", "roberta", token_budget=128, **options).fit(rows)
    run_out(lambda network, batch: network.token_budget > 128)
    with pytest.warns(UserWarning, match="token_budget=128"):
        found = make("dart", "roberta", token_budget=1024, **options).fit(rows)
    assert torch.equal(weights(found.backbone), weights(expected.backbone))


def test_prediction_gives_way_to_the_cpu_s_allocator_too(make, rows, run_out):
    model = make(token_budget=1024)
    expected = model.predict_proba(rows)
    run_out(lambda network, batch: len(batch.ids) > 128, error=lambda: torch.empty(2**60))
    with pytest.warns(UserWarning, match="Out of memory"):
        np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-5)


def test_checkpointing_is_the_last_resort(make, rows, run_out):
    model = make("prefix", token_budget=4)
    run_out(lambda network, batch: not network.gradient_checkpointing)
    with pytest.warns(UserWarning, match="token_budget=4 and gradient checkpointing"):
        model.backward(rows)
    assert model.gradient_checkpointing


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError, MemoryError, "one sequence at a time.*Lower max_length"),
        (lambda: RuntimeError("a fault"), RuntimeError, "^a fault$"),
    ],
)
def test_what_cannot_be_helped_is_raised(make, rows, run_out, error, raised, message):
    model = make(token_budget=2)
    run_out(lambda network, batch: True, error)
    with pytest.raises(raised, match=message):
        model.backward(rows)
    assert (model.token_budget, model.prompt.vectors.grad) == (2, None)


@pytest.mark.parametrize(("free", "expected"), [(10**9, 512), (10**6, 128), (0, 1)])
def test_the_first_budget_follows_the_free_memory(make, monkeypatch, free, expected):
    monkeypatch.setattr("coregate.classifier.engine.budget.free_bytes", lambda device: free)
    assert make().token_budget == expected  # 2 layers x 32 channels x 56 bytes for a token
    assert make(token_budget=300).token_budget == 300


def test_a_backbone_in_bf16_starts_with_twice_the_budget(make):
    assert make(precision="bf16").token_budget == 2 * make().token_budget
