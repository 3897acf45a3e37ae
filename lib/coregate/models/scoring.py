"""The forward pass: from a packed batch and a prompt to each answer's log-probability.

Training minimizes minus the mean of these scores. With several examples in a sequence, one backward
pass through them is CoRe's practical objective (Eq. 5 and 6): the sum of all Gij with i <= j.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from coregate.models.packing import Batch


def answer_scores(backbone: Any, prompt: Tensor, batch: Batch, precision: str) -> Tensor:
    """The summed log-probability, over the whole vocabulary, of each answer's tokens: (answers,).

    `prompt` is a prompt module's output: (P, D) for soft slots, or a prefix's keys and values.
    """
    embeddings = backbone.get_input_embeddings()(batch.ids.clamp(min=0))  # (T, D)
    prefix = None
    if prompt.ndim == 2:
        soft = batch.ids < 0
        embeddings = embeddings.index_put((soft,), prompt.index_select(0, ~batch.ids[soft]))
    else:
        prefix = list(prompt.permute(1, 2, 0, 3, 4))  # per layer: (2, P, heads, head width)

    with (
        torch.autocast(embeddings.device.type, torch.bfloat16, enabled=precision == "bf16"),
        _last_mlp_only_at(batch.read, backbone),
    ):
        hidden = backbone.base_model(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions[None],
            attention_mask=embeddings.new_empty(1, 1, 0, 0),  # a 4-D mask is left as it is
            use_cache=False,
            layout=batch.layout,
            prefix=prefix,
        ).last_hidden_state

    logits = backbone.get_output_embeddings()(hidden[0, batch.read].float())  # (R, V)
    tokens = logits.log_softmax(-1)[batch.read_index, batch.targets]  # (A,)
    return tokens.new_zeros(batch.answers).index_add(0, batch.owners, tokens)


@contextmanager
def _last_mlp_only_at(rows: Tensor, backbone: Any) -> Iterator[None]:
    """Skip the last block's perceptron for tokens that are not read, since nothing else uses it."""
    blocks = next(m for m in backbone.base_model.children() if isinstance(m, nn.ModuleList))
    mlp: Any = blocks[-1].mlp
    shape = torch.Size()

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal shape
        shape = inputs[0].shape
        return inputs[0].index_select(1, rows)

    def scatter(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(shape).index_add(1, rows, output)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield
