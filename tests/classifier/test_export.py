"""PEFT adapters, and tables for spreadsheets."""

from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

from coregate import read_table, write_table
from coregate.tables.writing import FORMATS
from support import ARCHITECTURES, PROMPTS

RISKY = ["=1+1", "+cmd", "-x", "@SUM(A1)", " =A1"]


@pytest.mark.parametrize(
    ("architecture", "prompt", "rotated"),
    [
        *product(ARCHITECTURES, PROMPTS, [False]),
        ("gptj", "prefix", True),
        ("llama", "prefix", True),
    ],
)
def test_peft_loads_the_adapter_and_gives_the_same_scores(
    make, rows, tiny, tmp_path, architecture, prompt, rotated
):
    peft = pytest.importorskip("peft")
    template = "{soft}{soft}" * (prompt != "prefix") + " {premise} {hypothesis}{answer}"
    model = make(prompt, architecture, template=template, steps=2, rotate_prefix=rotated).fit(rows)
    model.export_peft(tmp_path)

    backbone = AutoModelForCausalLM.from_pretrained(tiny[architecture])
    theirs = peft.PeftModel.from_pretrained(backbone, tmp_path, torch_device="cpu")
    words = model.tokenizer.encode(" yes no maybe")
    for row, expected in zip(rows, model.predict_proba(rows).to_numpy(), strict=True):
        inputs = model.tokenizer(f" {row['premise']} {row['hypothesis']}", return_tensors="pt")
        with torch.no_grad():
            found = theirs(**inputs).logits[0, -1, words].softmax(0)
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "PEFT puts its prompt at the front"),
        ({"template": "Q:{soft} {premise}{answer}"}, "PEFT puts its prompt at the front"),
        ({"template": "{soft} {premise}{answer}", "gate": "trained"}, "a gate"),
        ({"prompt": "prefix", "train_backbone": True}, "the prompt needs the backbone"),
        ({"prompt": "none"}, 'prompt="none"'),
        ({"model": "roberta", "template": "{soft} {premise}{answer}"}, "a masked model"),
    ],
)
def test_other_layouts_are_refused_with_the_reason(make, tmp_path, options, reason):
    with pytest.raises(ValueError, match=f"Cannot export to PEFT: {reason}"):
        make(**options).export_peft(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_written_table_is_read_back(tmp_path, suffix):
    rows = [{"text": 'é, "a"\nb', "label": "01"}, {"text": "NA", "label": "-1"}]
    write_table(pd.DataFrame(rows), tmp_path / f"out{suffix}")
    assert read_table(tmp_path / f"out{suffix}") == rows


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_no_cell_of_a_text_table_begins_a_formula(tmp_path, suffix):
    write_table(pd.DataFrame({"=name": RISKY, "number": -1.5}), tmp_path / f"out{suffix}")
    expected = [{"'=name": f"'{text}", "number": "-1.5"} for text in RISKY]
    assert read_table(tmp_path / f"out{suffix}") == expected


def test_a_workbook_holds_texts_as_texts(tmp_path):
    write_table(pd.DataFrame({"=name": [*RISKY, "#N/A", "a\0"], "p": 0.5}), tmp_path / "out.xlsx")
    texts, numbers = openpyxl.load_workbook(tmp_path / "out.xlsx").active.columns
    assert [cell.value for cell in texts] == ["=name", *RISKY, "#N/A", "a\ufffd"]
    assert {cell.data_type for cell in texts} == {"s"}
    assert numbers[1].value == 0.5


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "a cell 32,767"), ("a.xls", "must end in")]
)
def test_a_format_that_cannot_hold_the_table_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        write_table(pd.DataFrame({"text": ["x" * 40_000]}), tmp_path / name)
    assert not list(tmp_path.iterdir())
