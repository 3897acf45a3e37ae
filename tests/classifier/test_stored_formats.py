"""What earlier releases stored still opens. Nothing in tests/stored may ever be made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from coregate import PromptClassifier

STORED = Path(__file__).parents[1] / "stored"
ROWS = [{"text": "A fine film.", "label": "good"}, {"text": "A dull one.", "label": "bad"}]
PROBABILITIES = [[0.1421, 0.8579], [0.1261, 0.8739]]  # of ROWS, after the run's four steps


def run(**options):
    return PromptClassifier(
        "distilbert/distilgpt2",
        "{soft} {text}{answer}",
        {"good": "yes", "bad": "no"},
        prompt="softprompt",
        steps=4,
        precision="fp32",
        device="cpu",
        **options,
    )


@pytest.mark.parametrize("folder", ["model-1", "model-2", "model-3", "model-4"])
def test_a_saved_model(folder):
    model = PromptClassifier.load(STORED / folder, device="cpu")
    then = {"max_length": 256, "tokenization": "separate" if folder == "model-1" else "joined"}
    assert (model.settings, len(model.history)) == (run(**then).settings, 4)
    np.testing.assert_allclose(model.predict_proba(ROWS), PROBABILITIES, atol=1e-3)


def test_a_checkpoint_of_format_1(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint-1", tmp_path / "checkpoints")
    model = run().fit(ROWS, ROWS, checkpoint_dir=folder)
    assert (model.resumed_at, model.settings.max_length) == (2, 256)
    saved = PromptClassifier.load(STORED / "model-1", device="cpu")
    assert model.history[-1]["loss"] == pytest.approx(saved.history[-1]["loss"], abs=1e-3)
    np.testing.assert_allclose(model.predict_proba(ROWS), PROBABILITIES, atol=1e-3)


def test_a_simple_classifier_of_format_3_still_only_matches_its_pair():
    rows = [{"a": "a film", "b": other} for other in ("a film", "a song")]
    found = PromptClassifier.load(STORED / "simple-3").predict_proba(rows)
    np.testing.assert_allclose(found, [[0.1248, 0.8752], [0.8751, 0.1249]], atol=1e-3)
