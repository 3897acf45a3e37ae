"""Tiny random models of many architectures, each with a window shorter than the sample's texts."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from coregate.models.prompts import is_masked

# Wide initial weights make attention sharp, so that a wrong mask or position shows.
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 610}
_SHAPE |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
_MLP = {"intermediate_size": 64}
_LLAMA = _MLP | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_CAPPED = {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}

PACKED_CAUSAL = {
    "gpt_neox": _MLP,
    "mistral": _LLAMA | {"sliding_window": 9},
    "olmo2": _MLP,
    "phi3": _MLP | {"sliding_window": 9},
    "qwen2": _LLAMA | _MIXED | {"use_sliding_window": True},
    "qwen3": _LLAMA | _MIXED | {"use_sliding_window": True},
    "gemma2": _LLAMA | _MIXED | _CAPPED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": _LLAMA | _MIXED | _CAPPED,
}
PACKED_MASKED = {
    "xlm-roberta": _MLP,
    "distilbert": {"hidden_dim": 64},
    "modernbert": _MLP | {"local_attention": 8, "cls_token_id": 600, "sep_token_id": 601},
}
PLAIN_CAUSAL = {
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.2},  # narrow embeddings
    "bloom": {},  # ALiBi, and no limit on its positions
    "falcon": {},
    "granite": _LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "starcoder2": _MLP | {"num_key_value_heads": 2, "sliding_window": 9},
    "mixtral": _LLAMA | {"num_local_experts": 3, "sliding_window": 9},
    "mamba": {"state_size": 4},  # no attention at all
}
PLAIN_MASKED = {
    "deberta-v2": _MLP | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "albert": _MLP | {"embedding_size": 16},
    "electra": _MLP | {"embedding_size": 16},
    "mpnet": _MLP,
    "convbert": _MLP | {"embedding_size": 32},  # its convolution reads the padding
}
FAMILIES = PACKED_CAUSAL | PACKED_MASKED | PLAIN_CAUSAL | PLAIN_MASKED


def build(family, folder, tokenizer_folder, **changes):
    config = AutoConfig.for_model(family, **_SHAPE | FAMILIES.get(family, _MLP) | changes)
    torch.manual_seed(0)
    auto = AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder
