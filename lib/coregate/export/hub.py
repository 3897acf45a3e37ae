"""A saved model's folder, to and from the Hugging Face hub."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from coregate.settings import Settings


def upload(
    save: Callable[[Path], None], settings: Settings, repo_id: str, private: bool, **client: Any
) -> str:
    """Commit what `save` writes, in place of any earlier model. Returns the commit's hash."""
    if Path(settings.model).is_dir() and not settings.train_backbone:
        raise ValueError(
            f"This model's frozen backbone is the folder {settings.model!r}, which nobody else "
            "could load. Put the backbone on the hub, and load this model with model= its name."
        )
    api = HfApi(**client)
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        own_card = api.file_exists(repo_id, "README.md")  # which its owner may have edited
        return api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            ignore_patterns=["README.md"] if own_card else None,
            delete_patterns="weights-*",
        ).oid


def download(name: str, revision: str | None, **client: Any) -> Path:
    """The folder of a hub model, from the cache if it is there. A local folder is its own."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(HfApi(**client).snapshot_download(name, revision=revision))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name!r} is neither a folder nor within reach on the hub: {error}"
        ) from error
