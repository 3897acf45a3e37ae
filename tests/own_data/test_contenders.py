"""The simple classifiers, the folds, the choice of wording, and the comparison of them all."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coregate import PromptClassifier, own_data
from coregate.own_data import SimpleClassifier, Trial, Wordings

THINGS = ["film", "book", "meal", "hotel", "song", "game", "play", "trip"]


def reviews():
    rows = [
        {"text": f"A {word} {thing}.", "label": label}
        for thing in THINGS
        for word, label in (("wonderful", "1"), ("dreadful", "0"))
    ]
    return own_data.labelled(pd.DataFrame(rows))


class Fixed:
    """A contender that gives these labels, by row number."""

    def __init__(self, answers):
        self.answers = pd.Series(answers)

    def predict(self, rows):
        return self.answers[rows.index].tolist()

    def predict_proba(self, rows):
        return pd.get_dummies(self.answers[rows.index], dtype=float)


def trial_of(data, folds, **contenders):
    trial = Trial(data, folds)
    for fold in folds:
        majority = SimpleClassifier("majority class", data.text_columns, "label").fit(fold.train)
        trial.add("majority class", majority, fold)
        for name, answers in contenders.items():
            trial.add(name, Fixed(answers), fold)
    return trial


@pytest.mark.parametrize("kind", ["TF-IDF", "embeddings"])
def test_a_simple_classifier_learns_single_texts(kind):
    model = SimpleClassifier(kind, ["text"], "label").fit(reviews().rows)
    new = pd.DataFrame({"text": ["A dreadful day.", "A wonderful day."]}, index=[7, 3])
    assert model.predict(new) == ["0", "1"]
    assert list(model.predict_proba(new).index) == [7, 3]


def test_a_pair_is_judged_by_how_its_texts_agree():
    rows = [
        {"a": f"the {thing}", "b": f"the {other}", "label": thing == other}
        for thing, following in zip(THINGS, np.roll(THINGS, 1), strict=True)
        for other in (thing, following)
    ]
    model = SimpleClassifier("TF-IDF", ["a", "b"], "label").fit(rows)
    assert model.predict([{"a": "film", "b": "film"}, {"a": "film", "b": "song"}]) == [True, False]


@pytest.mark.parametrize("texts", [["很好的电影", "很差的电影"], ["!", "?"]])
def test_tf_idf_takes_texts_without_words(texts):
    rows = pd.DataFrame({"text": texts, "label": ["x", "y"]})
    found = SimpleClassifier("TF-IDF", ["text"], "label").fit(rows).predict_proba(rows)
    np.testing.assert_allclose(found.sum(axis="columns"), 1)
    assert found["x"][0] >= found["x"][1]


@given(st.lists(st.integers(3, 12), min_size=2, max_size=4), st.integers(2, 6))
def test_folds_test_each_text_once_and_never_train_on_it(counts, number):
    rows = [
        {"text": spelling(f"text {label}x{i}"), "label": f"l{label}"}
        for label, count in enumerate(counts)
        for i in range(count)
        for spelling in (str.lower, str.upper)[: 1 + i % 2]
    ]
    folds = own_data.cross_validation(own_data.labelled(pd.DataFrame(rows), ["text"]), number)
    tested = pd.concat([fold.test for fold in folds])["text"].str.lower()
    assert sorted(tested) == sorted({row["text"].lower() for row in rows})
    for fold in folds:
        assert not set(fold.train["text"].str.lower()) & set(fold.test["text"].str.lower())
        assert fold.train["label"].nunique() == len(counts)
    shares = pd.DataFrame([fold.test["label"].value_counts() for fold in folds]).fillna(0)
    assert (shares.max() - shares.min()).max() <= 1


def test_intervals_stay_possible_and_never_shrink_to_a_point():
    data = reviews()
    truth = data.rows["label"]
    flipped = truth.map({"0": "1", "1": "0"})
    trial = trial_of(data, own_data.cross_validation(data), right=truth, wrong=flipped, same=truth)
    perfect = trial.accuracy("right")
    assert (perfect.mean, perfect.high) == (100, pytest.approx(100))
    assert perfect.low == pytest.approx(80.64, abs=0.01)  # Wilson's, for 16 of 16
    assert 60 < trial.gain("right", "wrong").low < 100 == trial.gain("right", "wrong").high
    assert trial.gain("right", "same").low < 0 < trial.gain("right", "same").high
    assert trial.best() == "right"


def test_two_labels_get_the_positive_one_s_f1_and_auc():
    data = reviews()
    answers = data.rows["label"].mask(data.rows.index < 4, "1")  # two false positives
    table = trial_of(data, own_data.cross_validation(data), some=answers).table().set_index("arm")
    assert table.loc["some", "f1"] == pytest.approx(100 * 16 / 18)
    assert table.loc["some", "auc"] == pytest.approx(87.5)
    assert table.loc["majority class", "auc"] == 50


def test_the_dev_rows_choose_and_the_test_rows_do_not():
    data = reviews()
    fold, truth = own_data.Fold(**own_data.hold_out(data)), data.rows["label"]
    flipped = truth.map({"0": "1", "1": "0"})
    on_test, on_dev = (
        truth.where(truth.index.isin(rows.index), flipped) for rows in (fold.test, fold.dev)
    )
    assert trial_of(data, [fold], on_test=on_test, on_dev=on_dev).best() == "on_dev"


@pytest.mark.parametrize(
    ("count", "finding"), [(8, "too few rows to tell"), (800, "no better than the commonest")]
)
def test_a_weak_result_on_few_rows_is_not_called_a_failure(count, finding):
    rows = pd.DataFrame({"text": [f"text {i}" for i in range(count)]})
    data = own_data.labelled(rows.assign(label=["a", "b"] * (count // 2)), ["text"])
    trial = trial_of(data, own_data.cross_validation(data), coin=list("aabb") * (count // 4))
    assert finding in trial.findings("coin")[1]


def test_the_wording_follows_the_labels_of_the_rows_that_it_is_given():
    data = reviews()
    wordings = Wordings(data, "distilbert/distilroberta-base", progress=False, precision="fp32")
    assert wordings.best_on(data.rows).label_words == {"0": "terrible", "1": "great"}

    # Here most of the table has its labels the other way round, but not the rows that are given.
    data.rows.loc[4:, "label"] = data.rows["label"].map({"0": "1", "1": "0"})
    wordings = Wordings(data, "distilbert/distilroberta-base", progress=False, precision="fp32")
    assert wordings.best_on(data.rows[:4]).label_words == {"0": "terrible", "1": "great"}
    assert wordings.best_on(data.rows[4:]).label_words == {"0": "great", "1": "terrible"}


def test_a_wording_that_is_given_is_the_only_one(tiny):
    given = "{text} So{answer}", {"0": "no", "1": "yes"}
    assert Wordings(reviews(), str(tiny["roberta"]), *given).candidates == [given]


@pytest.mark.parametrize("kind", ["majority class", "TF-IDF", "embeddings"])
def test_a_saved_simple_classifier_predicts_the_same(tmp_path, kind):
    rows = reviews().rows[1:]
    (model := SimpleClassifier(kind, ["text"], "label").fit(rows)).save(tmp_path)
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    np.testing.assert_allclose(loaded.predict_proba(rows), model.predict_proba(rows), atol=1e-6)


def test_tf_idf_keeps_a_word_whole_with_its_vowel_signs():
    rows = pd.DataFrame({"text": ["दिन", "दान", "दीन"] * 2, "label": list("abc") * 2})
    assert SimpleClassifier("TF-IDF", ["text"], "label").fit(rows).predict(rows) == list("abcabc")


def test_texts_that_the_english_encoder_cannot_read_get_a_multilingual_one():
    rows = pd.DataFrame({"text": ["อาหารอร่อยมาก", "บริการแย่มาก"], "label": ["good", "bad"]})
    model = SimpleClassifier("embeddings", ["text"], "label").fit(rows)
    assert model.predict(["ชอบมาก รสชาติดี", "แย่ที่สุด ไม่ชอบเลย"]) == ["good", "bad"]


def test_the_embeddings_read_a_long_text_to_its_end():
    model = SimpleClassifier("embeddings", ["text"], "label").fit(reviews().rows)
    filler = "We went there on a Monday. " * 73  # twice what the encoder holds
    assert model.predict([f"{filler}A {word} trip." for word in ("dreadful", "wonderful")]) == [
        "0",
        "1",
    ]


def test_the_winner_among_coins_is_reported_at_chance():
    rng, honest, highest = np.random.default_rng(0), [], []
    rows = pd.DataFrame({"text": [f"text {i}" for i in range(64)], "label": list("ab") * 32})
    data = own_data.labelled(rows, ["text"])
    folds = own_data.cross_validation(data)
    for _ in range(25):
        trial = trial_of(data, folds, **{coin: rng.choice(["a", "b"], 64) for coin in "vwxyz"})
        honest.append(trial.honest_accuracy().mean)
        highest.append(trial.accuracy(trial.best()).mean)
    assert abs(np.mean(honest) - 50) < 3 < np.mean(highest) - 52


def test_the_majority_class_scores_its_share():
    labels = ["a"] * 14 + ["b"] * 13 + ["c"] * 13
    rows = pd.DataFrame({"text": [f"text {i}" for i in range(40)], "label": labels})
    data = own_data.labelled(rows, ["text"])
    assert trial_of(data, own_data.cross_validation(data)).accuracy("majority class").mean == 35


def test_a_saved_tf_idf_model_holds_no_word_of_its_texts(tmp_path):
    rows = [{"text": "Ask zebediah", "label": "a"}, {"text": "Ask quentin", "label": "b"}]
    SimpleClassifier("TF-IDF", ["text"], "label").fit(rows).save(tmp_path)
    assert not any(b"zebediah" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert SimpleClassifier.load(tmp_path).predict(["quentin", "zebediah"]) == ["b", "a"]
