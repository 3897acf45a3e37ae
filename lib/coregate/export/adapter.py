"""A prompt as an adapter that PEFT loads. PEFT itself is not needed to write one."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file

from coregate.files import check_writable, replacing
from coregate.models.rotary import with_rotated_keys

if TYPE_CHECKING:
    from coregate.classifier import PromptClassifier


@torch.no_grad()
def export_peft(model: "PromptClassifier", folder: Path) -> None:
    """Write the prompt encoder's output, as PEFT stores a trained prompt or prefix."""
    if reason := _obstacle(model):
        raise ValueError(f"Cannot export to PEFT: {reason}. Use save to keep this model.")
    check_writable(folder, "the adapter", "folder")
    vectors, config = model.prompt(), model.backbone.config
    if model.settings.rotate_prefix:  # PEFT hands keys over as they are, at the first positions
        positions = torch.arange(len(vectors), device=model.device)
        vectors = with_rotated_keys(model.backbone, vectors, positions)
    vectors = vectors.float().cpu()
    adapter: dict[str, Any] = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.settings.model,
        "revision": model.revision,
        "inference_mode": True,
        "num_virtual_tokens": len(vectors),
        "num_transformer_submodules": 1,
        "num_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "token_dim": config.hidden_size,
    }
    if model.settings.prompt == "prefix":  # (P, layers, 2, heads, head width) is PEFT's order too
        heads, width = vectors.shape[-2:]
        adapter |= {"peft_type": "PREFIX_TUNING", "num_attention_heads": heads}
        adapter["token_dim"] = heads * width
    with (
        replacing(folder / "adapter_config.json") as described,
        replacing(folder / "adapter_model.safetensors") as stored,
    ):
        described.write_text(json.dumps(adapter, indent=2) + "\n", encoding="utf-8")
        save_file({"prompt_embeddings": vectors.flatten(1).contiguous()}, stored, {"format": "pt"})


def _obstacle(model: "PromptClassifier") -> str | None:
    settings, template = model.settings, model.encoder.template
    if model.encoder.masked:
        return (
            "a masked model's start token stands before the prompt, and PEFT's prompt comes first"
        )
    if settings.prompt == "none":
        return 'prompt="none" has no vectors'
    if model.gate:
        return "a gate makes the prompt differ from row to row, and PEFT's is fixed"
    if settings.train_backbone:
        return "the prompt needs the backbone that was trained with it, and an adapter holds none"
    if any(piece.kind != "soft" for piece in template.pieces[: template.soft_slots]):
        return (
            f"PEFT puts its prompt at the front, and {settings.template!r} has {{soft}} after text"
        )
    return None
