"""A prefix's keys, rotated by their positions as a rotary model rotates those of its tokens.

Unrotated, every copy of a prefix is read as if it stood at position 0, wherever its example is.
"""

import inspect
from typing import Any

import torch
from torch import Tensor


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
