"""The model reads what its tokenizer would give it."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from coregate import PromptClassifier, Task
from coregate.classifier.encoding import Encoder
from coregate.classifier.engine.loading import inspect_model
from coregate.classifier.settings import Settings
from coregate.classifier.template import Template, placeholder_for
from coregate.experiments import core_settings

ROW = {"text": "warm bread", "label": 0}


@pytest.fixture(scope="module", params=["first", "legacy"])
def sentencepiece(request, tiny, tmp_path_factory):
    """A Llama whose tokenizer puts <s> and a space before a text, in either of the usual ways."""
    words = ["<unk>", "<s>", "</s>", "▁", *"().§:", *"abcdefghijklmnopqrstuvwxyzNI"]
    words += [
        "▁warm",
        "warm",
        "▁bread",
        "▁Note",
        "▁(",
        ").",
        "▁It",
        "▁was",
        "▁yes",
        "▁no",
        "▁maybe",
    ]
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=0))
    if request.param == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(spaces)
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = shutil.copytree(tiny["llama"], tmp_path_factory.mktemp("pieces") / "llama")
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def test_xlm_r_reads_a_template_as_it_would_read_the_whole_text():
    config, tokenizer = inspect_model(name := "FacebookAI/xlm-roberta-base")
    template = "Note ({text}). It was{answer}."
    encoder = Encoder(
        Settings(name, template, {0: "good", 1: "bad"}, prompt="none"), tokenizer, config
    )
    assert encoder.encode([ROW])[0].ids == tokenizer.encode("Note (warm bread). It was<mask>.")


def test_a_llama_reads_its_start_token_the_text_and_the_label_word(make, sentencepiece):
    with warnings.catch_warnings(action="error"):
        model = make("none", sentencepiece, template="{token:<s>}Note ({text}). It was{answer}")
    found = model.encoder.encode([ROW])[0].ids + model.encoder.answers[0]
    whole = "<s>Note (warm bread). It was yes"
    assert found == model.tokenizer.encode(whole, add_special_tokens=False)
    assert repr(model.show([ROW])).startswith("[<s>]")


def test_the_start_token_is_there_by_default(make, sentencepiece):
    model = make("none", sentencepiece, template="{text}{answer}")
    assert model.encoder.encode([ROW])[0].ids == model.tokenizer.encode("warm bread")


def test_the_notebooks_settings_and_an_adapter_have_the_start_token(make, sentencepiece, tmp_path):
    assert core_settings("cpu", sentencepiece, "cb", "p-tuning").start_token
    model = make(model=sentencepiece, template="{soft} {text}{answer}")
    model.export_peft(tmp_path)
    adapter = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(sentencepiece), tmp_path
    )
    text = torch.tensor([model.encoder.encode([ROW])[0].ids[2:]])
    found = adapter(text).logits[0, -1].log_softmax(0)[[x for (x,) in model.encoder.answers]]
    np.testing.assert_allclose(found.detach(), model.label_scores([ROW]).iloc[0], atol=1e-4)


@pytest.mark.parametrize(("format", "tokenization"), [(1, "separate"), (2, "joined")])
def test_an_earlier_model_keeps_its_tokens_and_its_scores(
    make, sentencepiece, tmp_path, format, tokenization
):
    options = {"template": "{soft}Note ({text}).{answer}", "label_words": {0: "no", 1: "no way"}}
    then = {"tokenization": tokenization, "start_token": False, "phrase_scoring": "sum"}
    old = make(model=sentencepiece, **then, **options)
    assert old.encoder.encode([ROW]) != make(model=sentencepiece, **options).encoder.encode([ROW])
    old.save(tmp_path / "old")
    manifest = json.loads((path := tmp_path / "old" / "coregate.json").read_text())
    for later in list(then)[format - 1 :]:
        del manifest["settings"][later]
    path.write_text(json.dumps(manifest | {"format": format}))

    PromptClassifier.load(tmp_path / "old").save(tmp_path / "again")
    for folder in ("old", "again"):
        found = PromptClassifier.load(tmp_path / folder).label_scores([ROW])
        np.testing.assert_array_equal(found, old.label_scores([ROW]))


@pytest.mark.parametrize(("architecture", "size"), [("gpt2", 1), ("gpt2", 2), ("roberta", 1)])
def test_by_default_a_text_is_read_as_far_as_the_model_has_room(make, architecture, size):
    model = make(model=architecture, template="{soft} {text}{answer}", sequence_size=size)
    assert model.settings.max_length == 256 // size
    texts = [" no" * (240 // size) + ending for ending in (" yes", " maybe")]
    with warnings.catch_warnings(action="error"):
        assert not np.allclose(*model.predict_proba(texts).to_numpy())


def test_a_phrase_and_its_beginning_can_both_be_predicted(make):
    rows = [{"text": "a", "label": "short"}, {"text": "b", "label": "long"}]
    options = {
        "template": "{soft} {text}{answer}",
        "label_words": {"short": "no", "long": "no yes"},
    }
    model = make(**options, train_backbone=True, backbone_learning_rate=0.01, steps=40).fit(rows)
    assert model.predict(rows) == ["short", "long"]


def test_a_phrase_gets_back_what_its_later_tokens_cost_on_an_empty_text(make):
    options = {"template": "{text}{answer}", "label_words": {0: "yes", 1: "no yes", 2: "no maybe"}}
    corrected, summed = (make("none", phrase_scoring=x, **options) for x in ("corrected", "sum"))
    stock = AutoModelForCausalLM.from_pretrained(summed.settings.model)
    after_no = stock(torch.tensor([summed.tokenizer.encode("N/A no")])).logits[0, -1].softmax(0)
    cost = after_no[summed.tokenizer.encode(" yes maybe")].sum().log().item()
    expected = summed.label_scores([ROW]) - [0, cost, cost]
    np.testing.assert_allclose(corrected.label_scores([ROW]), expected, atol=1e-4)


def test_a_task_s_labels_get_the_same_care(tiny):
    rows = [{"text": "a", "label": "billing"}, {"text": "b", "label": "billing error"}]
    task = Task.from_rows("mine", rows, rows, fields=["text"], labels=["billing", "billing error"])
    assert core_settings("cpu", tiny["gpt2"], task, "p-tuning").phrase_scoring == "corrected"


@pytest.mark.parametrize("words", [("bad", "really very good"), ("truly and utterly bad", "good")])
def test_a_phrase_s_length_alone_does_not_decide(make, words):
    texts = ["I loved every minute of this wonderful film.", "A dreadful, boring waste of time."]
    options = {"template": "{text} The film was{answer}", "label_words": dict(enumerate(words))}
    model = make("none", "distilbert/distilgpt2", **options)
    summed = make("none", "distilbert/distilgpt2", phrase_scoring="sum", **options)
    assert (
        summed.predict_proba(texts).min(axis=None)
        < 0.01
        < model.predict_proba(texts).min(axis=None)
    )


def test_text_that_spells_a_special_token_stays_text_with_a_warning(make):
    with pytest.warns(UserWarning, match=r"write \{token:<\|endoftext\|>\}"):
        spelled = make("none", template="{text}<|endoftext|>{answer}")
    named = make("none", template="{text}{token:<|endoftext|>}{answer}")
    eos = named.tokenizer.eos_token_id
    assert eos not in spelled.encoder.encode([ROW])[0].ids
    assert named.encoder.encode([ROW])[0].ids[-1] == eos


def test_an_unknown_special_token_is_refused(make):
    with pytest.raises(ValueError, match="'<bos>' is no special token"):
        make("none", template="{token:<bos>}{text}{answer}")


def test_a_column_may_be_called_like_a_token():
    assert Template.parse(placeholder_for("token:a") + "{answer}").columns == ["token:a"]


@pytest.fixture
def with_added_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny["roberta"], tmp_path / "roberta")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*(f"filler{i}" for i in range(20)), "zorblax"])
    tokenizer.save_pretrained(folder)
    return folder


def test_tokens_without_embeddings_are_refused_before_training(make, with_added_tokens):
    options = {"model": with_added_tokens, "template": "{soft}{text}{answer}"}
    with pytest.raises(ValueError, match=r"Row 1 has the token 'zorblax'.*resize_token_embeddings"):
        make(**options).fit([ROW, {"text": "a zorblax", "label": 1}])
    with pytest.raises(ValueError, match="A label word has the token 'zorblax'"):
        make(**options, label_words={0: "yes", 1: "zorblax"})


def test_an_added_token_is_a_label_word_for_a_mask(make, with_added_tokens):
    resized = AutoModelForMaskedLM.from_pretrained(with_added_tokens)
    resized.resize_token_embeddings(640, mean_resizing=False)
    resized.save_pretrained(with_added_tokens)
    model = make(
        model=with_added_tokens,
        label_words={0: "yes", 1: "zorblax"},
        template="{soft}{text}{answer}",
    )
    assert model.encoder.answers[1] == [model.tokenizer.convert_tokens_to_ids("zorblax")]
    assert model.predict_proba([ROW]).shape == (1, 2)
