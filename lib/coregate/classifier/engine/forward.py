"""The forward pass: from a packed batch to the backbone's last hidden state where it is read."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from coregate.classifier.engine import views
from coregate.classifier.engine.attention import PACKED, KeyValueCache, take
from coregate.classifier.engine.packing import Batch
from coregate.classifier.families import first_position
from coregate.models.gate import apply_gate


def runs_packed(backbone: Any) -> bool:
    """Whether a backbone was loaded for the packed path."""
    return backbone.config._attn_implementation == PACKED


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
    return words.index_put((soft,), take(prompt, ~batch.ids[soft]))


def with_gates(embeddings: Tensor, gates: Tensor, batch: Batch) -> Tensor:
    """Multiply each example's prompt by its own `gates`, which are (B, D) or (B, P, D)."""
    rows = torch.tensor(
        [[start + p for p in example.prompt_positions] for start, example in batch.examples],
        device=gates.device,
    )
    vectors = take(embeddings, rows.flatten()).unflatten(0, rows.shape)  # (B, P, D)
    if gates.shape not in (vectors.shape, vectors.shape[::2]):
        raise ValueError(
            "A gate must return one weight for each example and channel: "
            f"{tuple(vectors.shape[::2])} here, or {tuple(vectors.shape)} with one for each "
            f"prompt vector too, not {tuple(gates.shape)}."
        )
    return embeddings.index_put((rows,), apply_gate(vectors, gates).to(embeddings.dtype))


@dataclass(frozen=True)
class HiddenStates:
    """The packed path's `Output`. The head runs only for the logits that are asked for."""

    backbone: Any
    hidden: Tensor  # (R, D)

    def logits(self, rows: slice = slice(None)) -> Tensor:
        logits = self.backbone.get_output_embeddings()(self._features(self.hidden[rows]))
        cap = getattr(self.backbone.config, "final_logit_softcapping", None)  # Gemma's
        return cap * torch.tanh(logits / cap) if cap else logits

    def logits_of(self, tokens: list[int], vectors: Tensor | None = None) -> Tensor:
        layer = self.backbone.get_output_embeddings()
        weight = layer.weight[tokens] if vectors is None else vectors
        bias = None if layer.bias is None else layer.bias[tokens]
        return F.linear(self._features(self.hidden), weight, bias)

    def _features(self, hidden: Tensor) -> Tensor:
        """The LM head up to its output layer. A causal model's has nothing before that."""
        model = self.backbone
        match model.config.model_type:
            case "bert":
                return model.cls.predictions.transform(hidden)
            case "distilbert":
                return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))
            case "modernbert":
                return model.head(hidden)
            case "roberta" | "xlm-roberta":
                return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))
        return hidden


def hidden_states(
    backbone: Any,
    embeddings: Tensor,
    prompt: Tensor,
    batch: Batch,
    kv_cache: KeyValueCache | None = None,
    rotate_prefix: bool = False,
) -> HiddenStates:
    """The last hidden state at `batch.read`, in fp32.

    Nothing reads the other tokens after the last block's attention, so they skip the rest of it.
    """
    prefix = None
    if prompt.ndim != 2:
        slots = take(prompt, batch.slots)
        if rotate_prefix:
            slots = with_rotated_keys(backbone, slots, batch.slot_positions)
        prefix = list(slots.permute(1, 2, 0, 3, 4))  # for each layer: (2, S, heads, head width)
    body = backbone.base_model
    name, blocks = _blocks(body)
    last = f"{name}.{len(blocks) - 1}"
    ends_at_read = hasattr(getattr(blocks[-1], "attention", None), "output")
    if ends_at_read:  # as in BERT
        shortcut = {f"{last}.attention.output": partial(_keep_only, batch.read)}
    else:
        mlp = "mlp" if hasattr(blocks[-1], "mlp") else "ffn"
        shortcut = {f"{last}.{mlp}": partial(_only_at, batch.read)}
    hidden = views.wrapped(body, shortcut)(
        inputs_embeds=embeddings[None],
        position_ids=batch.positions[None] + first_position(backbone.config),
        attention_mask=embeddings.new_empty(1, 1, 0, 0),  # a 4-D mask is left as it is
        use_cache=False,
        layout=batch.layout,
        prefix=prefix,
        kv_cache=kv_cache,
    ).last_hidden_state[0]
    return HiddenStates(backbone, (hidden if ends_at_read else hidden[batch.read]).float())


def checkpointed(backbone: Any) -> Any:
    """The backbone with gradient checkpointing: each block is run again on the way back.

    Unlike transformers' own, it needs no training mode, which would bring dropout, and it keeps a
    prefix. The last block is left whole, since the backward pass needs it at once.
    """
    name, blocks = _blocks(backbone)
    again = partial(checkpoint, use_reentrant=False)
    return views.wrapped(backbone, {f"{name}.{i}": again for i in range(len(blocks) - 1)})


def _blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    lists = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList))
    return next(lists, ("", nn.ModuleList()))


def _keep_only(rows: Tensor, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return forward(*(x.index_select(1, rows) for x in inputs))  # attention's output, and its input


def _only_at(rows: Tensor, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    output = forward(hidden.index_select(1, rows))
    return output.new_zeros(hidden.shape).index_add(1, rows, output)


def with_rotated_keys(backbone: Any, slots: Tensor, positions: Tensor) -> Tensor:
    """S slots, (S, layers, 2, heads, head width), with their keys at these (S,) positions."""
    keys, values = slots.unbind(2)
    flat = keys.flatten(1, 2)[None]  # (1, S, layers × heads, head width): all heads rotate alike
    angles = backbone.base_model.rotary_emb(flat, positions[None])
    own_code: Any = inspect.getmodule(backbone)
    if backbone.config.model_type != "gptj":
        _, flat = own_code.apply_rotary_pos_emb(flat, flat, *angles, unsqueeze_dim=2)
    else:  # GPT-J rotates only the first of a head's channels
        rotated = backbone.config.rotary_dim or flat.shape[-1]
        first = own_code.apply_rotary_pos_emb(flat[..., :rotated], *angles)
        flat = torch.cat([first, flat[..., rotated:]], -1)
    return torch.stack([flat.view_as(keys), values], 2)
