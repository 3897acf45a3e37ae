"""The order in which training sees its examples, and so which of them share a sequence.

CoRe Section 5.5 draws half a batch at random, then gives each of those anchors a partner from the
epoch's unseen examples: the most or least similar, or one from the most or least similar tenth.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np

from coregate.data.rows import Row, texts
from coregate.quiet import quiet_loading

# The sign that ranks the wanted partners first, and the percentage of them to draw from.
_PARTNERS = {"max": (-1, 0), "max_10pct": (-1, 10), "min_10pct": (1, 10), "min": (1, 0)}
SAMPLINGS = ("max", "max_10pct", "standard", "min_10pct", "min")


def batches(
    rows: int,
    batch_size: int,
    steps: int,
    seed: int,
    sampling: str = "standard",
    embeddings: np.ndarray | None = None,
) -> Iterator[list[int]]:
    """Yield `steps` batches of row numbers. Every row appears once in each epoch.

    Neighbours in a batch share a sequence. The standard order does not depend on the sequence size,
    so a baseline and its CoRe run see the same batches. The other samplings need `embeddings`, one
    unit vector per row.
    """
    rng = np.random.default_rng(seed)

    def epoch() -> Iterator[list[int]]:
        order = rng.permutation(rows)
        if sampling == "standard":
            return (order[i : i + batch_size].tolist() for i in range(0, rows, batch_size))
        if embeddings is None:
            raise ValueError(f"sampling={sampling!r} needs the rows' embeddings.")
        return _paired_epoch(order, batch_size, embeddings, sampling, rng)

    return islice((batch for _ in count() for batch in epoch()), steps)


def _paired_epoch(
    unseen: np.ndarray,
    batch_size: int,
    embeddings: np.ndarray,
    sampling: str,
    rng: np.random.Generator,
) -> Iterator[list[int]]:
    sign, percent = _PARTNERS[sampling]
    while len(unseen):
        size = min(batch_size, len(unseen))
        anchors, unseen = np.split(unseen, [(size + 1) // 2])
        similarities = embeddings[anchors] @ embeddings.T  # (batch / 2, rows), never rows by rows
        batch = []
        for anchor, similarity in zip(anchors, similarities, strict=True):
            batch.append(int(anchor))
            if len(batch) < size:  # in a batch of odd size the last anchor stays alone
                pool = max(1, -(-len(unseen) * percent // 100))
                rank = rng.integers(pool)
                chosen = np.argpartition(sign * similarity[unseen], rank)[rank]
                batch.append(int(unseen[chosen]))
                unseen = np.delete(unseen, chosen)
        yield batch


def embed(rows: Sequence[Row], columns: Sequence[str], model: str, device: str) -> np.ndarray:
    """One unit vector per row: the sentence embedding of its fields, joined by spaces."""
    from sentence_transformers import SentenceTransformer  # slow to import, and rarely needed

    joined = [" ".join(parts) for parts in zip(*(texts(rows, c) for c in columns), strict=True)]
    try:
        with quiet_loading():
            encoder = SentenceTransformer(model, device=device)
    except OSError as error:
        raise ValueError(
            f"Cannot load the similarity model {model!r}; check its name or folder. {error}"
        ) from error
    return np.asarray(encoder.encode(joined, normalize_embeddings=True, show_progress_bar=False))
