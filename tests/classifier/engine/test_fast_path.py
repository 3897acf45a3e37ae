"""The packed forward pass against plain transformers, and the properties that follow from it."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from coregate.classifier.engine import packing
from coregate.models.sequence import core_sequence
from reference import Reference
from support import ARCHITECTURES, PHRASES, PROMPTS, gradient, relative_error

GPT2 = "openai-community/gpt2"


def assert_matches_reference(model, rows, tolerance=1e-4):
    reference = Reference(model)
    expected = reference.loss(rows)
    expected.backward()
    expected_gradient = gradient(model)
    assert model.backward(rows) == pytest.approx(expected.item(), rel=tolerance)
    assert relative_error(gradient(model), expected_gradient) < 10 * tolerance


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_equal_plain_transformers(make, rows, architecture, prompt, size):
    model = make(prompt, architecture, label_words=PHRASES, sequence_size=size)
    assert [len(answer) > 1 for answer in model.encoder.answers] == [False, True, True]
    assert_matches_reference(model, rows)


@pytest.mark.parametrize("prompt", [*PROMPTS, "none"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("words", [{0: "yes", 1: "no"}, PHRASES], ids=["words", "phrases"])
def test_scores_equal_plain_transformers(make, rows, architecture, prompt, words):
    model = make(prompt, architecture, label_words=words)
    expected = Reference(model).probabilities(rows[:3])
    # In logarithms, or the long phrases' tiny probabilities would pass whatever they were.
    np.testing.assert_allclose(np.log(model.predict_proba(rows[:3])), expected.log(), atol=1e-3)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("architecture", ["gptj", "llama"])
def test_a_rotated_prefix_equals_keys_turned_by_hand(make, rows, architecture, size):
    model = make("prefix", architecture, sequence_size=size, rotate_prefix=True)
    assert_matches_reference(model, rows)
    shown = rows[3 : 2 + size]
    found = np.log(model.predict_proba(rows[:3], demonstrations=shown))
    expected = Reference(model).probabilities(rows[:3], shown).log()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    unrotated = make("prefix", architecture).predict_proba(rows[:3], demonstrations=shown)
    assert not np.allclose(found, np.log(unrotated), atol=1e-3)


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_equal_plain_transformers(make, rows, name, prompt):
    model = make(prompt, name, label_words=PHRASES, sequence_size=2)
    assert_matches_reference(model, rows[:2], tolerance=2e-4)
    expected = Reference(model).probabilities(rows[:1])
    np.testing.assert_allclose(np.log(model.predict_proba(rows[:1])), expected.log(), atol=2e-3)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_bf16_gradient_points_the_same_way_on_gpt2(make, rows, prompt):
    gradients = []
    for precision in ("fp32", "bf16"):
        model = make(prompt, GPT2, precision=precision, sequence_size=2)
        model.backward(rows[:4])
        gradients.append(gradient(model))
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*(g.double() for g in gradients), dim=0) >= 0.99


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_trains_fp32_parameters(make, rows, architecture, prompt):
    options = {"steps": 2, "batch_size": 4, "sequence_size": 2}
    half = make(prompt, architecture, precision="bf16", **options).fit(rows)
    full = make(prompt, architecture, **options).fit(rows)
    assert {p.dtype for p in half.prompt.parameters()} == {torch.float32}
    assert torch.bfloat16 in {p.dtype for p in half.backbone.parameters()}
    assert half.backbone.get_output_embeddings().weight.dtype == torch.float32
    assert half.history[0]["loss"] == pytest.approx(full.history[0]["loss"], rel=0.02)


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_row_scores_the_same_alone_and_in_any_batch(make, rows, architecture, prompt):
    model = make(prompt, architecture, sequence_size=2)
    alone = np.concatenate([model.predict_proba([row]) for row in rows])
    np.testing.assert_allclose(model.predict_proba(rows), alone, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(rows[::-1]), alone[::-1], atol=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "template",
    [
        "{soft}{soft} {premise} {hypothesis}{answer}",
        "{premise}{soft} {hypothesis}{soft}{answer}",
        "{premise} {hypothesis}{soft}{soft}{answer}",
    ],
)
def test_soft_prompt_set_to_words_equals_the_text_prompt(make, rows, architecture, template):
    soft = make("softprompt", architecture, template=template)
    text = template.replace("{soft}", " yes", 1).replace("{soft}", " no")
    ids = soft.tokenizer.encode(" yes no")
    soft.prompt.vectors.data = soft.backbone.get_input_embeddings().weight[ids]
    expected = make("none", architecture, template=text).predict_proba(rows)
    np.testing.assert_allclose(soft.predict_proba(rows), expected, atol=1e-5)


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_first_example_affects_the_second_and_never_the_reverse(
    make, rows, architecture, prompt
):
    model = make(prompt, architecture)
    a, b, c = model.encoder.encode(rows[:3], labelled=True)

    def scores(*examples):
        network, vectors = model.network, model.prompt()
        sequence = core_sequence(examples, network.head.answers, network.head.prefix_length)
        batch = packing.collate([sequence], prompt == "prefix", model.device)
        return network.head.scores(network.run(batch, vectors), batch, vectors).tolist()

    assert scores(a, b)[0] == pytest.approx(scores(a, c)[0], abs=1e-5)
    assert scores(a, b)[0] == pytest.approx(scores(a)[0], abs=1e-5)
    assert abs(scores(a, b)[1] - scores(c, b)[1]) > 1e-3


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("budget", [1, 150, 250])
def test_the_token_budget_does_not_change_the_gradient(make, rows, prompt, budget):
    whole = make(prompt, sequence_size=2, token_budget=10_000)
    split = make(prompt, sequence_size=2, token_budget=budget)
    assert split.backward(rows) == pytest.approx(whole.backward(rows), rel=1e-5)
    assert relative_error(gradient(split), gradient(whole)) < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_backbone_remains_a_stock_model(make, tiny, rows, architecture):
    model = make("prefix", architecture)
    model.backward(rows)
    ids = torch.randint(600, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    stock = AutoModelForCausalLM.from_pretrained(tiny[architecture])
    found, expected = (m(ids, attention_mask=mask).logits[:, 3:] for m in (model.backbone, stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
