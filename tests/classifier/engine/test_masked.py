"""Masked models, fine-tuned backbones and DART, against plain transformers."""

import numpy as np
import pytest
import torch

from coregate import PromptClassifier, Split, few_shot
from coregate.classifier.engine.heads import MaskedHead
from coregate.experiments import igate_settings
from coregate.utils.metrics import classification_metrics
from reference import Reference
from reference_igate import MaskedReference
from support import ARCHITECTURES, CLOZES, MASKED, gradients, relative_error, weights

DISTILLED = "distilbert/distilroberta-base"
GATED = [
    "trained",
    "frozen",
    "constant",
    "no-cnn",
    "no-sigmoid",
    "no-dense",
    "per-token",
    "standardized",
]


def assert_same_gradients(model, reference, expected_loss, loss, tolerance=1e-3):
    """`loss` is called after the reference's backward pass, since both use one prompt and gate."""
    expected_loss.backward()
    expected = gradients(prompt=model.prompt, gate=model.gate, backbone=reference.model)
    assert loss() == pytest.approx(expected_loss.item(), rel=tolerance / 10)
    found = gradients(prompt=model.prompt, gate=model.gate, backbone=model.backbone)
    assert found.keys() == expected.keys() != set()
    for name in expected:
        assert relative_error(found[name], expected[name]) < tolerance, name


def assert_matches_reference(model, rows):
    reference = MaskedReference(model)
    assert_same_gradients(model, reference, reference.loss(rows), lambda: model.backward(rows))
    expected = torch.stack([reference.label_logits(row) for row in rows]).log_softmax(1)
    np.testing.assert_allclose(np.log(model.predict_proba(rows)), expected.detach(), atol=1e-3)


@pytest.mark.parametrize("gate", ["none", *GATED])
@pytest.mark.parametrize("prompt", ["softprompt", "p-tuning", "none"])
@pytest.mark.parametrize("architecture", MASKED)
def test_scores_and_gradients_equal_plain_transformers(make, rows, architecture, prompt, gate):
    model = make(prompt, architecture, gate=gate, train_backbone=True, token_budget=150)
    assert_matches_reference(model, rows)


@pytest.mark.parametrize("prompt", ["p-tuning", "none"])
def test_a_frozen_masked_model_equals_plain_transformers(make, rows, prompt):
    assert_matches_reference(make(prompt, "roberta", gate="trained"), rows)


def test_pretrained_roberta_equals_plain_transformers(make, rows):
    model = make("p-tuning", DISTILLED, gate="trained", train_backbone=True)
    assert_matches_reference(model, rows[:2])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_causal_backbone_s_gradient_equals_plain_transformers(make, rows, architecture):
    model = make("p-tuning", architecture, sequence_size=2, train_backbone=True)
    reference = Reference(model)
    reference.model.requires_grad_()
    assert_same_gradients(model, reference, reference.loss(rows), lambda: model.backward(rows))


@pytest.mark.parametrize("architecture", MASKED)
def test_dart_s_two_losses_equal_plain_transformers(make, rows, architecture, monkeypatch):
    options = {"fluency_weight": 0.7, "fluency_masking": 0.2, "token_budget": 150}
    model = make("dart", architecture, train_backbone=True, **options)
    with torch.no_grad():
        model.prompt.vectors += 0.1  # so that the copies differ from the words
    examples = model.encoder.encode(rows, labelled=True)
    head = model.network.head
    torch.manual_seed(1)
    drawn = [head._corrupt(example, head.dart) for example in examples]
    replay = iter(drawn)
    monkeypatch.setattr(MaskedHead, "_corrupt", lambda *_: next(replay))

    hidden = [[place for place, _ in sequence.answers[0]] for sequence in drawn]
    guesses = [
        ~sequence.ids[example.kinds.index("answer")] - model.encoder.slots
        for sequence, example in zip(drawn, examples, strict=True)
    ]
    assert {guess == row["label"] for guess, row in zip(guesses, rows, strict=True)} == {
        True,
        False,
    }
    for places, example in zip(hidden, examples, strict=True):
        assert set(places) <= set(example.positions("field"))
        assert len(places) == round(0.2 * len(example.positions("field")))

    reference = MaskedReference(model)
    expected = reference.loss(rows) + 0.7 * reference.fluency(rows, guesses, hidden)
    assert_same_gradients(model, reference, expected, lambda: model.backward(rows))


@pytest.mark.parametrize("option", ["fluency_weight", "fluency_masking"])
def test_a_zero_turns_the_fluency_loss_off(make, rows, option):
    model = make("dart", "roberta", **{option: 0})
    assert model.backward(rows) == pytest.approx(MaskedReference(model).loss(rows).item(), rel=1e-4)


def test_a_learning_rate_with_nothing_to_move_is_pointed_out(make, rows):
    with pytest.warns(UserWarning, match="backbone's rate is backbone_learning_rate"):
        make("none", "roberta", train_backbone=True, learning_rate=1e-3, steps=1).fit(rows)


@pytest.mark.parametrize("architecture", MASKED)
def test_untrained_dart_equals_its_template_as_text(make, rows, architecture):
    text = make("none", architecture, template=CLOZES["dart"])
    found = make("dart", architecture).predict_proba(rows)
    np.testing.assert_allclose(found, text.predict_proba(rows), atol=1e-5)


def test_bf16_gradients_point_the_same_way_and_weights_stay_fp32(make, rows):
    found = []
    for precision in ("fp32", "bf16"):
        model = make(model=DISTILLED, gate="trained", train_backbone=True, precision=precision)
        model.backward(rows[:2])
        assert {p.dtype for p in model.backbone.parameters()} == {torch.float32}
        found.append(gradients(prompt=model.prompt, gate=model.gate, backbone=model.backbone))
    for name, exact in found[0].items():
        assert 0.99 <= torch.cosine_similarity(exact.double(), found[1][name].double(), dim=0) < 1


def test_a_masked_model_takes_igate_s_defaults(make):
    model = make("p-tuning", "roberta", train_backbone=True)
    assert model.settings.batch_size == 8
    assert model.prompt.lstm.hidden_size == model.backbone.config.hidden_size
    groups = model.optimizer().param_groups
    assert [(g["lr"], g["weight_decay"]) for g in groups] == [(5e-5, 0), (1e-5, 0.1), (1e-5, 0)]
    decayed = {id(p) for p in groups[1]["params"]}
    for name, parameter in model.backbone.named_parameters():
        assert (id(parameter) in decayed) != ("bias" in name or "norm" in name.lower())
    assert make("p-tuning", "roberta", batch_size=32).settings.batch_size == 32


@pytest.mark.parametrize("prompt", ["p-tuning", "none", "dart"])
def test_fine_tuning_overfits_a_few_rows(make, rows, prompt):
    rates = {"learning_rate": 1e-2, "backbone_learning_rate": 1e-2}
    model = make(prompt, "roberta", gate="trained", train_backbone=True, steps=60, **rates)
    assert model.fit(rows).predict(rows) == [row["label"] for row in rows]


@pytest.mark.parametrize("prompt", ["p-tuning", "dart"])
def test_run_b_after_run_a_equals_run_b_alone(make, rows, prompt):
    def run(seed, on_step=None):
        model = make(prompt, "bert", gate="trained", train_backbone=True, steps=4, seed=seed)
        model.fit(rows, on_step=on_step and (lambda _: on_step(model)))
        return torch.cat([weights(m) for m in (model.prompt, model.gate, model.backbone)])

    alone = run(1)
    state = torch.get_rng_state()
    assert not torch.equal(run(0), alone)
    assert torch.equal(torch.get_rng_state(), state)
    # Nor does training notice predictions, or random draws, between its steps.
    assert torch.equal(run(1, lambda model: (model.predict(rows), torch.rand(3))), alone)


def test_dropout_is_on_only_while_a_backbone_is_fitted(make, rows):
    for train_backbone in (False, True):
        model = make("p-tuning", "roberta", train_backbone=train_backbone, steps=1)
        without = model.backward(rows)
        model.fit(rows)
        assert (model.history[0]["loss"] != pytest.approx(without, rel=1e-4)) == train_backbone
        assert model.predict_proba(rows).equals(model.predict_proba(rows))
        assert not model.backbone.training


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_the_best_checkpoint_includes_the_backbone_and_the_gate(make, sample, metric):
    rows = [row for row in sample.train if row["label"] < 2]
    # Training learns the opposite of what dev asks for, so its last checkpoint is not the best.
    dev = [row | {"label": 1 - row["label"]} for row in rows[:8]]
    options = {"label_words": {0: "yes", 1: "no"}, "dev_metric": metric, "eval_every": 1}
    options |= {"learning_rate": 1e-2, "backbone_learning_rate": 1e-2, "steps": 40}
    model = make("p-tuning", "roberta", gate="trained", train_backbone=True, **options)
    seen = []

    def state():
        return torch.cat([weights(m) for m in (model.prompt, model.gate, model.backbone)])

    model.fit(rows[:8], dev, on_step=lambda entry: seen.append((entry[f"dev_{metric}"], state())))
    best = max(score for score, _ in seen)
    assert seen[-1][0] < best
    assert torch.equal(state(), [kept for score, kept in seen if score == best][-1])
    labels = [row["label"] for row in dev]
    assert classification_metrics(model.predict(dev), labels, 2)[metric] == best


def test_patience_stops_training_that_gains_nothing(make, rows):
    model = make("p-tuning", "roberta", learning_rate=1e-12, steps=50, eval_every=2, patience=3)
    model.fit(rows, rows)
    assert len(model.history) == len(model.batches) == 8


@pytest.mark.parametrize("architecture", MASKED)
def test_the_last_position_is_usable_and_the_next_is_refused(make, architecture):
    row = {"premise": "the " * 400, "hypothesis": "the"}
    with pytest.warns(UserWarning, match="1 of 1 rows were cut"):
        assert len(make("p-tuning", architecture, max_length=256).predict([row])) == 1
    with pytest.raises(ValueError, match=r"needs 257 positions, but .* has 256"):
        make("p-tuning", architecture, max_length=257).predict([row])


@pytest.mark.parametrize("name", [*MASKED, DISTILLED])
def test_special_tokens_in_a_text_stay_text(make, name):
    model = make("none", name)
    (example,) = model.encoder.encode([{"premise": "<mask> </s>", "hypothesis": "<s> {answer}"}])
    special = {getattr(model.tokenizer, f"{x}_token_id") for x in ("cls", "sep", "mask")}
    assert [example.kinds[i] for i, token in enumerate(example.ids) if token in special] == [
        "special",
        "answer",
        "special",
    ]


def test_show_puts_the_answer_at_the_mask(make):
    row = {"premise": "It rains", "hypothesis": "It is wet", "label": 0}
    assert repr(make("softprompt", "roberta").show([row])) == (
        "[<s>] It rains .[answer: yes][soft 0][soft 1] It is wet[soft 2][</s>]"
    )


@pytest.mark.parametrize(
    ("prompt", "model", "options", "message"),
    [
        ("none", "roberta", {"template": "{premise}"}, "exactly one {answer}.* has 0"),
        ("none", "roberta", {"template": "{answer}{premise}{answer}"}, "exactly one.* has 2"),
        ("p-tuning", "roberta", {"sequence_size": 2}, "CoRe .* needs a causal model"),
        ("p-tuning", "roberta", {"sequence_size": 16}, "CoRe .* needs a causal model"),
        ("prefix", "bert", {"template": CLOZES["none"]}, "'prefix' needs a causal model"),
        ("dart", "gpt2", {"template": "{premise}?{answer}"}, "'dart' needs a masked model"),
        ("dart", "bert", {"template": CLOZES["p-tuning"]}, "cannot fill the template's {soft}"),
        ("none", "roberta", {"label_words": {0: "yes", 1: "no way"}}, "'no way' is .* tokens"),
        ("none", "bert", {"label_words": {0: "yes", 1: "是"}}, "'是' is not in the vocabulary"),
        ("none", "bert", {"dev_metric": "f1"}, "needs two labels, not 3"),
        ("none", "bert", {"train_backbone": "False"}, "must be True or False"),
        ("dart", "bert", {"fluency_masking": 10}, "fluency_masking must be a number from 0 to 1"),
        ("none", "bert", {"backbone_learning_rate": 0}, "backbone_learning_rate must be"),
    ],
)
def test_bad_input_is_refused_by_name(make, prompt, model, options, message):
    with pytest.raises(ValueError, match=message):
        make(prompt, model, **options)


@pytest.mark.parametrize("architecture", MASKED)
def test_a_checkpoint_without_its_head_is_refused(make, tmp_path, architecture):
    model = make("none", architecture)
    model.backbone.base_model.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no LM head"):
        make("none", tmp_path)
    model.backbone.config.architectures = None  # so that only the weights can tell
    model.backbone.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has no LM head.* would be random"):
        make("none", tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("prompt", ["p-tuning", "dart"])
def test_cuda_equals_the_cpu(make, rows, prompt):
    options = {"gate": "trained", "train_backbone": True, "steps": 2}
    cpu, cuda = (make(prompt, "roberta", device=d, **options) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda.predict_proba(rows), cpu.predict_proba(rows), atol=5e-3)
    half = make(prompt, "roberta", device="cuda", precision="bf16", **options).fit(rows, rows)
    assert not torch.equal(weights(half.backbone), weights(cpu.backbone))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "expected"), [("rte", "accuracy", 51.26), ("mrpc", "f1", 61.89)]
)
def test_zero_shot_roberta_large_scores_as_plain_transformers_does(
    benchmarks, name, metric, expected
):
    rows = few_shot(name, Split(13), benchmarks).validation
    settings = igate_settings("paper", "FacebookAI/roberta-large", name, "lm-bff", max_length=512)
    model = PromptClassifier(**vars(settings) | {"precision": "fp32"}, progress=False)
    found = classification_metrics(model.predict(rows), list(rows["label"]), 2)
    assert found[metric] == pytest.approx(expected, abs=0.005)
