"""The forward pass: from a packed batch to the backbone's last hidden state where it is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from coregate.engine.attention import KeyValueCache
from coregate.engine.packing import Batch
from coregate.engine.rotary import with_rotated_keys
from coregate.models.backbone import first_position, is_masked
from coregate.models.gate import apply_gate


def word_embeddings(backbone: Any, batch: Batch, placeholder: int) -> Tensor:
    """(T, D), without positions. The token `placeholder` stands in each soft slot."""
    return backbone.get_input_embeddings()(batch.ids.where(batch.ids >= 0, placeholder))


def each_example(embeddings: Tensor, batch: Batch) -> list[Tensor]:
    """The rows of each example: what its gate reads. No label word is among them."""
    return [embeddings[start : start + len(example.ids)] for start, example in batch.examples]


def with_prompt(words: Tensor, prompt: Tensor, batch: Batch) -> Tensor:
    """`words` with the prompt's (P, D) vectors in the soft slots. A prefix has no such slots."""
    if prompt.ndim != 2:
        return words
    soft = batch.ids < 0
    return words.index_put((soft,), prompt.index_select(0, ~batch.ids[soft]))


def with_gates(embeddings: Tensor, gates: Tensor, batch: Batch) -> Tensor:
    """Multiply each example's prompt by its own row of `gates`, which is (B, D)."""
    if gates.shape != (expected := (len(batch.examples), embeddings.shape[1])):
        raise ValueError(
            "A gate must return one weight for each example and channel: "
            f"{expected} here, not {tuple(gates.shape)}."
        )
    gated = [
        (start + position, number)
        for number, (start, example) in enumerate(batch.examples)
        for position in example.prompt_positions
    ]
    rows, example_index = torch.tensor(gated, device=gates.device).T
    scaled = apply_gate(embeddings.index_select(0, rows), gates.index_select(0, example_index))
    return embeddings.index_put((rows,), scaled.to(embeddings.dtype))


def hidden_states(
    backbone: Any,
    embeddings: Tensor,
    prompt: Tensor,
    batch: Batch,
    kv_cache: KeyValueCache | None = None,
    rotate_prefix: bool = False,
) -> Tensor:
    """The last hidden state at `batch.read`: (R, D) in fp32.

    Nothing reads the other tokens after the last block's attention, so they skip the rest of it.
    """
    prefix = None
    if prompt.ndim != 2:
        slots = prompt.index_select(0, batch.slots)
        if rotate_prefix:
            slots = with_rotated_keys(backbone, slots, batch.slot_positions)
        prefix = list(slots.permute(1, 2, 0, 3, 4))  # for each layer: (2, S, heads, head width)
    if batch.detached is not None:
        embeddings = torch.where(batch.detached[:, None], embeddings.detach(), embeddings)
    masked = is_masked(backbone.config)
    with (_keep_only if masked else _last_mlp_only_at)(batch.read, backbone):
        hidden = backbone.base_model(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions[None] + first_position(backbone.config),
            attention_mask=embeddings.new_empty(1, 1, 0, 0),  # a 4-D mask is left as it is
            use_cache=False,
            layout=batch.layout,
            prefix=prefix,
            kv_cache=kv_cache,
        ).last_hidden_state[0]
    return (hidden if masked else hidden[batch.read]).float()


@contextmanager
def checkpointed(backbone: Any, on: bool) -> Iterator[None]:
    """Gradient checkpointing: keep only each block's input, and run it again on the way back.

    Unlike transformers' own, it needs no training mode, which would bring dropout, and it keeps a
    prefix. The last block is left whole, since the backward pass needs it at once.
    """
    blocks = _blocks(backbone)[:-1] if on and torch.is_grad_enabled() else []
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _blocks(backbone: Any) -> list[Any]:
    return list(next(m for m in backbone.base_model.modules() if isinstance(m, nn.ModuleList)))


@contextmanager
def _keep_only(rows: Tensor, backbone: Any) -> Iterator[None]:
    def gather(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(x.index_select(1, rows) for x in inputs)  # attention's output, and its input

    with _blocks(backbone)[-1].attention.output.register_forward_pre_hook(gather):
        yield


@contextmanager
def _last_mlp_only_at(rows: Tensor, backbone: Any) -> Iterator[None]:
    mlp = _blocks(backbone)[-1].mlp
    shape = torch.Size()

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal shape
        shape = inputs[0].shape
        return inputs[0].index_select(1, rows)

    def scatter(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(shape).index_add(1, rows, output)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield
