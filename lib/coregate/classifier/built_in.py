"""The names by which settings choose among the papers' parts and our controls."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from coregate.models import contexts, losses, prompts, sampling
from coregate.models.gate import InstanceGate


class ConstantGate(nn.Module):
    """A control that reads nothing: 0.5 everywhere, which is about where an untrained gate lies."""

    def forward(self, examples: Sequence[Tensor]) -> Tensor:
        return examples[0].new_full((len(examples), examples[0].shape[1]), 0.5)


def shuffled(rows: Any, batch_size: int, rng: np.random.Generator) -> Iterable[np.ndarray]:
    """One epoch in a random order. A baseline and its CoRe run get the same batches from it."""
    return np.split(rng.permutation(len(rows)), range(batch_size, len(rows), batch_size))


def by_similarity(rows: Any, batch_size: int, rng: np.random.Generator, partner: str) -> Any:
    """One epoch of pairs, by the rows' sentence embeddings."""
    return sampling.similar_pairs(rows.embeddings, batch_size, rng, partner)


ENTRIES: dict[str, dict[str, Callable[..., Any]]] = {
    # Each takes the model's width and, if it names them, the prompt's `slots`.
    "gate": {
        "none": lambda width: None,
        "trained": lambda width: InstanceGate(width),
        "frozen": lambda width: InstanceGate(width).requires_grad_(False),
        "constant": lambda width: ConstantGate(),
        "per-token": lambda width, slots: InstanceGate(width, slots=slots),
        "no-cnn": lambda width: InstanceGate(width, cnn=False),
        "no-sigmoid": lambda width: InstanceGate(width, sigmoid=False),
        "no-dense": lambda width: InstanceGate(width, dense=False),
        "standardized": lambda width: InstanceGate(width, standardize=True),
        "standardized-no-cnn": lambda width: InstanceGate(width, standardize=True, cnn=False),
        "standardized-no-sigmoid": lambda width: InstanceGate(
            width, standardize=True, sigmoid=False
        ),
        "standardized-no-dense": lambda width: InstanceGate(width, standardize=True, dense=False),
    },
    "prompt": {
        "softprompt": prompts.Softprompt,
        "p-tuning": prompts.PTuning,
        "prefix": prompts.Prefix,
        "dart": prompts.CopiedWords,
        "none": prompts.NoPrompt,
    },
    "sampler": {
        "standard": shuffled,
        **{name: partial(by_similarity, partner=name) for name in sampling.PARTNERS},
    },
    "loss": {"cross-entropy": losses.cross_entropy},
    "context": {
        "full": contexts.full,
        "random-labels": contexts.random_labels,
        "first-token": contexts.first_token,
        "none": contexts.isolated,
        "restarted": contexts.restarted,
    },
}
