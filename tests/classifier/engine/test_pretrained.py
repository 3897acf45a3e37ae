"""Pretrained models of other families learn, and predict the same once saved and loaded."""

import numpy as np
import pytest

from coregate import PromptClassifier

THINGS = ["film", "book", "meal", "hotel", "song", "game", "play", "trip"]
# The labels go against the words' meanings, so that only training can get them right.
ROWS = [
    {"text": f"A {word} {thing}.", "label": label}
    for thing in THINGS
    for word, label in (("wonderful", "bad"), ("dreadful", "good"))
]
FINE_TUNED = {"gate": "trained", "train_backbone": True, "backbone_learning_rate": 5e-5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("answerdotai/ModernBERT-base", FINE_TUNED),
        ("FacebookAI/xlm-roberta-base", FINE_TUNED),
        ("distilbert/distilbert-base-uncased", FINE_TUNED),
        ("HuggingFaceTB/SmolLM2-360M", {"sequence_size": 2, "learning_rate": 2e-3, "steps": 40}),
    ],
)
def test_it_learns_and_loads_again(name, options, tmp_path):
    options = {"steps": 24, "batch_size": 4, "precision": "fp32", "progress": False} | options
    words = {"bad": "bad", "good": "good"}
    model = PromptClassifier(name, "{soft} {text}{soft} It was{answer}", words, **options)
    before = model.loss(ROWS)
    assert model.fit(ROWS).loss(ROWS) < before / 2
    assert np.mean(np.array(model.predict(ROWS)) == [row["label"] for row in ROWS]) >= 0.75

    model.save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(ROWS), model.predict_proba(ROWS), atol=1e-5)
