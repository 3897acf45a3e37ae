"""Attention over sequences laid end to end, registered once with transformers.

The stock models see a batch as one long row of tokens with no padding. Everything but attention
treats tokens separately, so this function is the only place that knows where sequences end. It is
also where a prefix's keys and values enter.
"""

from dataclasses import dataclass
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
    """Where the sequences lie. A place is a token or a prefix slot; N counts places, T tokens."""

    lengths: list[int]  # places in each sequence
    causal: bool  # whether a place sees only those before it, where a sequence has no mask
    masks: list[Tensor | None]  # who sees whom in each sequence
    sources: Tensor  # (N,) each place's row in [the T tokens; the prefix's slots]
    token_places: Tensor  # (T,) each token's place


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, T, head width)
    key: Tensor,  # (1, key/value heads, T, head width), already rotated in a rotary model
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    prefix: list[Tensor] | None = None,  # per layer: (2, slots, key/value heads, head width)
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend within each sequence. Without a `layout`, the model behaves as a stock one."""
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)

    # A CPU compiles a new bf16 kernel for every sequence length, which costs more than it saves.
    dtype = torch.float32 if query.is_cpu else value.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))  # (T, H, W)
    if prefix is not None:
        keys, values = prefix[module.layer_idx].to(dtype)  # type: ignore[index]
        queries = q.new_zeros(len(keys), *q.shape[1:])  # placeholders that keep attention square
        q, k, v = (
            torch.cat(pair).index_select(0, layout.sources)
            for pair in ((q, queries), (k, keys), (v, values))
        )

    outputs = []
    sequences = zip(*(x.split(layout.lengths) for x in (q, k, v)), strict=True)
    with torch.autocast(query.device.type, enabled=False):
        for qkv, mask in zip(sequences, layout.masks, strict=True):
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
    output = torch.cat(outputs)  # (N, H, W)
    if prefix is not None:
        output = output.index_select(0, layout.token_places)
    return output.to(value.dtype)[None], None


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, sdpa_mask)
