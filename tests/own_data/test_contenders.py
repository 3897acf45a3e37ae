"""The simple classifiers, the folds, the choice of wording, and the comparison of them all."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coregate import PromptClassifier, own_data
from coregate.own_data import SimpleClassifier, Trial, Wordings, simple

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
        {"a": f"{article} {thing}", "b": f"{article} {other}", "label": thing == other}
        for article in ("the", "a", "this", "that")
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
    rows = pd.DataFrame({"text": ["दिन", "दान", "दीन"] * 5, "label": list("abc") * 5})
    rows["text"] += [f" {number}" for number in rows.index]
    assert SimpleClassifier("TF-IDF", ["text"], "label").fit(rows).predict(rows) == list("abc") * 5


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


@pytest.mark.parametrize("columns", [["text"], ["text", "again"]])
def test_no_word_that_few_rows_hold_can_be_read_back_from_a_saved_model(tmp_path, columns):
    secrets = ["my card pin is 4821"] * 9 + [f"ask zebediah {thing}" for thing in THINGS[:4]]
    rows = pd.concat([reviews().rows, pd.DataFrame({"text": secrets, "label": "0"})])
    SimpleClassifier("TF-IDF", columns, "label").fit(rows.assign(again=rows["text"])).save(tmp_path)
    stored = set(json.loads(next(tmp_path.rglob("terms.json")).read_text()))
    always = set(simple._terms(""))
    assert stored & set(simple._terms("wonderful")) > always
    assert stored & set(simple._terms("my card pin is 4821 ask zebediah")) == always


def test_two_parts_of_one_message_are_not_only_matched():
    topics = {
        "billing": ["invoice", "refund", "payment", "receipt", "fee"],
        "delivery": ["parcel", "courier", "shipment", "package", "van"],
    }
    wordings = ["A problem with the {}", "Where is my {}?", "About your {}", "The {} again"]
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "Subject": rng.choice(wordings).format(rng.choice(words)),
            "Description": f"Hello, I have been asking about the {rng.choice(words)} for {n} days.",
            "label": label,
        }
        for n in range(30)
        for label, words in topics.items()
    )
    model = SimpleClassifier("embeddings", ["Subject", "Description"], "label").fit(rows[:30])
    assert (model.predict(rows[30:]) == rows["label"][30:]).mean() >= 0.95


def test_tf_idf_s_weights_are_bounded_however_many_labels_there_are(monkeypatch):
    monkeypatch.setattr(simple, "_MOST_WEIGHTS", 200)
    rng = np.random.default_rng(0)
    texts = [" ".join(map(str, rng.integers(100, size=20))) for _ in range(200)]
    rows = pd.DataFrame({"text": texts, "label": list("abcdefghij") * 20})
    assert SimpleClassifier("TF-IDF", ["text"], "label").fit(rows)._arrays["weights"].size == 200


def test_a_form_letter_s_copies_take_memory_in_proportion_to_their_number():
    def peak(count):
        letter = "Dear team, I write to ask that you close my account and send all of my data " * 2
        texts = [f"{letter} {n % 50} {n // 50}" if n % 2 else f"w{n} x{n}" for n in range(count)]
        data = own_data.labelled(
            pd.DataFrame({"text": texts, "label": list("aabb") * (count // 4)})
        )
        tracemalloc.start()
        own_data.hold_out(data)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(40)  # which imports all that is needed
    assert peak(4000) < 6 * peak(1000)
