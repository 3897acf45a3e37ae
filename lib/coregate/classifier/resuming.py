"""Which checkpoint belongs to a run of `PromptClassifier.fit`."""

from collections.abc import Sequence
from typing import Any

from coregate.classifier import registry
from coregate.classifier.checkpoint import run_key
from coregate.classifier.engine.loading import fingerprint
from coregate.classifier.settings import Settings
from coregate.models.sequence import Example


def checkpoint_key(
    model: Any,
    settings: Settings,
    train: Sequence[Example],
    dev: Sequence[Example],
    batches: list[list[int]],
) -> str:
    """A digest of all that decides a run. Stored checkpoints are found by it, so it must hold."""
    tokens = [[example.ids, example.label] for example in (*train, *dev)]
    run: list[Any] = [
        settings.to_json(defaults=False),
        fingerprint(model.backbone),
        tokens,
        batches,
    ]
    entries = registry.identities(settings)
    if entries:
        run.append(entries)
    weights = [example.weight for example in train]
    if set(weights) != {1}:
        run.append(weights)
    usual = {"prompt": True, "gate": settings.trains_gate, "backbone": settings.train_backbone}
    by_hand = [
        f"{part}.{name}"
        for part in usual
        if getattr(model, part) is not None
        for name, weight in getattr(model, part).named_parameters()
        if weight.requires_grad != usual[part]
    ]
    if by_hand:
        run.append({"frozen or thawed": by_hand})
    return run_key(run, model.added_parameters())
