"""A trained classifier as one folder of JSON and safetensors. docs/models.md has the format.

Each save writes its weights into a subfolder of a new name, and then replaces the manifest that
points to it. That one rename is the whole change, so the folder always holds one complete model.
"""

import json
import re
import shutil
import uuid
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors.torch import load_file, save_file
from torch import nn

from coregate.files import check_writable, replacing, settle, sha256
from coregate.models.backbone import fingerprint
from coregate.quiet import quiet_loading
from coregate.settings import Settings

if TYPE_CHECKING:
    from coregate.classifier import PromptClassifier

FORMAT = 1
MANIFEST = "coregate.json"
_WEIGHTS = re.compile("weights-[0-9a-f]{16}")

Classifier = TypeVar("Classifier", bound="PromptClassifier")


def check_target(folder: Path) -> None:
    """Refuse a folder that cannot be written, or whose model this version must not replace."""
    check_writable(folder, "the model", "folder")
    if (folder / MANIFEST).exists():
        _read_manifest(folder)


def save(model: "PromptClassifier", folder: Path) -> None:
    """Write `model` into `folder`, in place of any that is there. Other files are left alone."""
    settings = model.settings
    if odd := [label for label in model.labels if not isinstance(label, str | int | float)]:
        raise ValueError(f"A saved model's labels must be texts or numbers, not {odd[0]!r}.")
    check_target(folder)
    weights = folder / f"weights-{uuid.uuid4().hex[:16]}"
    source = Path(settings.model)
    try:
        _write_weights(model, weights)
        manifest = {
            "format": FORMAT,
            "coregate": version("coregate"),
            "settings": settings.to_json(),
            "backbone": {
                "included": (weights / "backbone").exists(),
                "source": str(source.resolve()) if source.is_dir() else settings.model,
                "revision": model.revision,
                "fingerprint": fingerprint(model.backbone),
            },
            "weights": weights.name,
            "sha256": {name: sha256(weights / name) for name in _files(weights)},
            "history": model.history,
        }
        text = json.dumps(manifest, indent=1, default=str) + "\n"
    except BaseException:
        shutil.rmtree(weights, ignore_errors=True)
        raise
    with replacing(folder / MANIFEST) as temporary:
        temporary.write_text(text, encoding="utf-8")
    for other in folder.iterdir():
        if other != weights and _WEIGHTS.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def load(
    cls: type[Classifier], folder: Path, backbone: str | None, options: dict[str, Any]
) -> Classifier:
    """The classifier in `folder`. `backbone` says where its frozen model now is."""
    manifest = _read_manifest(folder)
    try:
        settings, history = Settings.from_json(manifest["settings"]), list(manifest["history"])
        included, source, revision, expected = (
            manifest["backbone"][key] for key in ("included", "source", "revision", "fingerprint")
        )
        weights = _verified_weights(folder, manifest)
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise _damaged(folder, error) from error

    if included and backbone:
        raise ValueError(f"{folder} holds its own trained backbone, so it takes no other model.")
    place = str(weights / "backbone") if included else backbone or source
    options = options | {"model": place, "revision": revision if place == source else None}
    try:
        model = cls(**vars(settings) | options)
    except ValueError as error:
        hint = "" if included else " If its backbone has moved, give the new place as model=."
        raise ValueError(f"Cannot load the saved model {folder}.{hint} {error}") from error
    if fingerprint(model.backbone) != expected:
        raise ValueError(
            f"{place!r} does not have the weights that {folder} was trained on, which were those "
            f"of {source!r}" + (f" at revision {revision}." if revision else ".")
        )
    try:
        for name, module in _added_modules(model).items():
            module.load_state_dict(load_file(weights / f"{name}.safetensors"))
    except (RuntimeError, OSError) as error:
        raise _damaged(folder, error) from error
    if included:  # the subfolder's name lasts only until the next save
        model.settings, model.revision = replace(model.settings, model=settings.model), revision
    model.history = history
    return model


def _added_modules(model: "PromptClassifier") -> dict[str, nn.Module]:
    modules = {"prompt": model.prompt, "gate": model.gate}
    return {name: module for name, module in modules.items() if module and module.state_dict()}


def _write_weights(model: "PromptClassifier", weights: Path) -> None:
    weights.mkdir()
    for name, module in _added_modules(model).items():
        tensors = {key: value.cpu().contiguous() for key, value in module.state_dict().items()}
        save_file(tensors, weights / f"{name}.safetensors")
    if model.settings.train_backbone or any(p.requires_grad for p in model.backbone.parameters()):
        with quiet_loading():
            model.backbone.save_pretrained(weights / "backbone")
            model.tokenizer.save_pretrained(weights / "backbone")
    for name in _files(weights):
        settle(weights / name)


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise ValueError(f"{folder} is no saved model: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] <= FORMAT:
            return manifest
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise _damaged(folder, error) from error
    raise ValueError(
        f"The saved model {folder} has format {manifest['format']}, and this version reads up to "
        f"{FORMAT}. Upgrade coregate."
    )


def _verified_weights(folder: Path, manifest: dict[str, Any]) -> Path:
    if not _WEIGHTS.fullmatch(manifest["weights"]):
        raise ValueError(f"{manifest['weights']!r} is no name for its weights")
    weights = folder / manifest["weights"]
    present = _files(weights)
    for name, expected in manifest["sha256"].items():
        if name not in present or sha256(weights / name) != expected:
            state = "has changed" if name in present else "is missing"
            raise ValueError(f"{weights.name}/{name} {state}")
    if manifest["backbone"]["included"] and not any(
        name.startswith("backbone/") and name.endswith(".safetensors")
        for name in manifest["sha256"]
    ):
        raise ValueError("its backbone is not stored as safetensors")
    return weights


def _files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _damaged(folder: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The saved model {folder} is damaged ({type(error).__name__}: {error}). "
        "Restore it from a copy, or move it away."
    )
