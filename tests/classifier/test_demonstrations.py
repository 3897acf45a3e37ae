"""Few-shot inference: demonstrations are read once, and score as if they stood before each row."""

import numpy as np
import pytest

from reference import Reference
from reference_igate import GatedReference
from support import ARCHITECTURES, PHRASES, PROMPTS, WORDS


@pytest.mark.parametrize("words", [WORDS, PHRASES], ids=["words", "phrases"])
@pytest.mark.parametrize("prompt", [*PROMPTS, "none"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_remembered_prefix_scores_as_the_whole_sequence(make, rows, architecture, prompt, words):
    model = make(prompt, architecture, label_words=words, token_budget=120)
    shown, asked = rows[:3], rows[3:]
    expected = Reference(model).probabilities(asked, shown).log()
    found = np.log(model.predict_proba(asked, demonstrations=shown))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(found - np.log(model.predict_proba(asked))).max(axis=None) > 1e-2
    assert model.predict(asked, demonstrations=shown) == expected.argmax(1).tolist()


def test_each_demonstration_has_its_own_gate(make, rows):
    model = make(gate="trained")
    expected = GatedReference(model).probabilities(rows[3:], rows[:3])
    np.testing.assert_allclose(
        model.predict_proba(rows[3:], demonstrations=rows[:3]), expected, atol=1e-4
    )


def test_demonstrations_pass_through_the_backbone_once(make, rows):
    model, tokens = make(token_budget=1), []
    model.backbone.base_model.register_forward_pre_hook(
        lambda _, __, kwargs: tokens.append(kwargs["inputs_embeds"].shape[1]), with_kwargs=True
    )
    model.predict(rows[3:])
    alone = sum(tokens)
    model.predict(rows[3:], demonstrations=rows[:3])
    shown = sum(map(model.encoder.length, model.encoder.encode(rows[:3], labelled=True)))
    assert sum(tokens) == 2 * alone + shown


def test_no_demonstrations_are_zero_shot(make, rows):
    model = make()
    assert model.predict_proba(rows, demonstrations=[]).equals(model.predict_proba(rows))


@pytest.mark.parametrize(("prompt", "extra"), [("softprompt", 1), ("prefix", 5)])
def test_demonstrations_may_fill_the_positions_but_not_exceed_them(make, prompt, extra):
    model = make(prompt, template="{soft}" * (prompt == "softprompt") + " {a}{answer}")
    half = {"a": "yes " * (128 - extra - 1), "label": 0}
    assert len(model.predict([half], demonstrations=[half])) == 1
    with pytest.raises(ValueError, match=r"take 128 positions and the longest row 129, but .* 256"):
        model.predict([half, {"a": half["a"] + "yes"}], demonstrations=[half])
    with pytest.raises(ValueError, match="The 3 demonstrations take 384 positions, but"):
        model.predict([half], demonstrations=[half] * 3)


def test_bad_demonstrations(make, rows):
    with pytest.raises(ValueError, match="In the demonstrations: Row 0 has no column 'label'"):
        make().predict(rows, demonstrations=[{"premise": "a", "hypothesis": "b"}])
    with pytest.raises(ValueError, match="Demonstrations need a causal model"):
        make(model="roberta").predict(rows, demonstrations=rows)
