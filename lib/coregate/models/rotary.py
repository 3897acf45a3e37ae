"""A prefix's keys, turned by their positions as a rotary model turns those of its tokens.

Unturned, every copy of a prefix is read as if it stood at position 0, wherever its example is.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

ROTARY = ("gptj", "llama")


def with_rotated_keys(backbone: Any, slots: Tensor, positions: Tensor) -> Tensor:
    """S slots, (S, layers, 2, heads, head width), with their keys at these (S,) positions."""
    keys, values = slots.unbind(2)
    flat = keys.flatten(1, 2)[None]  # (1, S, layers × heads, head width): all heads turn alike
    angles = backbone.base_model.rotary_emb(flat, positions[None])
    own_code: Any = inspect.getmodule(backbone)
    if backbone.config.model_type == "llama":
        _, flat = own_code.apply_rotary_pos_emb(flat, flat, *angles, unsqueeze_dim=2)
    else:  # GPT-J turns only the first of a head's channels
        turned = backbone.config.rotary_dim or flat.shape[-1]
        first = own_code.apply_rotary_pos_emb(flat[..., :turned], *angles)
        flat = torch.cat([first, flat[..., turned:]], -1)
    return torch.stack([flat.view_as(keys), values], 2)
