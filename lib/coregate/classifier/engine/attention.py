"""Attention over sequences laid end to end, registered once with transformers.

The stock models see a batch as one long row of tokens with no padding. Everything but attention
treats tokens separately, so this function is the only place that knows where sequences end. It is
also where a prefix's keys and values enter, and those of demonstrations that were read earlier.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED = "coregate_packed"


@dataclass(frozen=True)
class Padding:
    """B blocks as one batch of at most Q tokens and K keys each, for a single call of attention."""

    queries: Tensor  # (B, Q) the token at each index; padding repeats token 0
    keys: Tensor  # (B, K)
    mask: Tensor | None  # (B, 1, Q or 1, K); None where causality alone hides the padding
    tokens: Tensor  # (T,) each token's index among the B × Q


@dataclass(frozen=True)
class Layout:
    """Who attends to whom. The T tokens fall into blocks, and each block has keys of its own.

    Each key, of a token or of a prefix's slot, is stored twice, with and without a gradient, after
    any cached keys. `sources` picks each block's keys from that store. Values go the same way.
    """

    lengths: list[int]  # tokens in each block
    key_lengths: list[int]
    sources: Tensor | None  # each key's row in the store; None if a block's keys are its own tokens
    masks: list[Tensor | None]  # (tokens, keys) for each block
    causal: bool  # whether a token sees only those before it, where a block has no mask
    positions: Tensor  # (T,)
    key_positions: Tensor  # of each block's keys, end to end
    padding: Padding | None = None  # without it, the blocks are attended one after another

    def padded(self, device: torch.device) -> Self:
        """The same for a GPU, where a kernel for each block would cost more than padding does."""
        queries, is_token = _side_by_side(self.lengths)
        keys, is_key = _side_by_side(self.key_lengths)
        mask = None if self.causal else is_key[:, None, None]
        if self.masks[0] is not None:
            mask = torch.zeros(len(keys), 1, queries.shape[1], keys.shape[1], dtype=torch.bool)
            mask[..., 0] = True  # a row of padding that saw nothing would give NaN
            for block, own in zip(mask[:, 0], self.masks, strict=True):
                assert own is not None
                block[: own.shape[0], : own.shape[1]] = own
        tokens = is_token.flatten().nonzero()[:, 0]
        mask = None if mask is None else mask.to(device)
        padding = Padding(queries.to(device), keys.to(device), mask, tokens.to(device))
        sources = None if self.sources is None else self.sources.to(device)
        return replace(self, sources=sources, padding=padding)

    def windowed(self, window: int, device: torch.device) -> Self:
        """The same, where a token sees only the keys that are less than `window` positions away."""
        if window not in self._by_window:
            masks: list[Tensor | None] = []
            blocks = self.positions.split(self.lengths), self.key_positions.split(self.key_lengths)
            for queries, keys, mask in zip(*blocks, self.masks, strict=True):
                near = (queries[:, None] - keys).abs() < window
                masks.append(
                    near & mask if mask is not None else near.tril() if self.causal else near
                )
            narrowed = replace(self, masks=masks, padding=None)
            self._by_window[window] = narrowed.padded(device) if self.padding else narrowed
        return self._by_window[window]

    @cached_property
    def _by_window(self) -> dict[int, Self]:
        return {}


@dataclass
class KeyValueCache:
    """The keys and values of one sequence: the first pass writes them, and later ones read them."""

    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    embeddings: Tensor | None = None  # what the plain path keeps instead

    @property
    def length(self) -> int:
        """The number of positions that it holds."""
        if self.embeddings is not None:
            return len(self.embeddings)
        return next((len(keys) for keys, _ in self.layers.values()), 0)


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, T, head width)
    key: Tensor,  # (1, key/value heads, T, head width), already rotated in a rotary model
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    prefix: list[Tensor] | None = None,  # per layer: (2, slots, key/value heads, head width)
    kv_cache: KeyValueCache | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend within each block. Without a `layout`, the model behaves as a stock one."""
    softcap = kwargs.get("softcap")
    if layout is None:
        if softcap:
            return _stock_with_softcap(module, query, key, value, attention_mask, **kwargs)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    window = kwargs.get("sliding_window")
    if window and window <= layout.positions.max():
        layout = layout.windowed(window, query.device)

    # A CPU compiles a new bf16 kernel for every sequence length, which costs more than it saves.
    dtype = torch.float32 if query.is_cpu else value.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))  # (T, H, W)
    if layout.sources is not None:
        nothing = k[:0], v[:0]
        slots = prefix[module.layer_idx].to(dtype) if prefix else nothing  # type: ignore[index]
        past = kv_cache.layers.get(module, nothing) if kv_cache else nothing
        k, v = (
            take(_store(*parts), layout.sources) for parts in zip(past, (k, v), slots, strict=True)
        )
    if kv_cache:
        kv_cache.layers.setdefault(module, (k, v))

    attend = partial(
        partial(_soft_capped, softcap) if softcap else scaled_dot_product_attention,
        dropout_p=kwargs["dropout"],
        scale=kwargs["scaling"],
        enable_gqa=query.shape[1] != key.shape[1],
    )
    with torch.autocast(query.device.type, enabled=False):
        if layout.padding:
            output = _all_at_once(attend, q, k, v, layout.padding)
        else:
            output = _block_by_block(attend, q, k, v, layout)
    return output.to(value.dtype)[None], None  # (1, T, H, W)


def take(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, by the operation whose gradient sums in a fixed order on this device."""
    return x[rows] if x.is_cuda else x.index_select(0, rows)


def _soft_capped(
    cap: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    scale: float,
    enable_gqa: bool = True,
) -> Tensor:
    """Gemma 2's attention, whose scores pass through cap · tanh(score / cap)."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * (scale / cap))
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
    return dropout(scores.float().softmax(-1), dropout_p).to(v.dtype) @ v


def _stock_with_softcap(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' own sdpa function has no soft cap."""
    options = {"dropout_p": kwargs["dropout"], "scale": kwargs["scaling"], "attn_mask": mask}
    is_causal = mask is None and q.shape[2] > 1
    output = _soft_capped(kwargs["softcap"], q, k, v, is_causal=is_causal, **options)
    return output.transpose(1, 2), None


def _block_by_block(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, layout: Layout
) -> Tensor:
    outputs = []
    blocks = q.split(layout.lengths), k.split(layout.key_lengths), v.split(layout.key_lengths)
    for *qkv, mask in zip(*blocks, layout.masks, strict=True):
        heads_first = (x.transpose(0, 1)[None] for x in qkv)
        output = attend(*heads_first, attn_mask=mask, is_causal=layout.causal and mask is None)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _all_at_once(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, padding: Padding
) -> Tensor:
    heads_first = (
        x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
        for x, rows in ((q, padding.queries), (k, padding.keys), (v, padding.keys))
    )
    output = attend(*heads_first, attn_mask=padding.mask, is_causal=padding.mask is None)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, padding.tokens)


def _side_by_side(lengths: list[int]) -> tuple[Tensor, Tensor]:
    """The row numbers of blocks that lie end to end, one block to a line, and which are real."""
    rows = pad_sequence(list(torch.arange(sum(lengths)).split(lengths)), batch_first=True)
    return rows, torch.arange(rows.shape[1]) < torch.tensor(lengths)[:, None]


def _store(past: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    own = torch.cat([tokens, slots])
    return torch.cat([past, torch.stack([own, own.detach()], 1).flatten(0, 1)])


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, sdpa_mask)
