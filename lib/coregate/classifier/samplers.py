"""The batches that a sampler makes of a classifier's rows, and the embeddings that it may read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from coregate.classifier.registry import lookup
from coregate.data.rows import Row, texts
from coregate.utils.progress import quiet_loading

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """What a sampler may know of the rows. `len` gives their number."""

    labels: np.ndarray  # each row's class index
    texts: Sequence[str]  # each row's fields, joined by spaces
    embed: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def embeddings(self) -> np.ndarray:
        """One unit vector for each row, computed when a sampler first asks for them."""
        return self.embed()


def batches(
    rows: TrainingRows, batch_size: int, steps: int, seed: int, sampling: str = "standard"
) -> Iterator[list[int]]:
    """Yield `steps` batches of row numbers, from as many of the sampler's epochs as that takes.

    Neighbours in a batch share a sequence.
    """
    sampler, rng = lookup("sampler", sampling), np.random.default_rng(seed)

    def endless() -> Iterator[list[int]]:
        while True:
            batch = None
            for batch in sampler(rows, batch_size, rng):
                yield _checked(batch, len(rows), sampling)
            if batch is None:
                raise ValueError(f"The sampler {sampling!r} gave an epoch without any batch.")

    return islice(endless(), steps)


def joined(rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    """Each row's fields, joined by spaces."""
    return [" ".join(parts) for parts in zip(*(texts(rows, c) for c in columns), strict=True)]


def embed(texts: Sequence[str], model: str, device: str, progress: bool = False) -> np.ndarray:
    """One unit vector for each text, from a sentence-transformers model."""
    encoder = sentence_encoder(model, device)
    if not can_read(encoder.tokenizer, texts):
        raise ValueError(
            f"The similarity model {model!r} cannot read these texts. Give a multilingual one, "
            f"such as similarity_model={MULTILINGUAL!r}."
        )
    return encoder.encode(list(texts), normalize_embeddings=True, show_progress_bar=progress)


def can_read(tokenizer: Any, texts: Sequence[str]) -> bool:
    """Whether a tokenizer knows the words of these texts."""
    sample = [text[:1000] for text in texts[:: len(texts) // 200 + 1]]
    tokens = [token.removeprefix("##") for text in sample for token in tokenizer.tokenize(text)]
    unread = tokens.count(tokenizer.unk_token)
    if len(tokenizer) < 50_000:  # a vocabulary for one language has others' letters, but no words
        unread += sum(len(x) == 1 and x.isalpha() and not x.isascii() for x in tokens)
    return 5 * unread <= len(tokens)


def sentence_encoder(model: str, device: str) -> Any:
    """A sentence-transformers model."""
    from sentence_transformers import SentenceTransformer  # slow to import, and rarely needed

    try:
        with quiet_loading():
            return SentenceTransformer(model, device=device)
    except OSError as error:
        raise ValueError(
            f"Cannot load the sentence encoder {model!r}; check its name or folder. {error}"
        ) from error


def _checked(batch: Sequence[int], rows: int, sampling: str) -> list[int]:
    numbers = np.asarray(batch)
    whole_numbers = numbers.ndim == 1 and numbers.size and numbers.dtype.kind in "iu"
    if not (whole_numbers and numbers.min() >= 0 and numbers.max() < rows):
        raise ValueError(
            f"The sampler {sampling!r} must yield lists of row numbers from 0 to {rows - 1}, "
            f"not {batch!r}."
        )
    return numbers.tolist()
