"""One model under several threads, and work that grows with the job."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import families
from coregate.classifier.engine import packing


@pytest.fixture
def eager_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize(
    ("architecture", "prompt", "options"),
    [
        ("roberta", "p-tuning", {"template": "{answer}{soft} {premise}", "gate": "trained"}),
        ("gpt2", "p-tuning", {"gradient_checkpointing": True}),
        ("llama", "prefix", {}),
        ("opt", "softprompt", {}),
    ],
)
def test_eight_threads_get_the_single_threaded_results(
    make, tiny, rows, tmp_path, eager_threads, architecture, prompt, options
):
    if architecture not in tiny:
        architecture = families.build(architecture, tmp_path, tiny["llama"])
    model = make(prompt, architecture, **options)
    model.backbone.train()  # predicting has no dropout, and must not switch it off for others
    jobs = [rows[: 1 + number % len(rows)] for number in range(48)]
    expected = [model.predict_proba(job) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        for found, alone in zip(pool.map(model.predict_proba, jobs), expected, strict=True):
            np.testing.assert_allclose(found, alone, atol=1e-6)
    assert all(module.training for module in model.backbone.modules())
    assert torch.backends.mkldnn.enabled


def test_threads_may_load_models_at_once(make, rows, eager_threads):
    expected = make().predict(rows)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: make().predict(rows), range(8))) == [expected] * 8


def phrases(count):
    return {number: f"topic {number} here" for number in range(count)}


def test_attention_grows_with_the_label_phrases_and_not_with_their_square(make, rows):
    def scores_computed(count):
        model = make(label_words=phrases(count))
        sequence = model.network.head.scoring_sequence(model.encoder.encode(rows[:1])[0])
        layout = packing.collate([sequence], False, model.device).layout
        return np.dot(layout.lengths, layout.key_lengths)

    assert scores_computed(600) < 15 * scores_computed(60)


@pytest.mark.parametrize("prompt", ["softprompt", "prefix"])
def test_many_label_phrases_score_as_a_few_do(make, rows, prompt):
    many, few = phrases(120), {number: f"topic {number} here" for number in (0, 57, 119)}
    found, expected = (
        make(prompt, label_words=words, phrase_scoring="sum").label_scores(
            rows[:2], demonstrations=[rows[2] | {"label": 0}]
        )
        for words in (many, few)
    )
    np.testing.assert_allclose(found[list(few)], expected, atol=1e-3)
