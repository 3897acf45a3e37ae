"""A trained classifier as one folder of JSON and safetensors. docs/models.md has the format.

Each save writes its weights into a subfolder of a new name, and then replaces the manifest that
points to it. That one rename is the whole change, so the folder always holds one complete model.
"""

import json
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from coregate import registry
from coregate.export import card
from coregate.files import check_writable, folder_digests, fsync, needing_space, replacing, sha256
from coregate.models.backbone import fingerprint
from coregate.quiet import quiet_loading
from coregate.settings import Settings

FORMAT = 2
MANIFEST = "coregate.json"
_WEIGHTS = re.compile("weights-[0-9a-f]{16}")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OSError)


@dataclass(frozen=True)
class SavedModel:
    """A folder whose manifest has been read, and whose files have been verified."""

    folder: Path
    weights: Path
    settings: Settings
    history: list[dict[str, Any]]
    included: bool  # whether it holds a trained backbone
    source: str  # where the backbone first came from
    revision: str | None
    fingerprint: str
    # Of a frozen backbone from a folder: a digest of all its weights, and one of each small file.
    whole_fingerprint: str | None = None
    files: Mapping[str, str] | None = None

    def backbone_arguments(self, moved_to: str | None) -> dict[str, Any]:
        """The `model` and `revision` to build a classifier with."""
        if self.included and moved_to:
            raise ValueError(
                f"{self.folder} holds its own trained backbone, so it takes no other model."
            )
        if self.files and not moved_to and Path(self.source).is_dir():
            now = folder_digests(Path(self.source))
            if changed := [name for name, then in self.files.items() if now.get(name) != then]:
                raise ValueError(
                    f"{', '.join(changed)} in {self.source} changed after {self.folder} was saved. "
                    "Restore that folder or, to use it as it is now, name it with model=."
                )
        model = str(self.weights / "backbone") if self.included else moved_to or self.source
        return {"model": model, "revision": self.revision if model == self.source else None}

    def restore(self, modules: Mapping[str, nn.Module | None], backbone: Any) -> None:
        """Load every stored weight into `modules`, once `backbone` is known to be the right one."""
        expected = self.whole_fingerprint or self.fingerprint
        if fingerprint(backbone, whole=bool(self.whole_fingerprint)) != expected:
            raise ValueError(
                f"{backbone.name_or_path!r} does not have the weights that {self.folder} was "
                f"trained on, which were those of {self.source!r}"
                + (f" at revision {self.revision}." if self.revision else ".")
            )
        wanted = _with_weights(modules)
        if unused := {path.stem for path in self.weights.glob("*.safetensors")} - wanted.keys():
            raise ValueError(
                f"The saved model {self.folder} holds the weights of a {min(unused)} that its "
                "settings do not build, so it would predict differently. Register that module, "
                f'and put its name into "settings" in {MANIFEST}.'
            )
        for name, module in wanted.items():
            try:
                module.load_state_dict(load_file(self.weights / f"{name}.safetensors"))
            except (RuntimeError, OSError, SafetensorError) as error:
                if name not in registry.versions(self.settings):
                    raise _damaged(self.folder, error) from error
                raise ValueError(
                    f"The {name} that is registered as {getattr(self.settings, name)!r} is not the "
                    f"one that {self.folder} was saved with: {error}"
                ) from error


def check_target(folder: Path) -> None:
    """Refuse a folder that cannot be written, or whose model this version must not replace."""
    check_writable(folder, "the model", "folder")
    if (folder / MANIFEST).exists():
        _read_manifest(folder)


def write(
    folder: Path,
    settings: Settings,
    registered: Mapping[str, int],
    modules: Mapping[str, nn.Module | None],
    backbone: Any,
    tokenizer: Any,
    revision: str | None,
    history: list[dict[str, Any]],
) -> None:
    """Write a model into `folder`, in place of any that is there. Other files are left alone."""
    if odd := [x for x in settings.label_words if not isinstance(x, str | int | float)]:
        raise ValueError(f"A saved model's labels must be texts or numbers, not {odd[0]!r}.")
    check_target(folder)
    weights = folder / f"weights-{uuid.uuid4().hex[:16]}"
    source = Path(settings.model)
    try:
        trained = settings.train_backbone or any(p.requires_grad for p in backbone.parameters())
        with needing_space(folder):
            _write_weights(weights, modules, [backbone, tokenizer] if trained else [])
        manifest = {
            "format": FORMAT,
            "coregate": version("coregate"),
            "settings": settings.to_json(),
            "registered": registered,
            "backbone": {
                "included": (weights / "backbone").exists(),
                "source": str(source.resolve()) if source.is_dir() else settings.model,
                "revision": revision,
                "fingerprint": fingerprint(backbone),
                **(_folder_state(source, backbone) if source.is_dir() and not trained else {}),
            },
            "weights": weights.name,
            "sha256": {name: sha256(weights / name) for name in _files(weights)},
            "history": history,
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
    card.write(folder, settings, trained, registered)


def read(folder: Path) -> SavedModel:
    """What `write` wrote. No code is loaded: a user's gate or prompt must be registered first."""
    manifest = _read_manifest(folder)
    try:
        if manifest["format"] == 1:  # its template's pieces were tokenized one by one
            manifest["settings"]["tokenization"] = "separate"
        recorded = Settings.as_recorded(manifest["settings"])
        registered, history = dict(manifest.get("registered", {})), list(manifest["history"])
        names = {kind: getattr(recorded, registry.KINDS[kind][0]) for kind in registered}
        origin = [
            manifest["backbone"][k] for k in ("included", "source", "revision", "fingerprint")
        ]
        origin += [manifest["backbone"].get(key) for key in ("whole_fingerprint", "files")]
        weights = _verified_weights(folder, manifest)
    except _MALFORMED as error:
        raise _damaged(folder, error) from error

    for kind, name in names.items():
        entry = registry.user_entries().get((kind, name))
        if entry is None or entry.version != registered[kind]:
            found = f"registered at version {entry.version}" if entry else "not registered"
            raise ValueError(
                f"The saved model {folder} needs the {kind} {name!r}, which is {found}. First run "
                f"the code that calls coregate.register({kind!r}, {name!r}, "
                f"version={registered[kind]})."
            )
    try:
        return SavedModel(
            folder, weights, Settings.from_json(manifest["settings"]), history, *origin
        )
    except _MALFORMED as error:
        raise _damaged(folder, error) from error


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


def _folder_state(source: Path, backbone: Any) -> dict[str, Any]:
    """A hub model is pinned by its commit. A folder can change under its name, in any file."""
    read_by_transformers = (".json", ".txt", ".model")
    files = {
        name: digest
        for name, digest in folder_digests(source).items()
        if name.endswith(read_by_transformers) and name != MANIFEST
    }
    return {"whole_fingerprint": fingerprint(backbone, whole=True), "files": files}


def _with_weights(modules: Mapping[str, nn.Module | None]) -> dict[str, nn.Module]:
    return {name: m for name, m in modules.items() if m is not None and m.state_dict()}


def _write_weights(
    weights: Path, modules: Mapping[str, nn.Module | None], pretrained: list[Any]
) -> None:
    weights.mkdir()
    for name, module in _with_weights(modules).items():
        # Each is copied, since safetensors refuses two names for one tensor.
        tensors = {
            key: x.to("cpu", copy=True).contiguous() for key, x in module.state_dict().items()
        }
        save_file(tensors, weights / f"{name}.safetensors")
    with quiet_loading():
        for part in pretrained:
            part.save_pretrained(weights / "backbone")
    for name in _files(weights):
        fsync(weights / name)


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
