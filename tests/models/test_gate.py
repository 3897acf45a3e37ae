"""The gate: its size, what it reads, what it multiplies, and reading and replacing its values."""

import numpy as np
import pytest
import torch

from coregate.models.gate import InstanceGate
from reference_igate import GatedReference
from support import ARCHITECTURES, gradients, relative_error, weights

each_kind = pytest.mark.parametrize("architecture", ["roberta", "gpt2"])


def test_the_gate_has_the_size_of_table_7():
    with torch.device("meta"):
        assert sum(p.numel() for p in InstanceGate(1024).parameters()) == 18_878_464


@each_kind
def test_a_trained_gate_moves_and_a_frozen_one_does_not(make, rows, architecture):
    trained, frozen = (
        make("p-tuning", architecture, gate=g, steps=1) for g in ("trained", "frozen")
    )
    start, backbone = weights(trained.gate), weights(trained.backbone)
    assert torch.equal(weights(frozen.gate), start)
    assert not torch.equal(weights(trained.fit(rows).gate), start)
    assert torch.equal(weights(frozen.fit(rows).gate), start)
    assert torch.equal(weights(trained.backbone), backbone)


@each_kind
def test_a_gate_of_ones_equals_p_tuning(make, rows, architecture):
    plain, gated = (make("p-tuning", architecture, gate=gate) for gate in ("none", "trained"))
    expected = plain.predict_proba(rows)
    assert not np.allclose(gated.predict_proba(rows), expected, atol=1e-4)
    np.testing.assert_allclose(gated.predict_proba(rows, gate_values=1), expected, atol=1e-6)

    with torch.no_grad():
        gated.gate.dense.bias.fill_(50)
    assert gated.backward(rows) == pytest.approx(plain.backward(rows))
    found, expected = (gradients(prompt=model.prompt)["prompt"] for model in (gated, plain))
    assert relative_error(found, expected) < 1e-5


@each_kind
@pytest.mark.parametrize("gate", ["trained", "no-cnn", "no-dense", "per-token", "standardized"])
def test_no_score_or_gate_depends_on_batch_mates(make, rows, architecture, gate):
    model = make("softprompt", architecture, gate=gate, token_budget=10_000)
    for read in (model.predict_proba, model.gate_values):
        alone = np.concatenate([read([row]) for row in rows])
        np.testing.assert_allclose(read(rows), alone, atol=1e-5)
        np.testing.assert_allclose(read(rows[::-1]), alone[::-1], atol=1e-5)


@each_kind
def test_values_can_be_read_out_and_replaced_row_by_row(make, rows, architecture):
    model = make("softprompt", architecture, gate="no-sigmoid", token_budget=100)
    values, own = model.gate_values(rows), model.predict_proba(rows)
    assert values.shape == (len(rows), 32)
    np.testing.assert_allclose(model.predict_proba(rows, gate_values=values), own, atol=1e-6)

    swapped = model.predict_proba(rows, gate_values=values[::-1])
    singly = [
        model.predict_proba([r], gate_values=v) for r, v in zip(rows, values[::-1], strict=True)
    ]
    np.testing.assert_allclose(swapped, np.concatenate(singly), atol=1e-5)
    assert not np.allclose(swapped, own, atol=1e-4)
    assert model.predict(rows, gate_values=values[::-1]) == list(swapped.idxmax(axis=1))
    assert (model.gate_values([]).shape, model.predict([], gate_values=1)) == ((0, 32), [])


def test_a_per_token_gate_has_weights_for_each_prompt_vector(make, rows):
    model = make("softprompt", "roberta", gate="per-token")
    values = model.gate_values(rows)
    assert values.shape == (len(rows), 3, 32) and not np.allclose(values[:, 0], values[:, 1])
    own = model.predict_proba(rows)
    np.testing.assert_allclose(model.predict_proba(rows, gate_values=values), own, atol=1e-6)
    assert not np.allclose(model.predict_proba(rows, gate_values=values[:, 0]), own, atol=1e-6)


def test_values_keep_their_small_differences_in_bf16(make, rows):
    exact, half = (make(model="roberta", gate="trained", precision=p) for p in ("fp32", "bf16"))
    values = half.gate_values(rows)
    assert np.abs(values - exact.gate_values(rows)).max() < 1e-3
    assert len(np.unique(values)) > 0.9 * values.size


@pytest.mark.parametrize(
    ("architecture", "size", "gate"),
    [
        *((name, size, "trained") for name in ARCHITECTURES for size in (1, 2, 3)),
        ("gpt2", 2, "per-token"),
        ("gpt2", 2, "standardized"),
    ],
)
def test_packed_examples_each_get_a_gate_of_their_own_fields(make, rows, architecture, size, gate):
    model = make("p-tuning", architecture, gate=gate, sequence_size=size)
    reference = GatedReference(model)
    loss = reference.loss(rows)
    loss.backward()
    expected = gradients(prompt=model.prompt, gate=model.gate)
    assert model.backward(rows) == pytest.approx(loss.item(), rel=1e-4)
    for name, found in gradients(prompt=model.prompt, gate=model.gate).items():
        assert relative_error(found, expected[name]) < 1e-3
    np.testing.assert_allclose(model.predict_proba(rows), reference.probabilities(rows), atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "model", "options"),
    [
        ("none", "roberta", {"template": "{premise}{sep}{answer} {hypothesis}"}),
        ("none", "bert", {"template": "{premise}\n{answer}"}),
        ("none", "gpt2", {}),
        ("prefix", "gpt2", {"template": "{premise}?{answer}"}),
    ],
)
def test_a_gate_with_nothing_to_gate_is_refused(make, prompt, model, options):
    with pytest.raises(ValueError, match="gate='trained' has nothing to gate"):
        make(prompt, model, gate="trained", **options)


def test_bad_gates_and_values_are_refused(make, rows):
    with pytest.raises(ValueError, match=r"Unknown gate 'no_cnn'.*Did you mean 'no-cnn'"):
        make(gate="no_cnn")
    with pytest.raises(ValueError, match="nothing to train"):
        make("none", "roberta", gate="frozen").fit(rows)
    with pytest.raises(ValueError, match='gate="none"'):
        make().gate_values(rows)
    with pytest.raises(ValueError, match='gate="none"'):
        make().predict(rows, gate_values=1)
    for values in (np.ones(5), np.ones((2, 32)), np.nan, "open"):
        with pytest.raises(ValueError, match=r"gate_values must be .* \(7, 32\)"):
            make(gate="constant").predict(rows, gate_values=values)
