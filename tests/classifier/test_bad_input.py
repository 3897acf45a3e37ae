"""Every refusal comes before training, and names its cause."""

import pytest
import torch
from transformers import AutoModel, BertConfig, T5Config, ViTConfig

from support import weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{soft}{premise}"}, "exactly one {answer}.* has 0"),
        ({"template": "{soft}{answer}{answer}"}, "has 2.*{column:answer}"),
        ({"template": "{soft}{answer}{premise}"}, "must end with {answer}"),
        ({"template": "{soft}{answer}"}, "reads no column"),
        ({"template": "{soft}{premise{answer}"}, "stray '{' at character 7"),
        ({"template": "{premise}{answer}"}, "has no {soft}"),
        ({"template": "{soft}{label}{answer}"}, "shows the label column"),
        ({"prompt": "prefix", "template": "{soft}{a}{answer}"}, "cannot fill"),
        ({"rotate_prefix": True}, 'rotate_prefix=True needs prompt="prefix"'),
        ({"prompt": "prefix", "rotate_prefix": True}, "needs rotary positions"),
        ({"prompt": "prefix", "rotate_prefix": "no"}, "rotate_prefix must be True or False"),
        ({"prompt": "ptuning", "template": "{soft}{a}{answer}"}, "Did you mean 'p-tuning'"),
        ({"label_words": {0: "yes"}}, "at least two labels"),
        ({"label_words": {0: True, 1: False}}, "put quotes around yes and no"),
        ({"label_words": {0: "yes", 1: " yes"}}, "the same to the model"),
        ({"sequence_size": 0}, "sequence_size must be a whole number of at least 1"),
        ({"sequence_size": 9, "batch_size": 8}, "more than batch_size=8"),
        ({"sampling": "max"}, "needs sequence_size=2"),
        ({"epochs": 1, "steps": 1}, "Both epochs and steps"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"learning_rate": "1e-4"}, "learning_rate must be a number"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"max_length": 5}, "Raise it to at least 6"),
        ({"precision": "fp16"}, "Unknown precision"),
        ({"device": "abacus"}, "Cannot use device='abacus'"),
        ({"token_budget": 0}, "token_budget must be"),
    ],
)
def test_bad_settings(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ({"premise": "a", "label": 0}, "Row 7 has no column 'hypothesis', which the template"),
        ({"premise": "a", "hypothesis": "b"}, "no column 'label', which label_column"),
        ({"premise": "a", "hypothesis": "b", "label": -1}, "Row 7 has the label -1"),
        ({"premise": None, "hypothesis": "b", "label": 0}, "Row 7 holds None in column 'premise'"),
        ({"premise": float("nan"), "hypothesis": "b", "label": 0}, "Row 7 holds nan"),
        ("a string", "must be a list of dicts"),
    ],
)
@pytest.mark.parametrize("split", ["train", "dev"])
def test_bad_rows_stop_training_before_it_starts(make, rows, last_row, message, split):
    model = make(steps=1, batch_size=1)
    before = weights(model.prompt)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"train": rows, split: [*rows, last_row]})
    assert torch.equal(weights(model.prompt), before)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"premise,label\nx,0,extra\n", "line 2 has 3 cells"),
        ("a.csv", b"label,label\n0,1\n", "names a column twice"),
        ("a.csv", b"premise,hypothesis,label\n", "train has no rows"),
        ("a.csv", b'premise\n"Hi" she said\n', "at line 2.*must be quoted"),
        ("a.jsonl", b"{}\n{oops\n", "line 2 is not JSON"),
        ("a.json", b"[1]", "must be a JSON object"),
        ("a.docx", b"", "must end in one of"),
    ],
)
def test_bad_files(make, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        make().fit(tmp_path / name)


def test_nothing_to_train_or_to_read(make, rows):
    with pytest.raises(ValueError, match="nothing to train"):
        make("none").fit(rows)
    with pytest.raises(ValueError, match="Row 0 is empty"):
        make("prefix", template="{a}{answer}").predict([{"a": " "}])


@pytest.mark.parametrize(("prompt", "extra"), [("softprompt", 1), ("prefix", 5)])
def test_a_sequence_may_fill_the_positions_but_not_exceed_them(make, prompt, extra):
    template = "{soft}" * (prompt == "softprompt") + " {a}{answer}"
    model = make(prompt, template=template, sequence_size=2, steps=1, max_length=256)
    half = {"a": "yes " * (128 - extra - 1), "label": 0}
    assert model.fit([half, half]).history
    over = [half, {"a": "no", "label": 0}, half | {"a": half["a"] + "yes"}]
    message = "needs 257 positions.* has 256. Set max_length to 128 or less, or lower sequence_size"
    with pytest.raises(ValueError, match=message):
        model.fit(over)
    with pytest.raises(ValueError, match=message):
        model.backward(over[::2])


def test_one_row_beyond_the_positions_is_refused_in_prediction(make):
    with pytest.raises(ValueError, match="Set max_length to 256 or less"):
        make(max_length=999).predict([{"premise": "yes " * 300, "hypothesis": "no"}])


@pytest.mark.parametrize("architecture", ["gptj", "llama"])
def test_a_checkpoint_without_its_head_is_refused(make, tiny, tmp_path, architecture):
    AutoModel.from_pretrained(tiny[architecture]).save_pretrained(tmp_path)
    make().tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no LM head: lm_head"):
        make(model=tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BertConfig(architectures=["BertModel"]), "has no LM head"),
        (T5Config(), "is an encoder-decoder model"),
        (ViTConfig(), "'vit', which is no language model"),
    ],
    ids=["encoder", "encoder-decoder", "other"],
)
def test_other_kinds_of_model_are_refused(make, tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make(model=tmp_path)


def test_a_folder_without_a_model_or_a_tokenizer_is_refused(make, tmp_path):
    with pytest.raises(ValueError, match="Cannot load the model"):
        make(model=tmp_path)
    make().backbone.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        make(model=tmp_path)
