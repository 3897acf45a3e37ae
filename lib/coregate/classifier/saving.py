"""Saving a `PromptClassifier` and building it again. folder.py has the files' format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from coregate.classifier import folder as saved
from coregate.classifier.building import build_modules
from coregate.classifier.engine.loading import fingerprint
from coregate.utils.devices import fastest_precision, resolve_device
from coregate.utils.files import find, without_paths
from coregate.utils.progress import quiet_loading


class Origin:
    """A backbone as it was loaded, so that saving can tell whether its name still stands for it."""

    def __init__(self, backbone: Any) -> None:
        self.layers, self.fingerprint = set(backbone.state_dict()), fingerprint(backbone)
        self.was_trained = False

    def differs_from(self, backbone: Any) -> bool:
        """Whether `backbone` may be another than its name would load."""
        if self.was_trained or any(weight.requires_grad for weight in backbone.parameters()):
            return True
        return (
            set(backbone.state_dict()) != self.layers or fingerprint(backbone) != self.fingerprint
        )


def save(model: Any, path: Path) -> None:
    """Write `model` to a folder, unless `load` could not build it again."""
    settings, modules = model.settings, {"prompt": model.prompt, "gate": model.gate}
    for label in model.labels:
        if not isinstance(label, str | int | float):
            raise ValueError(f"A saved model's labels must be texts or numbers, not {label!r}.")
    for name, rebuilt in zip(modules, build_modules(model.encoder, model.backbone), strict=True):
        saved.check_rebuildable(name, modules[name], rebuilt)
    if set(model.backbone.state_dict()) != model.origin.layers:
        raise ValueError(
            "Cannot save this model: layers were added to its backbone or removed, as LoRA "
            "does, so load could not build it. Merge them first, with PEFT's merge_and_unload."
        )
    # Saving deletes the folder's earlier weights, which may be where this backbone came from.
    lies_within = Path(settings.model).resolve().parent.parent == path.resolve()
    came_from_here = lies_within and "weights-" in settings.model
    included = came_from_here or model.origin.differs_from(model.backbone)

    def write_weights(weights: Path) -> None:
        saved.write_modules(weights, modules)
        if included:
            with quiet_loading():
                model.backbone.save_pretrained(weights / "backbone", max_shard_size="1000GB")
                model.tokenizer.save_pretrained(weights / "backbone")

    backbone = saved.describe_backbone(model.backbone, settings.model, model.revision, included)
    content = {"settings": without_paths(settings.to_json()), "registered": model.entries}
    saved.write(path, write_weights, **content, backbone=backbone, history=model.history)


def load(build: Any, folder: Any, moved_to: Any, check_code: bool, options: dict[str, Any]) -> Any:
    """The model in `folder`. `build` is `PromptClassifier`, and `options` are arguments of it."""
    path, device = find(folder), resolve_device(options.get("device") or "auto")
    manifest = saved.read(path)
    if manifest.backbone is None:
        from coregate.own_data.simple import SimpleClassifier

        return SimpleClassifier.load(path, str(device))
    settings, included = saved.settings_of(path, manifest, check_code), manifest.backbone.included
    if manifest.format < 4 and settings.precision == "auto":  # which then meant the fastest
        settings = replace(settings, precision=fastest_precision(device))
    arguments = vars(settings) | {name: x for name, x in options.items() if x is not None}
    arguments |= saved.find_backbone(path, manifest, os.fspath(moved_to) if moved_to else None)
    if included:  # it loads as one to be trained, which keeps all its weights in fp32
        arguments |= {"train_backbone": True, "objective": "core"}
    try:
        model = build(**arguments)
    except ValueError as error:
        hint = "" if included else " If its backbone has moved, give the new place as model=."
        raise ValueError(f"Cannot load the saved model {folder}.{hint} {error}") from error
    modules = {"prompt": model.prompt, "gate": model.gate}
    saved.restore_modules(path, manifest, modules, model.backbone)
    if included:
        model.settings = replace(settings, precision=model.settings.precision)
        model.backbone.requires_grad_(settings.train_backbone)
        model.revision, model.origin.was_trained = manifest.backbone.revision, True
    model.history = manifest.history
    return model
