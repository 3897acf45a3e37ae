"""Loading a language model, and refusing one that we could not score correctly."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from coregate.devices import resolve_device as resolve_device  # released from this module
from coregate.devices import resolve_precision as resolve_precision
from coregate.models.families import CAUSAL as CAUSAL
from coregate.models.families import MASKED as MASKED
from coregate.models.families import ROTARY as ROTARY
from coregate.models.families import first_position as first_position
from coregate.models.families import is_masked as is_masked
from coregate.models.families import position_count as position_count
from coregate.quiet import quiet_loading

_LM_HEADS = ("MaskedLM", "PreTraining", "CausalLM", "LMHeadModel", "ForConditionalGeneration")


class WeightsDoNotFit(MemoryError):
    """A model is too large for its device, so no run on it can start."""


def inspect_model(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """A language model's config and tokenizer, so that input is checked before weights load."""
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
        use_kernels=False,  # or training on a GPU would download native code
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        in_body = missing[0].startswith(f"{model.base_model_prefix}.")
        part = "complete set of weights" if in_body else "LM head"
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


def fingerprint(backbone: nn.Module, *, whole: bool = False) -> str:
    """A digest of about a thousand values from each weight, the same in fp32 and in bf16.

    It tells a model from a fine-tuned copy, in milliseconds. With `whole` it takes every value,
    and a few seconds for each billion. Saved models store both, so neither may ever change.
    """
    digests = []
    for weight in backbone.parameters():
        sample = weight.detach().flatten()[:: 1 if whole else weight.numel() // 1024 | 1]
        rounded = sample.to("cpu", torch.bfloat16).float().contiguous()
        digests.append(hashlib.sha256(rounded.numpy().data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]  # whatever their names


def _load(auto: Any, name: str, **options: Any) -> Any:
    try:
        with quiet_loading():
            return auto.from_pretrained(name, trust_remote_code=False, **options)
    except SafetensorError as error:
        files = sorted(map(str, Path(name).glob("*.safetensors")))
        raise ValueError(
            f"The weights of {name!r} are damaged: {', '.join(files) or 'its safetensors file'} "
            f"cannot be read ({error}). Copy or download the model again."
        ) from error
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the model {name!r}. Give a Hugging Face hub name that is within reach, "
            f"or a folder written by save_pretrained. The cause: {error}"
        ) from error


def _check_architecture(name: str, config: Any) -> None:
    saved_as, masked = (config.architectures or [""])[0], is_masked(config)
    if getattr(config, "is_encoder_decoder", False):
        cause = "is an encoder-decoder model"
    elif not masked and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        cause = f"has the architecture {config.model_type!r}, which is no language model"
    elif masked and saved_as and not saved_as.endswith(_LM_HEADS):
        cause = f"has no LM head (it was saved as {saved_as})"
    else:  # a causal model's head is tied to the embeddings, or found missing on load
        return
    raise ValueError(
        f"{name!r} {cause}. Use a causal or a masked language model, such as "
        "'openai-community/gpt2' or 'FacebookAI/roberta-base'."
    )
