"""A backbone made ready for the packed path or the plain one."""

from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from coregate.engine import plain, products
from coregate.engine.attention import PACKED
from coregate.engine.sharing import shared
from coregate.models.backbone import WeightsDoNotFit, load_language_model
from coregate.models.families import is_packed


def load_backbone(
    name: str,
    config: Any,
    precision: str,
    device: torch.device,
    trainable: bool = False,
    revision: str | None = None,
) -> Any:
    """The model with dropout off: a fresh copy, unless it is frozen and a sweep is sharing it.

    In bf16 only a frozen model's block matrices are cast. Embeddings, norms, the residual stream
    and the head stay in fp32: GPT-2's logits lie near -100, where bf16's values are 0.5 apart.
    """

    def load() -> Any:
        if is_packed(config):
            model = load_language_model(name, config, revision, attn_implementation=PACKED)
        else:
            plain.check(model := load_language_model(name, config, revision), name)
        for module in list(model.base_model.modules()):
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU(approximate="tanh")  # the same function, in one kernel
            in_block = (
                type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings()
            )
            if precision == "bf16" and not trainable and in_block:
                module.to(torch.bfloat16)
        products.speed_up(model)
        try:
            return model.requires_grad_(trainable).eval().to(device)
        except torch.OutOfMemoryError as error:
            gigabytes = sum(weight.nbytes for weight in model.parameters()) / 1e9
            raise WeightsDoNotFit(
                f"The {gigabytes:.1f} GB of {name!r} in {precision} do not fit on {device}. Free "
                'that device, set precision="bf16", or take a smaller model.'
            ) from error

    return load() if trainable else shared((name, revision, precision, device), load)
