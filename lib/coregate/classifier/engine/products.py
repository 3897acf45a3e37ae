"""A backbone's matrix products on x86 by oneDNN, where that is faster than torch's own way.

In fp32 it is so on AMD's processors with AVX512, which torch's MKL does not use there.
In bf16 torch uses oneDNN by itself, but rearranges a weight for every product. For a frozen weight
we do that once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.pytorch_utils import Conv1D

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_ON_X86 = torch.backends.mkldnn.is_available() and _CAPABILITY in ("AVX2", "AVX512")
_HAS_BF16 = _ON_X86 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_MKL_LACKS_AVX512 = _CAPABILITY == "AVX512" and "AMD" in str(torch.cpu.get_capabilities())
_USUAL_ROWS = 256  # of an input, for which oneDNN chooses a weight's layout
_ARRANGED = WeakTensorKeyDictionary()  # kept outside the modules, which must stay copyable


def speed_up(backbone: Any, precision: str) -> None:
    """Give oneDNN the layers that it computes faster. Their weights and names stay as they are."""
    if precision == "bf16" or _MKL_LACKS_AVX512:
        for module in backbone.modules():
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


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flip: bool) -> Tensor:
        ctx.weight, ctx.flip = weight, flip
        return product(x, _arranged(weight, flip), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _FrozenProduct.apply(gradient, ctx.weight, None, not ctx.flip), None, None, None


def _arranged(weight: Tensor, flip: bool) -> Tensor:
    """`weight` or its transpose in oneDNN's layout. It is made again if the weight has changed."""
    kept, state = _ARRANGED.setdefault(weight, {}), (weight.data_ptr(), weight._version)
    if flip not in kept or kept[flip][0] != state:
        matrix = (weight.T if flip else weight).detach().contiguous()
        kept[flip] = state, torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
    return kept[flip][1]


def _linear(layer: Any, x: Tensor, flip: bool) -> Tensor | None:
    """The layer's output, or None to leave it to torch. With `flip` its weight is (in, out)."""
    weight = layer.weight
    if applies(x, weight):
        return _Product.apply(x, weight.T if flip else weight, layer.bias)
    frozen = not (weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad))
    in_bf16 = weight.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    if _HAS_BF16 and frozen and in_bf16 and x.is_cpu and x.numel() and not weight.is_inference():
        return _FrozenProduct.apply(x.to(torch.bfloat16), weight, layer.bias, flip)
    return None


class OneDnnLinear(nn.Linear):
    """`nn.Linear`."""

    def forward(self, x: Tensor) -> Tensor:
        output = _linear(self, x, flip=False)
        return super().forward(x) if output is None else output


class OneDnnConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        output = _linear(self, x, flip=True)
        return super().forward(x) if output is None else output


_REPLACED_BY: dict[type, type] = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}
