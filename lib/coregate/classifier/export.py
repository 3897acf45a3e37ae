"""A classifier for others: on the Hugging Face hub, or as an adapter that PEFT loads."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors.torch import save_file
from torch import Tensor

from coregate.classifier.encoding import Encoder
from coregate.classifier.engine.forward import with_rotated_keys
from coregate.classifier.folder import CARD_MARK
from coregate.utils.files import check_writable, find, replacing


def upload(save: Callable[[Path], None], repo_id: str, private: bool, token: str | None) -> str:
    """Commit what `save` writes, in place of any earlier model. Returns the commit's hash."""
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        about = api.model_info(repo_id)
        if private and not about.private:  # the hub ignores `private` for an existing repository
            raise ValueError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private, choose "
                "another name, or publish the model with private=False."
            )
        files = [sibling.rfilename for sibling in about.siblings or ()]
        keeps_card = "README.md" in files
        if keeps_card:  # unless it is the one that we wrote
            card = Path(api.hf_hub_download(repo_id, "README.md"))
            keeps_card = CARD_MARK.encode() not in card.read_bytes()
        return api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            ignore_patterns=["README.md"] if keeps_card else None,
            delete_patterns=f"weights-{'[0-9a-f]' * 16}/*",
        ).oid


def download(name: str, revision: str | None, token: str | None) -> Path:
    """The folder of a hub model, from the cache if it is there. A local folder is its own."""
    folder = find(name)
    if folder.is_dir():
        return folder
    try:
        return Path(HfApi(token=token).snapshot_download(name, revision=revision))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name!r} is neither a folder nor within reach on the hub: {error}"
        ) from error


@torch.no_grad()
def write_adapter(
    folder: Path, encoder: Encoder, vectors: Tensor, backbone: Any, revision: str | None
) -> None:
    """Write the prompt encoder's output, `vectors`, as PEFT stores a trained prompt or prefix."""
    settings, config = encoder.settings, backbone.config.get_text_config()
    (example,) = encoder.encode([dict.fromkeys(encoder.template.columns, "text")])
    front = example.ids[: max(example.positions("soft"), default=-1) + 1]
    if encoder.masked:
        raise not_for_peft(
            "a masked model reads its prompt within the text, and PEFT's comes first"
        )
    if settings.prompt == "none":
        raise not_for_peft('prompt="none" has no vectors')
    if not set(example.kinds[: len(front)]) <= {"soft", "special"}:
        raise not_for_peft(
            f"PEFT puts its prompt at the front, and {settings.template!r} has {{soft}} after text"
        )
    if front:  # a start token before the slots becomes a part of PEFT's prompt
        ids = torch.tensor(front, device=vectors.device)
        words = backbone.get_input_embeddings()(ids.clamp(min=0))
        vectors = words.index_put((ids < 0,), vectors[~ids[ids < 0]])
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


def not_for_peft(reason: str) -> ValueError:
    """The error for a model that an adapter cannot hold."""
    return ValueError(f"Cannot export to PEFT: {reason}. Use save to keep this model.")
