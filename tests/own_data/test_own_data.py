"""Finding the columns of someone's table, holding rows out, and proposing a prompt."""

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from coregate import PromptClassifier, own_data
from coregate.utils.checks import normalized


def table(**columns):
    return pd.DataFrame({"id": range(12), "body": [f"some text {i}" for i in range(12)]} | columns)


@pytest.mark.parametrize(
    ("columns", "texts", "label"),
    [
        ({"label": [0, 1] * 6, "name": ["lost card", "new card"] * 6}, ["body"], "label"),
        ({"y": [0, 1] * 6, "at": [f"Mon Apr 06 22:{i:02} PDT" for i in range(12)]}, ["body"], "y"),
        ({"mood": ["a", "b"] * 6}, ["body"], "mood"),
        ({"split": ["x", "y"] * 6, " Label": [0, 1] * 6}, ["body"], " Label"),
        (
            {"reply": [f"an answer {i}" for i in range(12)], "ok": ["so so", "very good"] * 6},
            ["body", "reply"],
            "ok",
        ),
        ({"when": [f"2020-01-{i + 10} 10:00" for i in range(12)], "y": [0, 1] * 6}, ["body"], "y"),
        ({"body": [f"这是句子{i}" for i in range(12)], "y": [0, 1] * 6}, ["body"], "y"),
    ],
)
def test_the_columns_are_found(columns, texts, label):
    data = own_data.labelled(table(**columns))
    assert (data.text_columns, data.label_column) == (texts, label)


def test_named_columns_may_differ_in_case():
    data = own_data.labelled(table(a=[0, 1] * 6, b=[0, 1] * 6), ["ID"], "B")
    assert list(data.rows) == ["id", "b"]


@pytest.mark.parametrize(
    ("columns", "named", "message"),
    [
        ({"a": [0, 1] * 6, "b": [0, 1] * 6}, {}, r"Any of \['a', 'b'\] could hold the labels"),
        ({}, {}, "None of .* seems to hold the labels.*label_column"),
        ({"part": ["train", "test"] * 6}, {}, "None of .* seems to hold the labels"),
        ({"body": [{"text": "a b"}] * 12, "notes": [[{}]] * 12}, {}, "Export the table as CSV"),
        ({"label": [0, 1] * 6, "body": range(12)}, {}, "None of .* the texts.*text_columns"),
        ({"y": [0, 1] * 6, "who": [f"Ann Lee{i}" for i in range(12)]}, {}, "Any of .* the texts"),
        ({"pos": ["pos", "neg"] * 6}, {}, "seems to have no header"),
        ({"label": 1}, {}, "1 different labels"),
        ({}, {"label_column": "lable"}, "label_column names 'lable', but the table's columns"),
        ({}, {"label_column": "body", "text_columns": ["body"]}, "both a text and the label"),
    ],
)
def test_a_doubt_is_named_with_the_way_to_settle_it(columns, named, message):
    with pytest.raises(ValueError, match=message):
        own_data.labelled(table(**columns), **named)


def test_labels_get_one_spelling_and_every_change_is_told():
    labels = ["NA", "na ", "NA", "01", "1", "1.0", "10", "2", "None", "", None, "2"]
    data = own_data.labelled(table(label=labels))
    assert data.labels == ["01", "1", "2", "10", "NA", "None"]
    assert data.notes == [
        "The label 'na' is read as 'NA'.",
        "Left out for lack of a text or a label: 2 of 12 rows.",
    ]


def test_each_label_keeps_its_share_up_to_the_cap():
    rows = [
        {"text": f"some text {i}", "label": "rare" if i % 5 == 0 else "usual"} for i in range(500)
    ]
    for most, expected in ((1000, [20, 80]), (50, [10, 40])):
        parts = own_data.hold_out(own_data.labelled(rows), 0.2, most)
        for part in ("dev", "test"):
            assert parts[part]["label"].value_counts().sort_index().tolist() == expected
        assert len(parts["train"]) == 500 - 2 * sum(expected)


words = st.sampled_from(["a", "A", "b", "b  c", "B c", "d", "e", "f", "g"])


@given(st.lists(st.tuples(words, words, st.sampled_from("xy")), min_size=30, max_size=60))
def test_no_text_is_in_two_parts(rows):
    try:
        data = own_data.labelled(pd.DataFrame(rows, columns=["p", "q", "label"]), ["p", "q"])
        parts = own_data.hold_out(data)
    except ValueError:
        assume(False)
    train, dev, test = (
        [frozenset(map(normalized, pair)) for pair in part[["p", "q"]].to_numpy()]
        for part in parts.values()
    )
    assert len(set(train) | set(dev) | set(test)) == len(set(train)) + len(dev) + len(test)
    assert all(set(part["label"]) == {"x", "y"} for part in parts.values())


@pytest.mark.parametrize("copy", ["{}.", "Re: {}", "{} thanks", "  {}!!"])
def test_a_near_duplicate_is_never_on_the_other_side(copy):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.integers(2000, size=8)) for _ in range(100)]
    rows = pd.DataFrame({"text": texts, "label": rng.choice(["a", "b"], 100)})
    data = own_data.labelled(
        pd.concat([rows, rows.assign(text=rows["text"].map(copy.format))]), ["text"]
    )
    parts = own_data.hold_out(data)
    for train, _, test in [own_data.Fold(**parts), *own_data.cross_validation(data)]:
        assert len(test) and not set(test.index % 100) & set(train.index % 100)


def test_a_held_out_text_has_the_label_that_most_of_its_rows_have():
    votes = [(f"text {i}", "ab"[(i + vote) % 2]) for i in range(20) for vote in (1, 0, 0)]
    data = own_data.labelled(pd.DataFrame(votes, columns=["text", "label"]), ["text"])
    for text, label in pd.concat(test for *_, test in own_data.cross_validation(data)).to_numpy():
        assert label == "ab"[int(text.split()[1]) % 2]


def test_a_label_in_a_list_of_one_is_that_label():
    assert own_data.labelled(table(label=[["bad"], ["good"]] * 6)).labels == ["bad", "good"]


def test_a_dataset_s_classes_get_their_names_and_minus_one_is_no_label():
    rows = datasets.Dataset.from_pandas(table(label=[0, 1, -1] * 4))
    data = own_data.labelled(rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"])))
    assert list(data.rows["label"]) == ["bad", "good"] * 4


def test_columns_may_be_numbered(tiny):
    data = own_data.labelled(pd.DataFrame([[f"some text {i}", i % 2] for i in range(12)]))
    assert (data.text_columns, data.label_column) == (["0"], "1")
    assert "{0}" in own_data.propose_template([0], str(tiny["gpt2"]))


def test_a_label_that_is_one_token_in_any_script_is_its_own_word():
    labels = ["खेल", "पानी", "Спорт"]
    found = own_data.propose_label_words(labels, "google-bert/bert-base-multilingual-cased")
    assert [word.lower() for word in found.values()] == [label.lower() for label in labels]


def test_a_label_with_too_few_texts_is_named():
    with pytest.raises(ValueError, match="The label 'b' has 2 different texts"):
        own_data.hold_out(own_data.labelled(table(label=["a"] * 10 + ["b"] * 2)))


@pytest.mark.parametrize("columns", [["answer"], ["first one", "soft"], ["a", "b", "c"]])
@pytest.mark.parametrize("architecture", ["gpt2", "roberta", "bert"])
def test_a_proposal_is_accepted_by_the_classifier(tiny, architecture, columns):
    model, labels = str(tiny[architecture]), ["Yes", "yes_indeed", "<mask>", "01", "$"]
    template, words = (
        own_data.propose_template(columns, model),
        own_data.propose_label_words(labels, model),
    )
    classifier = PromptClassifier(model, template, words, gate="trained", device="cpu")
    assert classifier.encoder.template.columns == columns
    assert classifier.labels == labels
    assert [len(tokens) for tokens in classifier.encoder.answers] == [1] * 5


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["not_spam", "Spam"], ["not", "spam"]),
        (["Sci/Tech", "World"], ["sci", "world"]),
        (["TRUE", "FALSE"], ["yes", "no"]),
        (["0", "1"], ["no", "yes"]),
    ],
)
def test_label_words_come_from_the_labels(labels, words):
    assert list(own_data.propose_label_words(labels, "distilbert/distilgpt2").values()) == words
