"""Loading a language model, and refusing one that we could not score correctly."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn

from coregate.devices import resolve_device as resolve_device  # released from this module
from coregate.devices import resolve_precision as resolve_precision
from coregate.quiet import quiet_loading

# Each is tested against plain transformers. Others may bypass the attention interface, or add
# sliding windows and logit scaling that the packed pass would silently leave out.
CAUSAL = ("gpt2", "gptj", "llama")
MASKED = ("roberta", "bert")
ROTARY = ("gptj", "llama")


def is_masked(config: Any) -> bool:
    """Whether the model fills a mask, as against continuing a text."""
    return config.model_type in MASKED


def first_position(config: Any) -> int:
    """RoBERTa numbers its positions from just above its padding id."""
    return config.pad_token_id + 1 if config.model_type == "roberta" else 0


def position_count(config: Any) -> int:
    """The longest sequence that the model holds: for RoBERTa 512, though its config says 514."""
    return config.max_position_embeddings - first_position(config)


def inspect_model(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """A supported model's config and tokenizer, so that input is checked before weights load."""
    config = _load(transformers.AutoConfig, name, revision=revision)
    _check_architecture(name, config)
    tokenizer = _load(transformers.AutoTokenizer, name, revision=revision)
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ValueError(f"{name!r} has no tokenizer; save one into the same folder.")
    return config, tokenizer


def load_language_model(name: str, config: Any, revision: str | None, **options: Any) -> Any:
    """The model in fp32, with its LM head. `options` are those of `from_pretrained`."""
    model, report = _load(
        transformers.AutoModelForMaskedLM
        if is_masked(config)
        else transformers.AutoModelForCausalLM,
        name,
        revision=revision,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        part = (
            "LM head" if missing[0].startswith(("lm_head", "cls.")) else "complete set of weights"
        )
        raise ValueError(
            f"{name!r} has no {part}: {', '.join(missing[:3])} would be random. "
            "Use a checkpoint saved from a causal or masked language model."
        )
    return model


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """The commit of a hub model that has been downloaded. A folder has none."""
    if Path(name).is_dir():
        return None
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


def fingerprint(backbone: nn.Module) -> str:
    """A digest of about a thousand values from each weight, the same in fp32 and in bf16.

    It tells a model from a fine-tuned copy, in milliseconds. Saved models store it, so it must
    never change.
    """
    digests = []
    for weight in backbone.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // 1024 | 1]
        rounded = sample.to("cpu", torch.bfloat16).float().contiguous()
        digests.append(hashlib.sha256(rounded.numpy().data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]  # whatever their names


def _load(auto: Any, name: str, **options: Any) -> Any:
    try:
        with quiet_loading():
            return auto.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the model {name!r}. Give a Hugging Face hub name that is within reach, "
            f"or a folder written by save_pretrained. The cause: {error}"
        ) from error


def _check_architecture(name: str, config: Any) -> None:
    saved_as = (config.architectures or [""])[0]
    heads = ("MaskedLM", "PreTraining", "CausalLM", "LMHeadModel", "ForConditionalGeneration")
    if config.model_type in CAUSAL:  # the head is tied to the embeddings, or found missing on load
        return
    if saved_as and not saved_as.endswith(heads):
        cause = f"has no LM head (it was saved as {saved_as})"
    elif not is_masked(config):
        cause = f"has the unsupported architecture {config.model_type!r}"
    elif config.is_decoder:
        cause = "is an encoder set up as a decoder"
    else:
        return
    raise ValueError(
        f"{name!r} {cause}. Use a causal language model ({', '.join(CAUSAL)}) or a masked one "
        f"({', '.join(MASKED)}), such as 'openai-community/gpt2' or 'FacebookAI/roberta-base'."
    )
