"""Examples to sequences, and sequences to one row of tokens with no padding.

A sequence lists what stands at each place, and which tokens to score from where. Training and
prediction differ only in how they build it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from coregate.models.attention import Layout


@dataclass(frozen=True)
class Example:
    """One row, up to its answer."""

    ids: list[int]  # soft slot k is stored as ~k, which is negative
    label: int | None  # the class index, where the row is used for training
    truncated: bool


@dataclass
class TokenSequence:
    """What the backbone reads as one context."""

    # A token id, or ~k for the prompt's k-th vector: a soft slot, or a prefix slot.
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Branch 0 is seen by all later places, any other only from within itself.
    branches: list[int] = field(default_factory=list)
    # One entry per answer: the (place to read from, token to score) of each of its tokens.
    answers: list[list[tuple[int, int]]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, ids: Sequence[int], position: int, branch: int = 0) -> None:
        """Append `ids`, numbering their positions from `position`."""
        self.ids += ids
        self.positions += range(position, position + len(ids))
        self.branches += [branch] * len(ids)


def training_sequence(
    examples: Sequence[Example], answers: Sequence[list[int]], prefix_length: int
) -> TokenSequence:
    """CoRe Section 3: prompt, example and label word, then the same again for each example."""
    sequence = TokenSequence()
    for number, example in enumerate(examples, 1):
        assert example.label is not None
        answer = answers[example.label]
        sequence.add(_with_prefix(example, prefix_length), len(sequence))
        sequence.answers.append(list(enumerate(answer, len(sequence) - 1)))
        # The sequence's very last token is scored, but nothing reads it.
        sequence.add(answer if number < len(examples) else answer[:-1], len(sequence))
    return sequence


def scoring_sequence(
    example: Example, answers: Sequence[list[int]], prefix_length: int
) -> TokenSequence:
    """One example, then every label word on a branch of its own, so the example is read once."""
    sequence = TokenSequence()
    sequence.add(_with_prefix(example, prefix_length), 0)
    end = len(sequence)
    for branch, answer in enumerate(answers, 1):
        later = enumerate(answer[1:], len(sequence))
        sequence.answers.append([(end - 1, answer[0]), *later])
        sequence.add(answer[:-1], end, branch)
    return sequence


def _with_prefix(example: Example, prefix_length: int) -> list[int]:
    return [~slot for slot in range(prefix_length)] + example.ids


def within_budget(sequences: Iterable[TokenSequence], budget: int) -> Iterator[list[TokenSequence]]:
    """Group sequences, in order, into passes of at most `budget` places. None is ever split."""
    group: list[TokenSequence] = []
    size = 0
    for sequence in sequences:
        if group and size + len(sequence) > budget:
            yield group
            group, size = [], 0
        group.append(sequence)
        size += len(sequence)
    if group:
        yield group


@dataclass(frozen=True)
class Batch:
    """The tensors of one forward pass: T tokens, of which R are read, to score A answer tokens."""

    ids: Tensor  # (T,)
    positions: Tensor  # (T,)
    layout: Layout
    read: Tensor  # (R,) the tokens whose next-token distribution is needed
    read_index: Tensor  # (A,) each answer token's row in `read`
    targets: Tensor  # (A,) its id
    owners: Tensor  # (A,) the answer that it belongs to
    answers: int


def collate(sequences: Sequence[TokenSequence], has_prefix: bool, device: torch.device) -> Batch:
    """Lay sequences end to end. Prefix slots are no tokens: they exist in attention alone."""
    tensor = partial(torch.tensor, device=device)
    ids = tensor([i for sequence in sequences for i in sequence.ids])  # (N,)
    positions = tensor([p for sequence in sequences for p in sequence.positions])
    is_token = ids >= 0 if has_prefix else torch.ones_like(ids, dtype=torch.bool)
    token_row = is_token.cumsum(0) - 1

    scored: list[tuple[int, int, int]] = []
    start = owner = 0
    for sequence in sequences:
        for answer in sequence.answers:
            scored += [(start + place, target, owner) for place, target in answer]
            owner += 1
        start += len(sequence)
    places, targets, owners = tensor(scored).T
    read, read_index = token_row[places].unique(return_inverse=True)

    layout = Layout(
        lengths=[len(sequence) for sequence in sequences],
        masks=[_mask(tensor(s.branches)) if any(s.branches) else None for s in sequences],
        sources=torch.where(is_token, token_row, is_token.sum() + ~ids),
        token_places=is_token.nonzero()[:, 0],
    )
    return Batch(
        ids[is_token], positions[is_token], layout, read, read_index, targets, owners, owner
    )


def _mask(branches: Tensor) -> Tensor:
    return ((branches == 0) | (branches == branches[:, None])).tril()  # (query, key)
