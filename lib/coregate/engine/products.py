"""A backbone's fp32 matrix products by oneDNN, where that is faster than torch's MKL.

On our AMD processors, it is so for the few rows that reach the output layer. In the blocks it is a
sixth faster with AVX512, and a quarter slower with AVX2. In bf16, torch uses oneDNN by itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula
from transformers.pytorch_utils import Conv1D

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_ON_X86 = torch.backends.mkldnn.is_available() and _CAPABILITY in ("AVX2", "AVX512")


def speed_up(backbone: Any) -> None:
    """Give oneDNN those of a language model's layers that it computes faster."""
    part = backbone if _CAPABILITY == "AVX512" else backbone.get_output_embeddings()
    if part is not None:
        use_onednn(part)


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers multiply. Their weights and names stay as they are."""
    for module in model.modules():
        if type(module) in _REPLACED_BY:
            module.__class__ = _REPLACED_BY[type(module)]


def applies(x: Tensor, weight: Tensor) -> bool:
    """Whether this product is oneDNN's."""
    in_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    available = _ON_X86 and bool(torch.backends.mkldnn.enabled)
    return available and x.is_cpu and in_fp32 and x.numel() > 0


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def operations(x_shape: Sequence[int], weight_shape: Sequence[int], *_: Any, **__: Any) -> int:
    """The floating-point operations in one `product`, which torch cannot count by itself."""
    return 2 * math.prod(x_shape) * weight_shape[0]


if _ON_X86:
    register_flop_formula(torch.ops.mkldnn._linear_pointwise)(operations)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            _Product.apply(gradient, weight.T, None) if of_x else None,
            rows.T @ x.reshape(len(rows), -1) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


class OneDnnLinear(nn.Linear):
    """`nn.Linear`."""

    def forward(self, x: Tensor) -> Tensor:
        if applies(x, self.weight):
            return _Product.apply(x, self.weight, self.bias)
        return super().forward(x)


class OneDnnConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        if applies(x, self.weight):
            return _Product.apply(x, self.weight.T, self.bias)
        return super().forward(x)


_REPLACED_BY: dict[type, type] = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}
