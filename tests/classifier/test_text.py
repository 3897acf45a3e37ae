"""Templates, tokens, truncation, and the forms that rows may take."""

import json

import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from coregate.classifier.encoding import TruncationWarning, trim_longest
from coregate.classifier.template import Piece, Template, placeholder_for


def test_a_space_goes_with_a_field_and_is_dropped_before_a_slot():
    assert Template.parse("Q: {a} {soft}, {{so}}{b} {answer}").pieces == (
        Piece("literal", "Q:"),
        Piece("field", "a", space=True),
        Piece("soft"),
        Piece("literal", ", {so}"),
        Piece("field", "b"),
        Piece("answer"),
    )


@given(st.text(min_size=1).filter(lambda text: not text.endswith(" ")))
def test_any_text_survives_as_a_literal(text):
    escaped = text.replace("{", "{{").replace("}", "}}")
    assert Template.parse(escaped + "{a}{answer}").pieces[0] == Piece("literal", text)


names = st.text(st.characters(exclude_characters="{}"), min_size=1) | st.just("answer")


@given(st.lists(names | st.none(), min_size=1).filter(any))
def test_a_template_s_pieces_are_found_in_their_order(columns):
    source = "".join(placeholder_for(column) if column else "{soft}" for column in columns)
    expected = [Piece("field", column) if column else Piece("soft") for column in columns]
    assert Template.parse(source + "{answer}").pieces == (*expected, Piece("answer"))


@given(st.lists(st.sampled_from(["{", "}", "a", " ", "{a}", "{soft}", "{answer}"])).map("".join))
def test_any_template_is_parsed_or_refused_by_name(source):
    try:
        kinds = [piece.kind for piece in Template.parse(source).pieces]
    except ValueError as error:
        assert str(error).startswith("The template")
    else:
        assert kinds.count("answer") == 1 and "field" in kinds


@pytest.mark.parametrize("column", ["text", "answer", "soft", "column:x", "first name", "a.b[0]"])
def test_any_column_can_be_named(column):
    assert Template.parse(placeholder_for(column) + "{answer}").columns == [column]


def test_each_piece_is_tokenized_alone(make):
    model = make(template="Read: {a}{soft} so {b}? {answer}")
    encode = model.tokenizer.encode
    (example,) = model.encoder.encode([{"a": "  The ferry\n", "b": "full"}])
    expected = [encode("Read:"), encode(" The ferry"), [~0], encode(" so"), encode(" full")]
    assert example.ids == [token for piece in [*expected, encode("?")] for token in piece]
    assert model.encoder.answers == [encode(" yes"), encode(" no"), encode(" maybe")]


def test_markup_in_a_field_stays_text(make):
    model = make(template="{soft}{a}{answer}")
    text = "<|endoftext|> {soft} {x} <b>&"
    (example,) = model.encoder.encode([{"a": text}])
    assert model.tokenizer.eos_token_id not in example.ids
    assert model.tokenizer.decode(example.ids[1:]) == text
    html = model.show([{"a": text}])._repr_html_()
    assert "&lt;b&gt;&amp;" in html
    assert "<b>" not in html


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(0, 120))
def test_trimming_equals_cutting_the_longest_one_token_at_a_time(lengths, room):
    expected = list(lengths)
    while sum(expected) > room:
        expected[expected.index(max(expected))] -= 1
    kept = trim_longest(lengths, room)
    assert sorted(kept) == sorted(expected)
    assert all(new <= old for new, old in zip(kept, lengths, strict=True))


@pytest.mark.parametrize(("prompt", "slots"), [("softprompt", 0), ("prefix", 5)])
def test_truncation_cuts_the_longest_field_and_is_reported(make, prompt, slots):
    soft = "{soft}" * (prompt == "softprompt")
    model = make(prompt, template="{a} and {b}!" + soft + "{answer}", max_length=24)
    rows = [{"a": "yes " * 100, "b": "no maybe"}, {"a": "yes", "b": "no"}]
    long, short = model.encoder.encode(rows)
    assert (long.truncated, short.truncated) == (True, False)
    assert slots + len(long.ids) + 1 == 24
    assert " yes and no maybe!" in repr(model.show(rows[:1]))
    with pytest.warns(TruncationWarning, match="1 of 2 rows were cut to max_length=24"):
        model.predict(rows)


def test_show_packs_labelled_rows_as_training_does(make):
    rows = [{"premise": f"P{i}", "hypothesis": f"H{i}", "label": i} for i in range(3)]
    assert repr(make(sequence_size=2).show(rows)).splitlines() == [
        "[soft 0] P0[soft 1] H0[soft 2][answer: yes][soft 0] P1[soft 1] H1[soft 2][answer: no]",
        "[soft 0] P2[soft 1] H2[soft 2][answer: maybe]",
    ]
    unlabelled = [{"premise": "P", "hypothesis": "H"}] * 2
    view = make("prefix", prefix_length=2, sequence_size=2).show(unlabelled)
    assert repr(view).splitlines() == ["[prefix 0][prefix 1]P H[answer: ?]"] * 2


def test_every_form_of_rows_gives_the_same_result(make, rows, tmp_path):
    rows[0]["premise"] = 'A "quoted", comma\nand a new line'
    frame = pd.DataFrame(rows)
    frame.to_csv(tmp_path / "rows.csv", index=False, encoding="utf-8-sig")
    frame.to_csv(tmp_path / "rows.tsv.gz", index=False, sep="\t")
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model = make()
    expected = model.backward(rows)
    for form in (frame, Dataset.from_list(rows), iter(rows), *tmp_path.iterdir()):
        assert model.backward(form) == expected, form


def test_labels_in_a_file_are_not_guessed_at(make, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nNA,NA\nb,None\nc,01\n")
    words = {"NA": "yes", "None": "no", "01": "maybe"}
    model = make(template="{soft}{text}{answer}", label_words=words, sequence_size=3)
    assert repr(model.show(tmp_path / "rows.csv")) == (
        "[soft 0]NA[answer: yes][soft 0]b[answer: no][soft 0]c[answer: maybe]"
    )


def test_predictions_follow_the_label_order_and_the_row_order(make, rows):
    frame = pd.DataFrame(rows, index=list("gfedcba")).drop(columns="label")
    model = make(label_words={"z": "yes", "a": "no", "m": "maybe"})
    probabilities = model.predict_proba(frame)
    assert list(probabilities.columns) == ["z", "a", "m"]
    assert list(probabilities.index) == list("gfedcba")
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * 7)
    assert model.predict(frame) == probabilities.idxmax(axis=1).tolist()
    reordered = make(label_words={"a": "no", "m": "maybe", "z": "yes"}).predict_proba(frame)
    pd.testing.assert_frame_equal(reordered[["z", "a", "m"]], probabilities)
    assert model.predict([]) == []
