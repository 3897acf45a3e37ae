"""Every family against its stock forward pass, one unpadded sequence at a time."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import families
from coregate import PromptClassifier
from coregate.classifier import families as known
from coregate.classifier.engine import attention, forward
from families import FAMILIES, PACKED_CAUSAL, PACKED_MASKED, PLAIN_CAUSAL, PLAIN_MASKED
from reference import Reference
from support import ARCHITECTURES, CLOZES, MASKED, PHRASES, gradient, gradients, relative_error

CAUSAL_FAMILIES, MASKED_FAMILIES = [*PACKED_CAUSAL, *PLAIN_CAUSAL], [*PACKED_MASKED, *PLAIN_MASKED]


@pytest.fixture(scope="session")
def of(tiny, tmp_path_factory, make):
    """Builds a classifier on a tiny model of a family."""

    @cache
    def folder(family):
        tokenizer = tiny["roberta" if family in MASKED_FAMILIES else "llama"]
        return families.build(family, tmp_path_factory.mktemp(family), tokenizer)

    def build(family, prompt="softprompt", **options):
        if family in MASKED_FAMILIES:
            return make(prompt, folder(family), template=CLOZES[prompt], **options)
        return make(prompt, folder(family), label_words=PHRASES, **options)

    return build


def stock(model):
    auto = AutoModelForMaskedLM if model.encoder.masked else AutoModelForCausalLM
    return auto.from_pretrained(model.settings.model, attn_implementation="eager")


def stock_logits(plain, model, ids):
    ids = torch.tensor(ids)
    words = plain.get_input_embeddings()(ids.clamp(min=0))
    inputs = torch.where(ids[:, None] < 0, model.prompt()[(~ids).clamp(min=0)], words)
    return plain(inputs_embeds=inputs[None]).logits[0]


def answer_scores(plain, model, examples, labels):
    """The log-probability of each example's label, with all of them in one sequence."""
    ids, spans = [], []
    for example, label in zip(examples, labels, strict=True):
        ids += example.ids + (answer := model.encoder.answers[label])
        spans.append(range(len(ids) - len(answer), len(ids)))
    log_p = stock_logits(plain, model, ids).log_softmax(-1)
    return [sum(log_p[i - 1, ids[i]] for i in span) for span in spans]


def test_every_packed_family_is_tested():
    assert {*ARCHITECTURES, *PACKED_CAUSAL} == {*known.CAUSAL}
    assert {*MASKED, *PACKED_MASKED} == {*known.MASKED}


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
def test_a_causal_family_equals_plain_transformers(of, rows, family):
    model = of(family, sequence_size=2)
    assert forward.runs_packed(model.backbone) == (family in PACKED_CAUSAL)
    plain, examples = stock(model), model.encoder.encode(rows[:5], labelled=True)
    assert min(len(example.ids) for example in examples) > 9  # the window

    groups = [examples[i : i + 2] for i in range(0, 5, 2)]
    loss = -sum(sum(answer_scores(plain, model, g, [e.label for e in g])) for g in groups) / 5
    loss.backward()
    expected = gradient(model)
    assert model.backward(rows[:5]) == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(gradient(model), expected) < 1e-3

    for shown in (0, 2):
        before, labels = examples[3 : 3 + shown], [e.label for e in examples[3 : 3 + shown]]
        scores = [
            [answer_scores(plain, model, [*before, e], [*labels, y])[-1].item() for y in PHRASES]
            for e in examples[:2]
        ]
        found = model.label_scores(rows[:2], demonstrations=rows[3 : 3 + shown])
        np.testing.assert_allclose(found, scores, atol=1e-3)


@pytest.mark.parametrize("family", MASKED_FAMILIES)
def test_a_masked_family_equals_plain_transformers(of, rows, family):
    model = of(family, train_backbone=True)
    assert forward.runs_packed(model.backbone) == (family in PACKED_MASKED)
    plain, examples = stock(model), model.encoder.encode(rows, labelled=True)
    words = [token for (token,) in model.encoder.answers]
    logits = torch.stack(
        [stock_logits(plain, model, e.ids)[e.positions("answer")[0], words] for e in examples]
    )
    np.testing.assert_allclose(model.label_scores(rows), logits.detach(), atol=1e-4)

    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([e.label for e in examples]))
    loss.backward()
    expected = gradient(model)
    assert model.backward(rows) == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(gradient(model), expected) < 1e-3
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])
        for module in (model.backbone, plain)
    )
    assert relative_error(ours, theirs) < 1e-3


@pytest.mark.parametrize("family", PACKED_CAUSAL)
def test_a_prefix_equals_keys_in_the_cache(of, rows, family):
    model = of(family, "prefix", sequence_size=2, rotate_prefix=family in known.ROTARY)
    # Short enough for the prefix to reach the answer through two windows.
    rows = [
        row | {"premise": row["premise"][:12].strip(), "hypothesis": row["hypothesis"][:12].strip()}
        for row in rows
    ]
    loss = Reference(model).loss(rows[:4])
    loss.backward()
    expected = gradient(model)
    assert model.backward(rows[:4]) == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(gradient(model), expected) < 1e-3


@pytest.mark.parametrize("family", ["mistral", "gemma2", "modernbert"])
def test_windows_and_soft_caps_hold_in_a_gpu_s_attention(of, rows, family, monkeypatch):
    model = of(family)
    expected = model.backward(rows), gradient(model), model.label_scores(rows)
    monkeypatch.setattr("coregate.classifier.engine.packing.pads_attention", lambda device: True)
    monkeypatch.delattr(attention, "_block_by_block")
    assert model.backward(rows) == pytest.approx(expected[0], rel=1e-4)
    assert relative_error(gradient(model), expected[1]) < 1e-3
    np.testing.assert_allclose(model.label_scores(rows), expected[2], atol=1e-3)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "modernbert"])
def test_a_packed_backbone_still_works_as_a_stock_one(of, family):
    model, ids = of(family), torch.arange(5, 35)[None]
    torch.testing.assert_close(
        model.backbone(ids).logits, stock(model)(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_in_bf16_and_is_saved_and_loaded(of, rows, family, tmp_path):
    options = {"gate": "trained", "steps": 2, "batch_size": 4, "gradient_checkpointing": True}
    model = of(family, "p-tuning", precision="bf16", **options).fit(rows)
    exact = of(family, "p-tuning", **options).fit(rows)
    assert model.history[0]["loss"] == pytest.approx(exact.history[0]["loss"], rel=0.05)
    model.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    np.testing.assert_allclose(loaded.label_scores(rows), model.label_scores(rows), atol=1e-5)


@pytest.mark.parametrize("family", ["opt", "deberta-v2"])
def test_checkpointing_changes_no_gradient_on_the_plain_path(of, rows, family):
    found = []
    for on in (False, True):
        (model := of(family, gradient_checkpointing=on)).backward(rows)
        found.append(gradients(prompt=model.prompt)["prompt"])
    assert relative_error(*found) < 1e-5


@pytest.mark.parametrize(
    "options", [{"objective": "attuning"}, {"context": "random-labels"}, {"gate": "trained"}]
)
def test_the_plain_path_equals_the_packed_one(make, rows, monkeypatch, options):
    def results():
        torch.manual_seed(0)
        model = make(label_words=PHRASES, sequence_size=3, **options)
        return forward.runs_packed(model.backbone), model.backward(rows), gradient(model)

    packed = results()
    monkeypatch.setattr(known, "CAUSAL", ())
    plain = results()
    assert (packed[0], plain[0]) == (True, False)
    assert plain[1] == pytest.approx(packed[1], rel=1e-4)
    assert relative_error(plain[2], packed[2]) < 1e-3


@pytest.mark.parametrize(
    ("family", "prompt", "options", "named"),
    [
        ("opt", "prefix", {}, "prompt='prefix'"),
        ("albert", "dart", {}, "prompt='dart'"),
        ("opt", "softprompt", {"sequence_size": 2, "objective": "filtering"}, "objective="),
        ("opt", "softprompt", {"sequence_size": 2, "context": "none"}, "context='none'"),
    ],
)
def test_what_the_plain_path_cannot_do_is_refused_by_name(of, family, prompt, options, named):
    with pytest.raises(ValueError, match=f"{named}.* needs the packed path"):
        of(family, prompt, **options)


@pytest.mark.parametrize("family", PACKED_MASKED)
def test_dart_starts_as_the_text_prompt(of, make, rows, family):
    dart = of(family, "dart")
    text = make("none", dart.settings.model, template=CLOZES["dart"])
    np.testing.assert_allclose(dart.label_scores(rows), text.label_scores(rows), atol=1e-5)
    assert dart.backward(rows) > dart.loss(rows)  # with its fluency loss


def test_a_causal_model_that_looks_ahead_is_refused(make, tiny, tmp_path):
    families.build("gemma3_text", tmp_path, tiny["llama"], use_bidirectional_attention=True)
    with pytest.raises(ValueError, match="neither masked nor causal"):
        make(model=tmp_path)


def test_an_encoder_set_up_as_a_decoder_is_a_causal_model(make, tiny, rows, tmp_path):
    model = make(model=families.build("bert", tmp_path, tiny["llama"], is_decoder=True))
    (example,) = model.encoder.encode(rows[:1])
    expected = [answer_scores(stock(model), model, [example], [y])[0].item() for y in range(3)]
    np.testing.assert_allclose(model.label_scores(rows[:1]), [expected], atol=1e-4)


def test_gemma_s_soft_prompt_starts_at_the_scale_of_its_words(of):
    model = of("gemma3_text")
    words = model.backbone.get_input_embeddings()(torch.arange(610))
    assert torch.cdist(model.prompt(), words).min(1).values.max() < 1e-2
