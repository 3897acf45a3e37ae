"""Tiny random backbones, built offline, and a few rows to run them on."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertConfig,
    GPT2Config,
    GPTJConfig,
    GPTJModel,
    LlamaConfig,
    PreTrainedTokenizerFast,
    RobertaConfig,
)

from coregate import PromptClassifier, load_task
from coregate.classifier import registry
from coregate.classifier.engine import loading
from coregate.experiments import core, plan
from coregate.runs import making
from coregate.utils.files import find
from support import CLOZES, MASKED, PHRASES, TEMPLATES, WORDS

real_tokenizer = cache(AutoTokenizer.from_pretrained)  # loading one takes longer than a tiny run
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keeps the tests' checkpoints out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "checkpoints"
    monkeypatch.setattr("coregate.classifier.checkpoint.default_folder", lambda: folder)
    return folder


@pytest.fixture(autouse=True)
def own_entries(monkeypatch):
    """What a test registers does not outlast it."""
    monkeypatch.setattr(registry, "_users", dict(registry._users))


@pytest.fixture(scope="session")
def sample():
    return load_task("sample-nli")


@pytest.fixture
def rows(sample):
    return sample.train.to_list()[:7]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, sample):
    """The folder of a two-layer model of each architecture."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    corpus = [*sample.train["premise"], *sample.train["hypothesis"], *[" yes no maybe"] * 50]
    bpe.train_from_iterator(corpus, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>")

    # Wide initial weights make attention sharp, so that a wrong mask or position shows.
    common = {"vocab_size": 600, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    gpt = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, **common}
    configs = {
        "gpt2": GPT2Config(**gpt),
        "gptj": GPTJConfig(rotary_dim=4, **gpt),
        "llama": LlamaConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=256,
            **common,
        ),
    }
    folders = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        folders[name] = tmp_path_factory.mktemp(name)
        AutoModelForCausalLM.from_config(config).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders | masked_models(tmp_path_factory, bpe, corpus)


def masked_models(tmp_path_factory, bpe, corpus):
    bpe = Tokenizer.from_str(bpe.to_str())
    special = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
    pieces = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pieces.decoder = decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(
        vocab_size=600, special_tokens=["[PAD]", "[UNK]"], show_progress=False
    )
    pieces.train_from_iterator([*corpus, "* ? , <>{}"], trainer)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "vocab_size": 610, "initializer_range": 0.2}
    folders = {}
    for name, config, tokenizer, unknown in [
        ("roberta", RobertaConfig(max_position_embeddings=258, **shape), bpe, None),
        ("bert", BertConfig(max_position_embeddings=256, **shape), pieces, "[UNK]"),
    ]:
        torch.manual_seed(0)
        folders[name] = tmp_path_factory.mktemp(name)
        model = AutoModelForMaskedLM.from_config(config)
        torch.nn.init.normal_(model.get_output_embeddings().bias)
        model.save_pretrained(folders[name])
        fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token=unknown, **special)
        fast.save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """For each of the quick profile's models: a tiny random one with a real tokenizer."""
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    gpt2, roberta = "distilbert/distilgpt2", "distilbert/distilroberta-base"
    wide = small | {"intermediate_size": 64}
    kinds = {
        gpt2: (AutoModelForCausalLM, GPT2Config(**small), gpt2),
        roberta: (
            AutoModelForMaskedLM,
            RobertaConfig(max_position_embeddings=514, **wide),
            roberta,
        ),
        "HuggingFaceTB/SmolLM2-135M-Instruct": (
            AutoModelForCausalLM,
            # With the usual small weights, attention is so even that rotating a key changes the
            # loss by less than the last digit that a record keeps.
            LlamaConfig(vocab_size=50257, initializer_range=0.2, **wide),
            gpt2,
        ),
    }
    kinds["openai-community/gpt2-xl"] = kinds[gpt2]
    folders = {}
    for name, (auto, config, tokenizer) in kinds.items():
        torch.manual_seed(0)
        folders[name] = str(tmp_path_factory.mktemp("stand-in"))
        auto.from_config(config).save_pretrained(folders[name])
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folders[name])
    return folders


@pytest.fixture
def on_tiny_models(stand_ins, monkeypatch):
    """In this process, those models' names load their stand-ins."""
    load = loading._load

    def stand_in(auto, name, **options):
        if auto is AutoTokenizer and name in stand_ins:
            return real_tokenizer(stand_ins[name])
        return load(auto, stand_ins.get(name, name), **options)

    monkeypatch.setattr(loading, "_load", stand_in)
    yield
    for cached in (making._inspect, core._tokenizer, plan._shape):
        cached.cache_clear()


@pytest.fixture(scope="session")
def make(tiny):
    """Builds a classifier on a tiny model, or on any other by its name."""

    def build(prompt="softprompt", model="gpt2", **options):
        templates = CLOZES if str(model).endswith((*MASKED, "roberta-base")) else TEMPLATES
        defaults = {"template": templates.get(prompt), "label_words": WORDS, "progress": False}
        defaults |= {"precision": "fp32", "device": "cpu"}
        if options.get("label_words") is PHRASES:  # the references sum a phrase's tokens
            defaults["phrase_scoring"] = "sum"
        try:
            return PromptClassifier(tiny.get(model, model), prompt=prompt, **defaults | options)
        except ValueError as error:
            older_gptj = model == "gptj" and not GPTJModel.is_backend_compatible()
            if older_gptj and "needs the packed path" in str(error):
                pytest.skip("GPT-J takes the plain path on this version of transformers")
            raise

    return build


@pytest.fixture(scope="session")
def benchmarks():
    folder = os.environ.get("COREGATE_DATA")
    if not folder or not (find(folder) / "cb").is_dir():
        pytest.skip("needs the real benchmarks: set COREGATE_DATA")
    return Path(find(folder)).resolve()
