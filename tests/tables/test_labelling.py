"""What is written reads back the same, a proposal suits its model, and `coregate predict`."""

import datetime
import os
import subprocess
import sys
import time
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coregate import Settings, Table, cli, own_data, read_table, write_table
from coregate.classifier.encoding import Encoder
from coregate.classifier.engine.loading import inspect_model
from coregate.tables.writing import FORMATS

words = st.text(st.sampled_from(list("abé猫 ,;|\"'\n0=")), max_size=8).map(lambda text: f"x{text}y")
COLUMNS = {
    "text": words,
    "id": st.none() | st.integers(-(2**63), 2**63 - 1) | st.just(1234567890123456789),
    "score": st.none() | st.floats(0.001, 1000).map(lambda x: float(f"{x:.15g}")),
    "label": st.sampled_from(["NA", "None", "01", "1.0"]),
}


@pytest.mark.parametrize("suffix", FORMATS)
@given(rows=st.lists(st.fixed_dictionaries(COLUMNS), min_size=1, max_size=4))
def test_what_write_table_writes_read_table_returns(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    write_table(pd.DataFrame(rows, dtype=object), path)
    found = read_table(path)
    if suffix in (".csv", ".tsv", ".xlsx"):  # whose cells are read as text
        for row in found:
            row["id"] = int(row["id"]) if row["id"] else None
            row["score"] = float(row["score"]) if row["score"] else None
    assert found == rows


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".parquet"])
def test_nullable_whole_numbers_and_all_of_a_float_s_digits_survive(tmp_path, suffix):
    ids = pd.array([1234567890123456789, None], "Int64")
    write_table(pd.DataFrame({"id": ids, "x": [0.1 + 0.2, 1e-20]}), tmp_path / f"a{suffix}")
    first, second = read_table(tmp_path / f"a{suffix}")
    assert (int(first["id"]), float(first["x"]), float(second["x"])) == (ids[0], 0.1 + 0.2, 1e-20)


@pytest.fixture(scope="module")
def inspected(tiny):
    return {str(tiny[name]): inspect_model(str(tiny[name])) for name in ("gpt2", "roberta", "bert")}


names = st.sampled_from(["answer", "soft", "sep", "column:a", "Text 1", "текст", "本文", "a.b"])
labels = st.lists(
    words | st.sampled_from(["0", "1", "-1", "N", "<mask>", "yes", "Yes", "—"]),
    min_size=2,
    max_size=5,
    unique=True,
)


@given(
    columns=st.lists(names, min_size=1, max_size=3, unique=True),
    labels=labels | st.sampled_from([["0", "1"], ["true", "false"]]),
    prompt=st.sampled_from(["p-tuning", "none"]),
    index=st.integers(0, 2),
)
def test_every_proposal_is_accepted_by_its_own_model(inspected, columns, labels, prompt, index):
    model = list(inspected)[index]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coregate.own_data.wording.inspect_model", inspected.__getitem__)
        template = own_data.propose_template(columns, model, prompt)
        label_words = own_data.propose_label_words(labels, model)
    settings = Settings(model, template, label_words, prompt=prompt)
    encoder = Encoder(settings, *reversed(inspected[model]))
    assert encoder.template.columns == columns
    assert [len(answer) for answer in encoder.answers] == [1] * len(labels)


def test_no_and_yes_are_proposed_only_where_each_is_one_token():
    model = "google-bert/bert-base-multilingual-cased"
    tokenizer = inspect_model(model)[1]
    found = own_data.propose_label_words(["0", "1"], model)
    assert [len(tokenizer.tokenize(word)) for word in found.values()] == [1, 1]
    assert own_data.propose_label_words(["1", "0"], "distilbert/distilgpt2") == {
        "1": "yes",
        "0": "no",
    }


@pytest.fixture
def saved(make, tmp_path):
    model = make(template="{soft} {text}{answer}", max_length=8)
    model.save(tmp_path / "model")
    return model


@pytest.mark.filterwarnings("ignore::coregate.classifier.encoding.TruncationWarning")
@pytest.mark.parametrize("suffix", FORMATS)
def test_the_command_labels_a_table_of_several_chunks(saved, tmp_path, capsys, suffix):
    rows = [{"Text": f"{i} it", "prediction": f"0{i}"} for i in range(300)]
    write_table(pd.DataFrame(rows), tmp_path / "in.csv")
    cli.main(["predict", *(str(tmp_path / name) for name in ("model", "in.csv", f"out{suffix}"))])
    assert "Wrote 300 predictions" in capsys.readouterr().out
    written = pd.DataFrame(read_table(tmp_path / f"out{suffix}"))
    assert written[["Text", "prediction"]].to_dict("records") == rows
    assert list(map(int, written["new prediction"])) == saved.predict(rows)


def test_a_workbook_s_numbers_and_dates_stay_so(saved, tmp_path):
    book, row = openpyxl.Workbook(), ["=a", 12, 0.5, datetime.datetime(2026, 5, 3), True, "007"]
    book.active.append(["text", "count", "share", "day", "done", "code"])
    book.active.append(row)
    book.active["A2"].data_type = "s"
    book.save(tmp_path / "in.xlsx")
    own_data.label_table(saved, Table(tmp_path / "in.xlsx"), tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2][:6]
    assert [cell.value for cell in cells] == row
    assert [cell.data_type for cell in cells] == list("snndbs")
    assert {type(value) for value in read_table(tmp_path / "in.xlsx")[0].values()} == {str}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("absent", "in.csv", "out.csv"), "is no saved model"),
        (("model", "absent.csv", "out.csv"), "There is no file"),
        (("model", "in.csv", "out.doc"), "its name must end in"),
        (("model", "in.csv", "in.csv"), "is the table to be labelled"),
        (("model", "other.csv", "out.csv"), "has no column 'text'"),
    ],
)
def test_the_command_names_what_is_wrong_and_writes_nothing(saved, tmp_path, names, message):
    (tmp_path / "in.csv").write_text("text\na\n")
    (tmp_path / "other.csv").write_text("subject\na\n")
    with pytest.raises(SystemExit, match=f"coregate: .*{message}"):
        cli.main(["predict", *(str(tmp_path / name) for name in names)])
    assert (tmp_path / "in.csv").read_text() == "text\na\n" and not list(tmp_path.glob("out*"))


def test_nameless_columns_and_numbers_come_back_and_formulas_stay_text(saved, tmp_path):
    lines = [",text,,change", "id-7,a,x,-1e-05", "id-8,b,y,+12.5%", "id-9,c,z,=SUM(A1)"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    own_data.label_table(saved, Table(tmp_path / "in.csv"), tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    lines[-1] = lines[-1].replace("=", "'=")
    assert [",".join(line.split(",")[:4]) for line in written] == lines


def test_every_column_of_parquet_comes_back_with_its_type(saved, tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"]}, index=pd.Index(["id-1", "id-2"]))
    frame["at"] = pd.to_datetime([1_700_000_000_123_456_789, 1], unit="ns", utc=True)
    frame["big"] = pd.array([2**64 - 1, 0], "uint64")
    tags = pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(
        pyarrow.table(frame).append_column("tags", tags), tmp_path / "in.parquet"
    )
    own_data.label_table(saved, Table(tmp_path / "in.parquet"), tmp_path / "out.parquet")
    before, after = (pyarrow.parquet.read_table(tmp_path / f"{x}.parquet") for x in ("in", "out"))
    assert after.select(before.column_names).equals(before)
    assert list(after.to_pandas().index) == ["id-1", "id-2"]


def test_a_workbook_is_never_written_so_that_it_cannot_be_opened(tmp_path):
    write_table(pd.DataFrame({"a\x01": ["b\ufffe\uffff"]}), tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx") == [{"a\ufffd": "b\ufffd\ufffd"}]
    with pytest.raises(ValueError, match="16,384 columns"):
        write_table(pd.DataFrame([range(16_385)]), tmp_path / "a.xlsx")


@pytest.mark.parametrize("suffix", FORMATS)
def test_nothing_is_replaced_unasked_and_a_file_keeps_its_mode(saved, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("text\na\n")
    output = tmp_path / f"out{suffix}"
    command = ["predict", str(tmp_path / "model"), str(tmp_path / "in.csv"), str(output)]
    write_table(pd.DataFrame({"text": ["my own"], "prediction": ["work"]}), output)
    output.chmod(0o600)
    before = output.read_bytes()
    with pytest.raises(SystemExit, match="--overwrite"):
        cli.main(command)
    assert output.read_bytes() == before
    for options in (["--overwrite"], []):
        cli.main([*command, *options])
        assert read_table(output)[0]["text"] == "a" and output.stat().st_mode & 0o777 == 0o600

    result = pd.DataFrame(read_table(output))
    for change in ({"checked": "by me"}, {"prediction": "mine"}, {result.columns[-1]: 0.123}):
        write_table(result.assign(**change), output)
        before = output.read_bytes()
        with pytest.raises(SystemExit, match="--overwrite"):
            cli.main(command)
        assert output.read_bytes() == before


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("kind", ["prompt", "TF-IDF"])
def test_a_row_without_a_text_gets_no_prediction(make, tmp_path, suffix, kind):
    model = make(template="{soft} {text}{answer}")
    if kind == "TF-IDF":
        rows = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
        model = own_data.SimpleClassifier(kind, ["text"], "label").fit(rows)
    table = pd.DataFrame({"id": list("abcd"), "Text": ["fine", "", " ", None]})
    write_table(table, tmp_path / f"in{suffix}")
    own_data.label_table(model, Table(tmp_path / f"in{suffix}"), tmp_path / f"out{suffix}")
    first, *others = read_table(tmp_path / f"out{suffix}")
    assert str(first["prediction"]) == str(model.predict(["fine"])[0])
    added = [row[name] for row in others for name in list(first)[2:]]
    assert len(others) == 3 and set(added) <= {"", None}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("later", [["=a", "c"], ["=a"], ["=a", "b", "c"]])
def test_another_table_s_result_is_kept(saved, tmp_path, suffix, later):
    def predict(texts):
        write_table(pd.DataFrame({"text": texts, "-n": 0, "note": ""}), tmp_path / "in.jsonl")
        cli.main(["predict", str(tmp_path / "model"), str(tmp_path / "in.jsonl"), str(output)])

    output = tmp_path / f"out{suffix}"
    predict(["=a", "b"])
    predict(["=a", "b"])
    before = output.read_bytes()
    with pytest.raises(SystemExit, match="--overwrite"):
        predict(later)
    assert output.read_bytes() == before


def test_what_a_killed_writer_left_goes_with_a_write_a_day_later(tmp_path):
    program = """
import os, pathlib
from coregate.utils.files import replacing
with replacing(pathlib.Path("out.csv")) as file:
    file.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1 and not (tmp_path / "out.csv").exists()
    (left,) = tmp_path.iterdir()
    write_table(pd.DataFrame({"a": [1]}), tmp_path / "out.csv")
    assert left.exists()  # its writer might be alive, on another host
    os.utime(left, (time.time() - 25 * 3600,) * 2)
    write_table(pd.DataFrame({"a": [1]}), tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [tmp_path / "out.csv"]


def test_labelling_holds_a_few_rows_at_a_time(saved, tmp_path):
    def peak(count):
        write_table(pd.DataFrame({"text": ["a"] * count, "note": "x" * 2000}), tmp_path / "in.csv")
        table = Table(tmp_path / "in.csv")
        tracemalloc.start()
        try:
            own_data.label_table(saved, table, tmp_path / f"out{count}.csv")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2400) - peak(800) < 1600 * 400  # a fifth of the added rows' size


def test_the_card_has_the_settings_and_none_of_the_texts_or_paths(make, rows, tiny, tmp_path):
    model = make(steps=1).fit(rows)
    model.save(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert model.settings.template in card and "PromptClassifier.load" in card
    assert str(tiny["gpt2"]) not in card and not any(row["premise"] in card for row in rows)
    make("prefix").save(tmp_path)
    assert 'prompt: "prefix"' in (tmp_path / "README.md").read_text()
    (tmp_path / "README.md").write_text("Mine.")
    model.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine."
