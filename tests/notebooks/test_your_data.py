"""The notebook for a user's own table, with other parameters than its defaults."""

import re
import shlex
import shutil
from contextlib import chdir

import nbformat
import pandas as pd
import pytest

from coregate import PromptClassifier, cli, read_table
from support import ROOT, execute, in_process, run_cell

YOUR_DATA = ROOT / "notebooks" / "your_data.ipynb"
SAMPLE = ROOT / "lib" / "coregate" / "data" / "samples" / "messages.csv"


@pytest.mark.full
def test_your_data_takes_a_users_files_and_keeps_their_text_as_text(tmp_path):
    labels = ["NA", "$\\oops$", "=<b>"]
    lines = [
        f"{i};<mask> <|endoftext|> {{x}} <script>é {i};a reply {i};{labels[i % 3]}"
        for i in range(15)
    ]
    content = "\r\n".join(
        ["My export", "", "Id; Question ;answer;LABEL", *lines, "15;no label;here;"]
    )
    (tmp_path / "mine.csv").write_bytes(content.encode("cp1252"))
    new = [
        {"question": "=1+1", "Answer": "b", "prediction": "01"},
        {"question": "c", "Answer": "d", "prediction": "x"},
    ]
    pd.DataFrame(new).to_csv(tmp_path / "new.csv.gz", index=False)

    options = {"file": "mine.csv", "predict_file": "new.csv.gz", "output_dir": "out", "seeds": "1"}
    options |= {"profile": "quick", "encoding": "cp1252"}
    printed, errors = execute(YOUR_DATA, tmp_path, method="igate", folds="1", **options)
    assert not errors
    assert "['Question', 'answer'], and the labels in 'LABEL'" in printed
    assert "lack of a text or a label: 1 of 16 rows" in printed
    outputs = [
        o for c in nbformat.read(tmp_path / "out.ipynb", 4).cells for o in c.get("outputs", [])
    ]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "&lt;script&gt;é" in html and "<script>" not in html and "=<b>" not in html

    written = read_table(tmp_path / "out" / "new_predictions.csv")
    assert [(row["question"], row["prediction"]) for row in written] == [
        ("'=1+1", "01"),
        ("c", "x"),
    ]
    (folder,) = re.findall(r"Saved .* to (.*)", printed)
    expected = PromptClassifier.load(tmp_path / folder).predict(new)
    assert [row["new prediction"].removeprefix("'") for row in written] == expected


def test_the_recommended_model_labels_a_further_file_as_printed(tmp_path, on_tiny_models):
    (tmp_path / "new_rows.csv").write_text("message\nI forgot my password and cannot log in.\n")
    for folder, rows in (("a", 60), ("b", 70)):
        (tmp_path / folder).mkdir()
        pd.read_csv(SAMPLE).sample(rows, random_state=0).to_csv(tmp_path / folder / "train.csv")
        options = {"file": f"{folder}/train.csv", "predict_file": "new_rows.csv", "folds": 2}
        printed, errors = in_process(YOUR_DATA, tmp_path, profile="quick", **options)
        assert not errors
    assert len(list(tmp_path.glob("figures/your_data/*/model/coregate.json"))) == 2

    # The stand-in has random weights, so a simple classifier wins.
    assert "Saved embeddings to" in printed and "predictions of embeddings" in printed
    ((program, command),) = re.findall(r"(?m)^(.*coregate'?) (predict .*)", printed)
    assert shutil.which(tmp_path / shlex.split(program)[0])
    namespace = {}
    with chdir(tmp_path):
        cli.main(shlex.split(command))
        exec(printed.partition("Or in Python:")[2], namespace)
    assert namespace["classifier"].kind == "embeddings"
    (written,) = re.findall(r"predictions of embeddings to (.*)", printed)
    assert read_table(tmp_path / "labelled.csv") == read_table(tmp_path / written)
    assert read_table(tmp_path / "labelled.csv")[0]["prediction"] == "account"


@pytest.mark.parametrize(
    ("options", "size"), [({"folds": 1, "keep": "CoRe"}, 2), ({"folds": 2, "keep": "P-tuning"}, 1)]
)
@pytest.mark.filterwarnings("error:Glyph")
def test_a_kept_arm_is_saved_beside_the_comparison(options, size, tmp_path, on_tiny_models):
    rows = pd.read_csv(SAMPLE)[::3]
    rows["topic"] = rows["topic"].map({"account": "账户", "billing": "账单", "delivery": "配送"})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options |= {"method": "core", "file": "rows.csv", "output_dir": "out", "seeds": 1}
    assert not in_process(YOUR_DATA, tmp_path, profile="quick", **options)[1]
    comparison = pd.read_csv(tmp_path / "out" / "comparison.csv")
    simple = ["majority class", "TF-IDF", "embeddings", "untrained prompt"]
    assert list(comparison["arm"]) == [*simple, "P-tuning", "CoRe"]
    assert {"comparison", "confusion"} == {path.stem for path in tmp_path.glob("out/*.png")}
    assert PromptClassifier.load(tmp_path / "out" / "model").settings.sequence_size == size


@pytest.mark.parametrize("parameter", [{"sheet": 1}, {"output_dir": 202601}, {"label_column": 1}])
def test_a_name_that_papermill_has_made_a_number_is_refused(tmp_path, parameter):
    _, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", **parameter)
    assert "give it with -r" in error


def test_your_data_says_where_it_looked_for_a_mistyped_file(tmp_path):
    _, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", file="tikets.csv")
    assert "tikets.csv" in error and str(tmp_path) in error


def test_your_data_refuses_a_bad_second_file_before_training(tmp_path):
    (tmp_path / "new.csv").write_text("subject\nhello\n")
    printed, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", predict_file="new.csv")
    assert re.match("ValueError: .*has no column 'message'", error)
    assert "label words" not in printed


def test_no_model_is_replaced_by_one_from_other_parameters(tmp_path, on_tiny_models):
    table = pd.read_csv(SAMPLE).sample(30, random_state=0).iloc[:, -2:]
    table.columns = ["text", "Category"]
    table.assign(Priority=["high", "low"] * 15).to_csv(tmp_path / "tickets.csv", index=False)
    options = {"profile": "quick", "file": "tickets.csv", "folds": 1, "label_column": "Category"}
    for change in ({}, {"label_column": "Priority"}, {"overrides": {"steps": 1}}):
        assert not in_process(YOUR_DATA, tmp_path, **options | change)[1]
    first, *others = tmp_path.glob("figures/your_data/*/model/coregate.json")
    assert len(others) == 2

    before, folder = first.read_bytes(), str(first.parents[1])
    _, (error,) = in_process(YOUR_DATA, tmp_path, **options, seeds=[5], output_dir=folder)
    assert "holds a model from another table or other" in error and first.read_bytes() == before


@pytest.mark.parametrize("before", ["own_data.labelled(", "SCALES = ", "def final("])
def test_a_parameter_that_changes_between_two_cells_is_never_ignored(
    before, tmp_path, on_tiny_models
):
    def correct(cell, namespace):
        if before in cell.source:
            namespace["text_columns"] = ["message"]

    _, (error,) = in_process(YOUR_DATA, tmp_path, profile="quick", folds=1, edit=correct)
    assert "text_columns has changed" in error
    assert not list(tmp_path.glob("figures/your_data/*/model/coregate.json"))


def test_every_cell_can_be_run_twice(tmp_path, on_tiny_models):
    tables = []
    for edit in (lambda *_: None, lambda cell, namespace: run_cell(cell.source, namespace)):
        assert not in_process(YOUR_DATA, tmp_path, profile="quick", folds=2, edit=edit)[1]
        tables.append(pd.read_csv(tmp_path / "figures" / "quick" / "your_data.csv"))
    pd.testing.assert_frame_equal(*tables)
