"""A backbone made ready for the packed forward pass."""

from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from coregate.engine.attention import PACKED
from coregate.engine.sharing import shared
from coregate.models.backbone import load_language_model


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
        model = load_language_model(name, config, revision, attn_implementation=PACKED)
        for module in list(model.base_model.modules()):
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU(approximate="tanh")  # the same function, in one kernel
            if precision == "bf16" and not trainable and isinstance(module, nn.Linear | Conv1D):
                module.to(torch.bfloat16)
        return model.requires_grad_(trainable).eval().to(device)

    return load() if trainable else shared((name, revision, precision, device), load)
