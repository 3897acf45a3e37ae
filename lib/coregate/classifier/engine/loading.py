"""Loading a language model for the packed path or the plain one, and refusing any other."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from coregate.classifier.engine import plain, products
from coregate.classifier.engine.attention import PACKED
from coregate.classifier.families import is_packed
from coregate.models.prompts import is_masked
from coregate.utils.progress import quiet_loading

_LM_HEADS = ("MaskedLM", "PreTraining", "CausalLM", "LMHeadModel", "ForConditionalGeneration")


class WeightsDoNotFit(MemoryError):
    """A model is too large for its device, so no run on it can start."""


def inspect_model(name: str, **hub: Any) -> tuple[Any, Any]:
    """A language model's config and tokenizer, so that input is checked before weights load.

    `hub` may hold a `revision` and a `token`.
    """
    config = _load(AutoConfig, name, **hub)
    _check_architecture(name, config)
    tokenizer = _load(AutoTokenizer, name, **hub)
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ValueError(f"{name!r} has no tokenizer; save one into the same folder.")
    return config, tokenizer


def _load_weights(name: str, config: Any, **options: Any) -> Any:
    """The model in fp32, with its LM head. `options` are those of `from_pretrained`."""
    auto = AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM
    options |= {"config": config, "dtype": torch.float32, "output_loading_info": True}
    # With kernels, training on a GPU would download native code.
    model, report = _load(auto, name, use_kernels=False, **options)
    missing = sorted(report["missing_keys"])
    if missing:
        in_body = missing[0].startswith(f"{model.base_model_prefix}.")
        part = "complete set of weights" if in_body else "LM head"
        raise ValueError(
            f"{name!r} has no {part}: {', '.join(missing[:3])} would be random. "
            "Use a checkpoint saved from a causal or masked language model."
        )
    return model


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


def prepare(model: Any, precision: str, trainable: bool) -> None:
    """Give a model our faster layers, and its precision.

    In bf16 only a frozen model's block matrices are cast. Embeddings, norms, the residual stream
    and the head stay in fp32: GPT-2's logits lie near -100, where bf16's values are 0.5 apart.
    """
    head = model.get_output_embeddings()
    for module in list(model.base_model.modules()):
        if isinstance(getattr(module, "act", None), NewGELUActivation):
            module.act = nn.GELU(approximate="tanh")  # the same function, in one kernel
        in_block = type(module) in (nn.Linear, Conv1D) and module is not head
        if precision == "bf16" and not trainable and in_block:
            module.to(torch.bfloat16)
    products.speed_up(model, precision)


def load_backbone(
    name: str,
    config: Any,
    precision: str,
    device: torch.device,
    trainable: bool = False,
    **hub: Any,
) -> Any:
    """The model with dropout off: a fresh copy, unless it is frozen and a sweep is sharing it."""

    def load() -> Any:
        if is_packed(config):
            model = _load_weights(name, config, attn_implementation=PACKED, **hub)
        else:
            model = _load_weights(name, config, **hub)
            plain.check(model, name)
        prepare(model, precision, trainable)
        try:
            return model.requires_grad_(trainable).eval().to(device)
        except torch.OutOfMemoryError as error:
            gigabytes = sum(weight.nbytes for weight in model.parameters()) / 1e9
            raise WeightsDoNotFit(
                f"The {gigabytes:.1f} GB of {name!r} in {precision} do not fit on {device}. Free "
                'that device, set precision="bf16", or take a smaller model.'
            ) from error

    return load() if trainable else shared((name, hub.get("revision"), precision, device), load)


_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("backbone", default=None)


@contextmanager
def sharing_backbone() -> Iterator[None]:
    """Within the block, classifiers on the same frozen model share the one that was loaded last."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def shared(key: Hashable, load: Callable[[], Any]) -> Any:
    """The model that is being shared under `key`, or else a newly loaded one."""
    kept = _kept.get()
    if kept is None:
        return load()
    if key not in kept:
        kept.clear()  # before another model takes up memory
        kept[key] = load()
    return kept[key]
