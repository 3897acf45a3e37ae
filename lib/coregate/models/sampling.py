"""CoRe Section 5.5: partners that are chosen by how similar they are.

Half a batch is drawn at random. Each of those anchors then gets a partner from the rows that the
epoch has not used: the most or the least similar, or one from the most or the least similar tenth.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# The sign that ranks the wanted partners first, and the percentage of them to draw from.
PARTNERS = {"max": (-1, 0), "max_10pct": (-1, 10), "min_10pct": (1, 10), "min": (1, 0)}
_ANCHORS_AT_ONCE = 64


class SimilaritySampler(torch.utils.data.Sampler[int]):
    """Every row number once, in an order in which neighbours are partners.

    `embeddings` is any (rows, D) array, whose rows are compared by their cosine. `set_epoch` gives
    new pairs, which depend only on the seed and the epoch.
    """

    def __init__(
        self, embeddings: Any, batch_size: int = 8, partner: str = "max", seed: int = 0
    ) -> None:
        if partner not in PARTNERS:
            raise ValueError(f"partner must be one of {list(PARTNERS)}, not {partner!r}.")
        if not isinstance(batch_size, int | np.integer) or batch_size < 2:
            raise ValueError(f"batch_size must be a whole number from 2 on, not {batch_size!r}.")
        if isinstance(embeddings, torch.Tensor):
            embeddings = embeddings.detach().cpu().float().numpy()
        vectors = np.asarray(embeddings, np.float32)
        if vectors.ndim != 2 or not np.isfinite(vectors).all():
            raise ValueError(f"embeddings must be finite, and (rows, D), not {vectors.shape}.")
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        lengths[np.isclose(lengths, 1) | (lengths == 0)] = 1  # so that rounding changes no rank
        self.embeddings, self.batch_size, self.partner = vectors / lengths, batch_size, partner
        self.epoch = 0
        self._generators = [np.random.default_rng(seed)]  # as at the start of each epoch so far

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose pairs the next iteration gives."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.embeddings)

    def __iter__(self) -> Iterator[int]:
        for earlier in range(len(self._generators) - 1, self.epoch):  # as after a resume
            self._draw(earlier)
        return iter(self._draw(self.epoch))

    def _draw(self, epoch: int) -> list[int]:
        rng = copy.deepcopy(self._generators[epoch])
        batches = list(similar_pairs(self.embeddings, self.batch_size, rng, self.partner))
        if len(self._generators) == epoch + 1:
            self._generators.append(rng)
        return [row for batch in batches for row in batch]


def similar_pairs(
    embeddings: np.ndarray, batch_size: int, rng: np.random.Generator, partner: str
) -> Iterator[list[int]]:
    """One epoch's batches, in which each anchor is followed by its partner. Rows have length 1."""
    sign, percent = PARTNERS[partner]
    unseen = rng.permutation(len(embeddings))
    ranks: dict[int, np.ndarray] = {}  # by anchor: each row's cosine, the wanted ones lowest
    while len(unseen):
        size = min(batch_size, len(unseen))
        anchors = unseen[: math.ceil(size / 2)].tolist()
        if not ranks.keys() >= set(anchors):
            # One large product for the next anchors is far faster than one for each batch.
            upcoming = unseen[: max(size, _ANCHORS_AT_ONCE)]
            cosines = sign * embeddings[upcoming] @ embeddings.T
            ranks = dict(zip(upcoming.tolist(), cosines, strict=True))
        unseen, batch = unseen[len(anchors) :], []
        for anchor in anchors:
            batch.append(anchor)
            if len(batch) < size:  # in a batch of odd size the last anchor stays alone
                rank = rng.integers(max(1, math.ceil(len(unseen) * percent / 100)))
                chosen = np.argpartition(ranks[anchor].take(unseen), rank)[rank]
                batch.append(int(unseen[chosen]))
                unseen = np.delete(unseen, chosen)
        yield batch
