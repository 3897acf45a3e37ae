"""The scikit-learn classifier, and the habits that its users bring to the others."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from coregate import PromptClassifier, PromptEstimator, register
from coregate.models.losses import cross_entropy
from support import PHRASES

TEXTS = ["The ferry left.", "The door is open.", "It was full.", "She came late."] * 3
Y = ["yes", "no", "no", "maybe"] * 3

# A prompt alone can hardly steer a tiny random model.
FINE_TUNED = {"steps": 80, "train_backbone": True, "options": {"backbone_learning_rate": 0.01}}


@pytest.fixture
def estimator(tiny):
    return PromptEstimator(tiny["gpt2"], steps=2, precision="fp32", device="cpu")


@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
        "check_estimators_fit_returns_self",
        "check_estimators_overwrite_params",
        "check_dont_overwrite_parameters",
        "check_dict_unchanged",
        "check_fit_score_takes_y",
        "check_fit_idempotent",
        "check_fit_check_is_fitted",
        "check_classifiers_one_label",
        "check_classifiers_regression_target",
        "check_supervised_y_2d",
        "check_pipeline_consistency",
    ],
)
def test_scikit_learn_s_own_checks(estimator, check):
    """Those that fit on numbers pass too, since a number is read as its text."""
    plain = PromptEstimator() if "default" in check else estimator
    getattr(estimator_checks, check)("PromptEstimator", plain)


def test_the_rows_order_moves_only_the_rounding(estimator):
    """scikit-learn's own check of this asks for nine digits, and fp32 has seven."""
    fitted = estimator.fit(TEXTS, Y)
    backwards = fitted.predict_proba(TEXTS[::-1])[::-1]
    np.testing.assert_allclose(backwards, fitted.predict_proba(TEXTS), atol=1e-6)


@pytest.mark.parametrize(
    "y", [Y, [2, 0, 0, 1] * 3, [True, False] * 6], ids=["words", "ids", "bool"]
)
def test_it_learns_and_its_probabilities_follow_the_classes(estimator, y):
    fitted = estimator.set_params(**FINE_TUNED).fit(TEXTS, y)
    assert list(fitted.classes_) == sorted(set(y))
    assert list(fitted.classes_[fitted.predict_proba(TEXTS).argmax(1)]) == y
    assert fitted.score(TEXTS, y) == 1


def test_texts_pairs_and_tables_are_all_taken(estimator):
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    named = pd.DataFrame(pairs, range(5, 17), ["label", "answer"])
    expected = clone(estimator).fit(pairs, Y).predict_proba(pairs)
    for X in (np.array(pairs), pd.DataFrame(pairs), named):
        np.testing.assert_array_equal(estimator.fit(X, pd.Series(Y)).predict_proba(X), expected)
    for X in (named[["answer", "label"]], pairs):
        np.testing.assert_array_equal(estimator.predict_proba(X), expected)
    with pytest.raises(ValueError, match="1 texts in each row, but this estimator was fitted on 2"):
        estimator.predict(TEXTS)


def test_it_works_in_a_pipeline_a_cross_validation_and_a_search(estimator):
    pipeline = make_pipeline(FunctionTransformer(lambda X: [x.lower() for x in X]), estimator)
    assert len(cross_val_score(pipeline, TEXTS, Y, cv=3, scoring="neg_log_loss")) == 3
    search = GridSearchCV(estimator, {"sequence_size": [1, 2]}, cv=2, error_score="raise")
    best = search.fit(TEXTS, Y).best_estimator_
    assert best.classifier_.settings.sequence_size == search.best_params_["sequence_size"]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(best)).predict_proba(TEXTS), best.predict_proba(TEXTS)
    )


def test_a_search_s_workers_know_a_registered_loss(estimator):
    register("loss", "mine")(lambda *both: 2 * cross_entropy(*both))
    grid = {"options": [{"loss": "mine"}]}
    search = GridSearchCV(estimator, grid, cv=2, n_jobs=2, refit=False, error_score="raise")
    assert np.isfinite(search.fit(TEXTS, Y).cv_results_["mean_test_score"]).all()


def test_it_holds_to_its_columns_names_and_its_own_parameters(estimator):
    estimator.fit(pd.DataFrame({"review": TEXTS}), Y)
    assert list(estimator.feature_names_in_) == ["review"]
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(pd.DataFrame({"title": TEXTS}))
    with pytest.raises(ValueError, match=r"\['steps'\] are arguments of the estimator itself"):
        estimator.set_params(options={"steps": 5}).fit(TEXTS, Y)


def test_sample_weight_scales_each_row_s_loss(estimator):
    plain, doubled = (clone(estimator).fit(TEXTS, Y, sample_weight=[w] * 12) for w in (1, 2))
    first_losses = [fitted.classifier_.history[0]["loss"] for fitted in (plain, doubled)]
    assert first_losses[1] == pytest.approx(2 * first_losses[0])


def test_given_words_go_to_their_classes_and_the_model_can_be_saved(estimator, tmp_path):
    words = {"yes": "maybe", "no": "yes", "maybe": "no"}
    estimator.set_params(label_words=words, template="{soft} {text}{answer}").fit(TEXTS, Y)
    assert estimator.classifier_.settings.label_words == words
    estimator.classifier_.save(tmp_path)
    assert PromptClassifier.load(tmp_path).predict(TEXTS) == list(estimator.predict(TEXTS))


def test_a_class_s_weight_draws_predictions_to_it(estimator):
    estimator.set_params(**FINE_TUNED)
    shares = [
        clone(estimator).set_params(class_weight=weight).fit(["Same."] * 8, [0] * 6 + [1] * 2)
        for weight in (None, "balanced", {0: 1, 1: 9})
    ]
    found = [fitted.predict_proba(["Same."])[0, 1] for fitted in shares]
    assert found == pytest.approx([0.25, 0.5, 0.75], abs=0.12)


@pytest.mark.parametrize("options", [{"label_words": PHRASES}, {"model": "roberta"}])
def test_a_row_s_weight_counts_like_copies_of_it(make, rows, options):
    model = make(steps=1, **options)
    weights = [3, 0, 1]
    expected = 4 / 3 * make(**options).backward([rows[0]] * 3 + [rows[2]])
    assert model.fit(rows[:3], weights=weights).history[0]["loss"] == pytest.approx(
        expected, rel=1e-5
    )
    with pytest.raises(ValueError, match="weights must be 3 finite numbers"):
        model.fit(rows[:3], weights=[1, -1, 1])


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ("One text.", Y, "not str"),
        (TEXTS, Y[:3], "inconsistent numbers"),
        ([*TEXTS[:-1], None], Y, "Row 11 holds None"),
    ],
)
def test_bad_input_is_named(estimator, X, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)


def test_the_classifier_takes_plain_texts_if_its_template_has_one_column(make):
    model = make(template="{soft} {message}{answer}")
    expected = model.predict_proba([{"message": text} for text in TEXTS])
    series = pd.Series(TEXTS, range(5, 17))
    assert model.predict_proba(TEXTS).equals(expected)
    assert model.predict_proba(series).equals(expected.set_axis(series.index))
    with pytest.raises(ValueError, match=r"template reads \['premise', 'hypothesis'\]"):
        make().predict(TEXTS)


@pytest.mark.parametrize("y", [Y, np.array(Y), pd.Series(Y)], ids=["list", "array", "series"])
def test_fit_with_x_and_y_points_to_the_estimator(make, y):
    with pytest.raises(ValueError, match=r"use coregate\.PromptEstimator"):
        make(template="{soft} {text}{answer}").fit(TEXTS, y)


def test_repr_says_what_the_model_is(make, rows):
    model = make(sequence_size=2, steps=1)
    assert repr(model).startswith("<PromptClassifier, untrained: model=")
    for words in ("trained for 1 step", "sequence_size=2", "{0: 'yes', 1: 'no', 2: 'maybe'}"):
        assert words in repr(model.fit(rows))
