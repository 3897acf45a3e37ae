"""Attention over sequences laid end to end, registered once with transformers.

The stock models see a batch as one long row of tokens with no padding. Everything but attention
treats tokens separately, so this function is the only place that knows where sequences end. It is
also where a prefix's keys and values enter, and those of demonstrations that were read earlier.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED = "coregate_packed"


@dataclass(frozen=True)
class Layout:
    """Who attends to whom. The T tokens fall into blocks, and each block has keys of its own.

    Keys are drawn from a bank: the remembered places, then two rows for each token and for each of
    a prefix's slots. The second of the two is a constant, through which no gradient flows.
    """

    lengths: list[int]  # tokens in each block
    key_lengths: list[int]
    sources: Tensor | None  # each key's row in the bank; None if a block's keys are its own tokens
    masks: list[Tensor | None]  # (tokens, keys) for each block
    causal: bool  # whether a token sees only those before it, where a block has no mask


@dataclass
class Memory:
    """The keys and values of one sequence: the first pass writes them, and later ones read them."""

    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The places that it holds."""
        return next((len(keys) for keys, _ in self.layers.values()), 0)


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, T, head width)
    key: Tensor,  # (1, key/value heads, T, head width), already rotated in a rotary model
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    prefix: list[Tensor] | None = None,  # per layer: (2, slots, key/value heads, head width)
    memory: Memory | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend within each block. Without a `layout`, the model behaves as a stock one."""
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)

    # A CPU compiles a new bf16 kernel for every sequence length, which costs more than it saves.
    dtype = torch.float32 if query.is_cpu else value.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))  # (T, H, W)
    if layout.sources is not None:
        nothing = k[:0], v[:0]
        slots = prefix[module.layer_idx].to(dtype) if prefix else nothing  # type: ignore[index]
        past = memory.layers.get(module, nothing) if memory else nothing
        k, v = (
            _bank(*parts).index_select(0, layout.sources)
            for parts in zip(past, (k, v), slots, strict=True)
        )
    if memory:
        memory.layers.setdefault(module, (k, v))

    outputs = []
    blocks = q.split(layout.lengths), k.split(layout.key_lengths), v.split(layout.key_lengths)
    with torch.autocast(query.device.type, enabled=False):
        for *qkv, mask in zip(*blocks, layout.masks, strict=True):
            q_i, k_i, v_i = (x.transpose(0, 1)[None] for x in qkv)
            output = scaled_dot_product_attention(
                q_i,
                k_i,
                v_i,
                attn_mask=mask,
                is_causal=layout.causal and mask is None,
                dropout_p=kwargs["dropout"],
                scale=kwargs["scaling"],
                enable_gqa=query.shape[1] != key.shape[1],
            )
            outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs).to(value.dtype)[None], None  # (1, T, H, W)


def _bank(past: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    own = torch.cat([tokens, slots])
    return torch.cat([past, torch.stack([own, own.detach()], 1).flatten(0, 1)])


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, sdpa_mask)
