"""Loading a language model for the packed forward pass."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from coregate.models.attention import PACKED
from coregate.quiet import quiet_loading

# Each is tested against plain transformers. Others may bypass the attention interface, or add
# sliding windows and logit scaling that the packed pass would silently leave out.
CAUSAL = ("gpt2", "gptj", "llama")
MASKED = ("roberta", "bert")

_kept: ContextVar[dict[tuple[Any, ...], Any] | None] = ContextVar("backbone", default=None)


def is_masked(config: Any) -> bool:
    """Whether the model fills a mask, as against continuing a text."""
    return config.model_type in MASKED


def first_position(config: Any) -> int:
    """RoBERTa numbers its positions from just above its padding id."""
    return config.pad_token_id + 1 if config.model_type == "roberta" else 0


def position_count(config: Any) -> int:
    """The longest sequence that the model holds: for RoBERTa 512, though its config says 514."""
    return config.max_position_embeddings - first_position(config)


def resolve_device(device: str | torch.device) -> torch.device:
    """CUDA where there is one, for "auto"; otherwise the named device, if it can be used."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f'Cannot use device={device!r} ({error}). Try "auto" or "cpu".') from error


def resolve_precision(precision: str, device: torch.device) -> str:
    """For "auto", bf16 where the hardware multiplies it natively. Emulating it is very slow."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = torch.cpu.get_capabilities()
        native = device.type == "cpu" and any(flags.get(f) for f in ("avx512_bf16", "amx_bf16"))
    return "bf16" if native else "fp32"


def inspect_model(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """A supported model's config and tokenizer, so that input is checked before weights load."""
    config = _load(AutoConfig, name, revision=revision)
    _check_architecture(name, config)
    tokenizer = _load(AutoTokenizer, name, revision=revision)
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ValueError(f"{name!r} has no tokenizer; save one into the same folder.")
    return config, tokenizer


@contextmanager
def sharing_backbone() -> Iterator[None]:
    """Within the block, classifiers on the same frozen model share the one that was loaded last."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def load_backbone(
    name: str,
    config: Any,
    precision: str,
    device: torch.device,
    trainable: bool = False,
    revision: str | None = None,
) -> Any:
    """The model with dropout off: a fresh copy, unless within `sharing_backbone`.

    In bf16 only a frozen model's block matrices are cast. Embeddings, norms, the residual stream
    and the head stay in fp32: GPT-2's logits lie near -100, where bf16's values are 0.5 apart.
    """
    kept, key = _kept.get() or {}, (name, revision, precision, device, trainable)
    if key in kept:
        return kept[key]
    kept.clear()  # before another takes up memory

    model, report = _load(
        AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM,
        name,
        revision=revision,
        config=config,
        dtype=torch.float32,
        attn_implementation=PACKED,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        part = (
            "LM head" if missing[0].startswith(("lm_head", "cls.")) else "complete set of weights"
        )
        raise ValueError(
            f"{name!r} has no {part}: {', '.join(missing[:3])} would be random. "
            "Use a checkpoint saved from a causal or masked language model."
        )

    for module in list(model.base_model.modules()):
        if isinstance(getattr(module, "act", None), NewGELUActivation):
            module.act = nn.GELU(approximate="tanh")  # the same function, in one kernel
        if precision == "bf16" and not trainable and isinstance(module, nn.Linear | Conv1D):
            module.to(torch.bfloat16)
    model.requires_grad_(trainable).eval().to(device)
    if not trainable and (shared := _kept.get()) is not None:
        shared[key] = model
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
