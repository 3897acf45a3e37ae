"""The model reads what its tokenizer would give it."""

import json
import shutil
import warnings

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerFast

from coregate import PromptClassifier, own_data
from coregate.data.encoding import Encoder
from coregate.models.template import Template, placeholder_for
from coregate.engine.loading import inspect_model
from coregate.settings import Settings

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


def test_a_missing_start_token_is_pointed_out_and_proposals_have_it(make, sentencepiece):
    with pytest.warns(UserWarning, match=r"Begin it with \{token:<s>\}"):
        make("none", sentencepiece, template="{text}{answer}")
    assert own_data.propose_template(["text"], str(sentencepiece)).startswith("{token:<s>}{soft}")


@pytest.mark.filterwarnings("ignore:.*expects each text to start")
def test_a_model_of_format_1_keeps_its_tokens(make, sentencepiece, tmp_path):
    options = {"template": "{soft}Note ({text}).{answer}"}
    old = make(model=sentencepiece, tokenization="separate", **options)
    assert old.encoder.encode([ROW]) != make(model=sentencepiece, **options).encoder.encode([ROW])
    old.save(tmp_path / "old")
    manifest = json.loads((path := tmp_path / "old" / "coregate.json").read_text())
    del manifest["settings"]["tokenization"]
    path.write_text(json.dumps(manifest | {"format": 1}))

    PromptClassifier.load(tmp_path / "old").save(tmp_path / "again")
    for folder in ("old", "again"):
        found = PromptClassifier.load(tmp_path / folder).label_scores([ROW])
        np.testing.assert_array_equal(found, old.label_scores([ROW]))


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
