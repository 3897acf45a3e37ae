"""A trained classifier as one folder of JSON and safetensors. docs/formats.md describes it.

Each save writes its weights into a subfolder of a new name, and then replaces the manifest that
points to it. That one rename is the whole change, so the folder always holds one complete model.
"""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from coregate.classifier import registry
from coregate.classifier.engine.loading import fingerprint
from coregate.classifier.settings import Settings
from coregate.classifier.template import Template
from coregate.utils.checks import read_stored
from coregate.utils.files import (
    check_writable,
    folder_digests,
    fsync,
    needing_space,
    public_name,
    replacing,
    sha256,
)
from coregate.utils.locks import try_lock

FORMAT = 4
MANIFEST = "coregate.json"
WEIGHTS = "weights-[0-9a-f]{16}"
CARD_MARK = (
    "<!-- Written by coregate, which replaces this file on saving unless this line is removed. -->"
)


class Backbone(BaseModel, strict=True):
    """Which language model the weights belong to."""

    included: bool  # whether it is in the folder
    source: str  # where it first came from
    revision: str | None
    fingerprint: str
    # Of a frozen one from a folder: a digest of all its weights, and one of each small file.
    whole_fingerprint: str | None = None
    files: dict[str, str] = {}


class Manifest(BaseModel, strict=True):
    """The content of coregate.json, in every format so far."""

    format: int
    coregate: str = ""
    settings: dict[str, Any]
    registered: dict[str, int | str] = {}  # by kind, a version; from format 3 on, with a digest
    backbone: Backbone | None  # a simple classifier has none
    weights: str = Field(pattern=f"^{WEIGHTS}$")
    sha256: dict[str, str]
    history: list[dict[str, Any]]


def check_target(folder: Path) -> None:
    """Refuse a folder that cannot be written, or whose model this version must not replace."""
    check_writable(folder, "the model", "folder")
    if (folder / MANIFEST).exists():
        _read_manifest(folder)


def write(folder: Path, write_weights: Callable[[Path], None], **content: Any) -> None:
    """Write a model into `folder`, in place of any that is there. Other files are left alone."""
    check_target(folder)
    with try_lock(folder / ".saving.lock") as ours:
        if ours is False:  # each would delete the other's weights
            raise ValueError(f"Another model is being saved to {folder}. Save this one elsewhere.")
        _write(folder, write_weights, content)


def _write(folder: Path, write_weights: Callable[[Path], None], content: dict[str, Any]) -> None:
    weights = folder / f"weights-{uuid.uuid4().hex[:16]}"
    try:
        with needing_space(folder):
            weights.mkdir()
            write_weights(weights)
            for name in _files(weights):
                fsync(weights / name)
        digests = {name: sha256(weights / name) for name in _files(weights)}
        content |= {"format": FORMAT, "coregate": version("coregate"), "weights": weights.name}
        manifest = Manifest(**content, sha256=digests)
        text = json.dumps(manifest.model_dump(), indent=1, default=str) + "\n"
    except BaseException:
        shutil.rmtree(weights, ignore_errors=True)
        raise
    with replacing(folder / MANIFEST) as temporary:
        temporary.write_text(text, encoding="utf-8")
    for other in folder.iterdir():
        if other != weights and re.fullmatch(WEIGHTS, other.name):
            shutil.rmtree(other, ignore_errors=True)
    card = folder / "README.md"
    if not card.exists() or CARD_MARK.encode() in card.read_bytes():
        with replacing(card) as temporary:
            temporary.write_text(_card(manifest), encoding="utf-8")


def read(folder: Path) -> Manifest:
    """The manifest, once the files that it lists are known to be whole and to hold no code."""
    manifest = _read_manifest(folder)
    weights = folder / manifest.weights
    present = _files(weights)
    for name, expected in manifest.sha256.items():
        if name not in present or sha256(weights / name) != expected:
            state = "has changed" if name in present else "is missing"
            raise damaged(folder, f"{weights.name}/{name} {state}")
    if manifest.backbone and manifest.backbone.included:
        # Each of these could lead transformers to a pickled file.
        others = re.compile(r"backbone/(.*index\.json|adapter_.*|.*\.(bin|pt|pth|pkl|ckpt))")
        config = weights / "backbone" / "config.json"
        if (
            "backbone/model.safetensors" not in manifest.sha256
            or any(map(others.fullmatch, present))
            or (config.is_file() and "transformers_weights" in json.loads(config.read_bytes()))
        ):
            raise damaged(folder, "its backbone is not stored as safetensors alone")
    return manifest


def settings_of(folder: Path, manifest: Manifest, check_code: bool) -> Settings:
    """A prompt model's settings. A user's entries among them must be registered as they were."""
    earlier = {"tokenization": "separate"} if manifest.format == 1 else {}
    try:
        settings = Settings.from_json(manifest.settings | earlier)
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(folder, error) from error
    entries = registry.identities(settings, deep=manifest.format > 3)
    for kind, then in manifest.registered.items():
        name = getattr(settings, registry.KINDS.get(kind, "model"))
        number, _, code = str(then).partition("-")
        number_now, _, code_now = entries.get(kind, "").partition("-")
        if number_now != number:
            state = f"registered at version {number_now}" if number_now else "not registered"
            raise ValueError(
                f"The saved model {folder} needs the {kind} {name!r}, which is {state}. First run "
                f"the code that calls coregate.register({kind!r}, {name!r}, version={number})."
            )
        if code and check_code and code != code_now:
            raise ValueError(
                f"The code of the {kind} {name!r} has changed since {folder} was saved. Register "
                "the earlier code or, if this one computes the same, load with check_code=False."
            )
    return settings


def describe_backbone(backbone: Any, source: str, revision: str | None, included: bool) -> Backbone:
    """A hub model is pinned by its commit, and a folder by the digests of what it holds."""
    about = Backbone(
        included=included,
        source=public_name(source),
        revision=revision,
        fingerprint=fingerprint(backbone),
    )
    if not included and Path(source).is_dir():
        about.source = str(Path(source).resolve())
        about.whole_fingerprint = fingerprint(backbone, whole=True)
        about.files = {
            name: digest
            for name, digest in folder_digests(Path(source)).items()
            if name.endswith((".json", ".txt", ".model")) and name != MANIFEST
        }
    return about


def find_backbone(folder: Path, manifest: Manifest, moved_to: str | None) -> dict[str, Any]:
    """The `model` and `revision` to build a classifier with."""
    about = manifest.backbone
    assert about is not None
    if about.included and moved_to:
        raise ValueError(f"{folder} holds its own trained backbone, so it takes no other model.")
    if about.included:
        return {"model": str(folder / manifest.weights / "backbone")}
    if not moved_to and Path(about.source).is_dir():
        now = folder_digests(Path(about.source))
        changed = [name for name, then in about.files.items() if now.get(name) != then]
        if changed:
            raise ValueError(
                f"{', '.join(changed)} in {about.source} changed after {folder} was saved. "
                "Restore that folder or, to use it as it is now, name it with model=."
            )
    model = moved_to or about.source
    return {"model": model, "revision": about.revision if model == about.source else None}


def write_modules(weights: Path, modules: Mapping[str, nn.Module | None]) -> None:
    """Write the prompt and the gate, where they have weights."""
    for name, module in _with_weights(modules).items():
        # Each is copied, since safetensors refuses two names for one tensor.
        state = {key: x.to("cpu", copy=True).contiguous() for key, x in module.state_dict().items()}
        save_file(state, weights / f"{name}.safetensors")


def restore_modules(
    folder: Path, manifest: Manifest, modules: Mapping[str, nn.Module | None], backbone: Any
) -> None:
    """Load every stored weight into `modules`, once `backbone` is known to be the right one."""
    about, weights, wanted = manifest.backbone, folder / manifest.weights, _with_weights(modules)
    assert about is not None
    expected = about.whole_fingerprint or about.fingerprint
    if fingerprint(backbone, whole=bool(about.whole_fingerprint)) != expected:
        at = f" at revision {about.revision}" if about.revision else ""
        raise ValueError(
            f"{backbone.name_or_path!r} does not have the weights that {folder} was trained on, "
            f"which were those of {about.source!r}{at}."
        )
    unused = {path.stem for path in weights.glob("*.safetensors")} - wanted.keys()
    if unused:
        raise ValueError(
            f"The saved model {folder} holds the weights of a {min(unused)} that its settings do "
            "not build, so it would predict differently. Register that module, and put its name "
            f'into "settings" in {MANIFEST}.'
        )
    for name, module in wanted.items():
        try:
            module.load_state_dict(load_file(weights / f"{name}.safetensors"))
        except (RuntimeError, OSError, SafetensorError) as error:
            if name not in manifest.registered:
                raise damaged(folder, error) from error
            raise ValueError(
                f"The {name} that is registered as {manifest.settings[name]!r} is not the one "
                f"that {folder} was saved with: {error}"
            ) from error


def check_rebuildable(name: str, module: nn.Module | None, rebuilt: nn.Module | None) -> None:
    """Refuse a prompt or a gate that was swapped in by hand, since loading would not restore it."""

    def structure(module: nn.Module | None) -> tuple[str, dict[str, Any]]:
        tensors = {} if module is None else module.state_dict()
        return repr(module), {key: tensor.shape for key, tensor in tensors.items()}

    if structure(module) != structure(rebuilt):
        raise ValueError(
            f"Cannot save this model: its {name} ({type(module).__name__}) is not the one that its "
            f"settings build, so load could not restore it. Register it with "
            f'coregate.register("{name}", "mine"), build the classifier with {name}="mine", and '
            "copy the weights over with load_state_dict."
        )


def damaged(folder: Path, cause: object) -> ValueError:
    """The error for a folder that cannot be loaded."""
    return ValueError(
        f"The saved model {folder} is damaged ({cause}). Restore it from a copy, or move it away."
    )


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise ValueError(f"{folder} is no saved model: it has no {MANIFEST}.")
    return read_stored(folder / MANIFEST, "saved model", FORMAT, Manifest.model_validate)


def _with_weights(modules: Mapping[str, nn.Module | None]) -> dict[str, nn.Module]:
    return {name: m for name, m in modules.items() if m is not None and m.state_dict()}


def _files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _card(manifest: Manifest) -> str:
    """A model card with the settings and the labels, and none of the training texts."""
    header = ["library_name: coregate", "pipeline_tag: text-classification"]
    shown, columns = manifest.settings, manifest.settings.get("text_columns", [])
    if manifest.backbone:
        shown = Settings.from_json(shown).to_json(defaults=False)
        columns = Template.parse(shown["template"]).columns
        if manifest.backbone.revision:
            header.append(f"base_model: {json.dumps(manifest.backbone.source)}")
    lines = ["---", *header, "---", CARD_MARK, "", "# A text classifier made with coregate", ""]
    lines += ["    from coregate import PromptClassifier", ""]
    lines += [f"    PromptClassifier.load(folder).predict([{dict.fromkeys(columns, '...')}])", ""]
    for kind in manifest.registered:
        lines += [f"It needs a {kind} of its author's, which must be registered first.", ""]
    lines += ["## Settings", ""]
    lines += [f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in shown.items()]
    return "\n".join(lines) + "\n"
