"""A prompt as an adapter that PEFT loads. PEFT itself is not needed to write one."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from coregate.data.template import Template
from coregate.engine.rotary import with_rotated_keys
from coregate.files import check_writable, replacing
from coregate.models.families import is_masked
from coregate.settings import Settings


@torch.no_grad()
def write(
    folder: Path,
    settings: Settings,
    vectors: Tensor,
    backbone: Any,
    revision: str | None,
    gated: bool,
) -> None:
    """Write the prompt encoder's output, `vectors`, as PEFT stores a trained prompt or prefix."""
    config = backbone.config.get_text_config()
    if reason := _obstacle(settings, is_masked(config), gated):
        raise ValueError(f"Cannot export to PEFT: {reason}. Use save to keep this model.")
    check_writable(folder, "the adapter", "folder")
    if settings.rotate_prefix:  # PEFT hands keys over as they are, at the first positions
        positions = torch.arange(len(vectors), device=vectors.device)
        vectors = with_rotated_keys(backbone, vectors, positions)
    vectors = vectors.detach().float().cpu()
    adapter: dict[str, Any] = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.model,
        "revision": revision,
        "inference_mode": True,
        "num_virtual_tokens": len(vectors),
        "num_transformer_submodules": 1,
        "num_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "token_dim": vectors.shape[-1],
    }
    if settings.prompt_fills == "prefix":  # PEFT's order is ours: (P, layers, 2, heads, head width)
        heads, width = vectors.shape[-2:]
        adapter |= {"peft_type": "PREFIX_TUNING", "num_attention_heads": heads}
        adapter["token_dim"] = heads * width
    with (
        replacing(folder / "adapter_config.json") as described,
        replacing(folder / "adapter_model.safetensors") as stored,
    ):
        described.write_text(json.dumps(adapter, indent=2) + "\n", encoding="utf-8")
        save_file({"prompt_embeddings": vectors.flatten(1).contiguous()}, stored, {"format": "pt"})


def _obstacle(settings: Settings, masked: bool, gated: bool) -> str | None:
    template = Template.parse(settings.template)
    if masked:
        return (
            "a masked model's start token stands before the prompt, and PEFT's prompt comes first"
        )
    if settings.prompt == "none":
        return 'prompt="none" has no vectors'
    if gated:
        return "a gate makes the prompt differ from row to row, and PEFT's is fixed"
    if settings.train_backbone:
        return "the prompt needs the backbone that was trained with it, and an adapter holds none"
    if any(piece.kind != "soft" for piece in template.pieces[: template.soft_slots]):
        return (
            f"PEFT puts its prompt at the front, and {settings.template!r} has {{soft}} after text "
            "or a token"
        )
    return None
