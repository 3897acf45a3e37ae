"""Examples to sequences, and sequences to one row of tokens with no padding.

A sequence lists its tokens and their positions, and which tokens to score from where. Training and
prediction, in causal and in masked models, differ only in how they build it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from coregate.data.example import Example
from coregate.engine.attention import Layout
from coregate.models.losses import Criterion, Route

_BRANCH_TOKENS = 128  # in one block of attention, so that its cost is linear in the label phrases


@dataclass
class TokenSequence:
    """What the backbone reads as one context. An index counts its entries from 0."""

    causal: bool = True
    past: int = 0  # the number of cached keys that stand before it
    next_position: int = 0  # the position id that the next token takes
    route: Route = field(default_factory=Route)
    # A token id, or ~k for the prompt's k-th vector: a soft slot, or a prefix slot.
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Every later token sees branch 0. Any other branch is seen only by its own tokens.
    branches: list[int] = field(default_factory=list)
    # For each token of each answer: the index whose output predicts it, and its id.
    answers: list[list[tuple[int, int]]] = field(default_factory=list)
    examples: list[tuple[int, Example]] = field(default_factory=list)  # each with its first index
    starts: list[int] = field(default_factory=list)  # the same, counting an example's prefix

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, ids: Sequence[int], branch: int = 0) -> None:
        """Append `ids`. A side branch takes the next positions without using them up."""
        self.ids += ids
        self.positions += range(self.next_position, self.next_position + len(ids))
        self.branches += [branch] * len(ids)
        self.next_position += 0 if branch else len(ids)

    def add_example(self, example: Example, prefix_length: int = 0) -> None:
        """Append a prefix's slots, if there are any, and then the example."""
        self.starts.append(len(self))
        self.examples.append((len(self) + prefix_length, example))
        self.add([~slot for slot in range(prefix_length)] + example.ids)

    def add_answer(self, tokens: Sequence[int], after: int, branch: int = 0) -> None:
        """Score `tokens` as what follows index `after`. The last is predicted, and not read."""
        self.answers.append([(after, tokens[0]), *enumerate(tokens[1:], len(self))])
        self.add(tokens[:-1], branch)

    def detached(self) -> list[bool]:
        """For each entry, whether its example's copy of the prompt is detached on this route."""
        first, route = [*self.starts, len(self)][1], self.route
        return [not route.first_copy] * first + [not route.later_copies] * (len(self) - first)


def in_groups(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    """Neighbours, `size` at a time; the last group takes what is left."""
    return [examples[i : i + size] for i in range(0, len(examples), size)]


def within_budget(sequences: Iterable[TokenSequence], budget: int) -> Iterator[list[TokenSequence]]:
    """Group sequences, in order, into passes of at most `budget` tokens. None is ever split."""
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
    detached: Tensor | None  # (T,) whether a token's embedding is detached; None if none is
    slots: Tensor  # (S,) every copy of a prefix's slots, each by its number in the prefix
    slot_positions: Tensor  # (S,)
    layout: Layout
    examples: list[tuple[int, Example]]  # each with its first token's row
    read: Tensor  # (R,) the tokens whose next-token distribution is needed
    read_index: Tensor  # (A,) each answer token's row in `read`
    targets: Tensor  # (A,) its id
    answer_index: Tensor  # (A,) the answer that it belongs to
    answers: int
    sequences: Sequence[TokenSequence]


def weighted(criterion: Criterion, batch: Batch) -> Criterion:
    """`criterion`, with the loss of each answer's tokens multiplied by its example's weight."""
    weights = [example.weight for _, example in batch.examples]
    if set(weights) == {1}:
        return criterion
    by_token = torch.tensor(weights, device=batch.ids.device)[batch.answer_index]
    return lambda logits, targets: by_token * criterion(logits, targets)


class LossTerm(NamedTuple):
    """The sequences to run, and the function that computes their loss."""

    sequences: list[TokenSequence]
    loss: Callable[[Tensor, Batch, Tensor], Tensor]  # of hidden states, a batch and the prompt


def pads_attention(device: torch.device) -> bool:
    """A CPU gains nothing from one large call, and would pay for the padding."""
    return device.type != "cpu"


def collate(sequences: Sequence[TokenSequence], has_prefix: bool, device: torch.device) -> Batch:
    """Lay sequences end to end. Prefix slots are no tokens: they exist in attention alone.

    All of it is worked out on the CPU, so that a GPU gets a few finished tensors.
    """
    ids = torch.tensor([i for sequence in sequences for i in sequence.ids])  # (N,)
    positions = torch.tensor([p for sequence in sequences for p in sequence.positions])
    is_token = ids >= 0 if has_prefix else torch.ones_like(ids, dtype=torch.bool)
    token_row = is_token.cumsum(0) - 1

    scored: list[tuple[int, int, int]] = []
    examples: list[tuple[int, Example]] = []
    start = answer_count = 0
    for sequence in sequences:
        examples += [(start + index, example) for index, example in sequence.examples]
        for answer in sequence.answers:
            scored += [(start + index, target, answer_count) for index, target in answer]
            answer_count += 1
        start += len(sequence)
    indices, targets, answer_index = torch.tensor(scored).T
    read, read_index = token_row[indices].unique(return_inverse=True)

    detached = torch.tensor([flag for sequence in sequences for flag in sequence.detached()])
    own_row = torch.where(is_token, token_row, is_token.sum() + (~is_token).cumsum(0) - 1)
    layout = _layout(sequences, is_token, positions, 2 * own_row + (detached & ~is_token))
    if has_prefix:
        rows = token_row.tolist()
        examples = [(rows[index], example) for index, example in examples]
    return Batch(
        ids=ids[is_token].to(device),
        positions=positions[is_token].to(device),
        detached=detached[is_token].to(device) if detached.any() else None,
        slots=~ids[~is_token].to(device),
        slot_positions=positions[~is_token].to(device),
        layout=layout.padded(device) if pads_attention(device) else layout,
        examples=examples,
        read=read.to(device),
        read_index=read_index.to(device),
        targets=targets.to(device),
        answer_index=answer_index.to(device),
        answers=answer_count,
        sequences=sequences,
    )


def _layout(
    sequences: Sequence[TokenSequence], is_token: Tensor, positions: Tensor, key_rows: Tensor
) -> Layout:
    """Each block's keys: the cached ones, the earlier ones on branch 0, and its own."""
    lengths, causal = [len(sequence) for sequence in sequences], sequences[0].causal
    simple = (not s.past and s.route.earlier_examples and not any(s.branches) for s in sequences)
    if is_token.all() and all(simple):
        return Layout(lengths, lengths, None, [None] * len(lengths), causal, positions, positions)

    sources, masks, key_positions = [], [], []
    parts = (x.split(lengths) for x in (is_token, positions, key_rows))
    for s, tokens, own_positions, rows in zip(sequences, *parts, strict=True):
        past, branches = torch.arange(s.past), torch.tensor(s.branches)
        trunk = (branches == 0).nonzero()[:, 0]
        for start, end in pairwise([*_block_starts(s), len(s)]):
            earlier = trunk[trunk < start]
            # The odd row of each pair is the key without a gradient.
            earlier_rows = rows[earlier] | int(not s.route.earlier_examples)
            sources.append(torch.cat([past, s.past + earlier_rows, s.past + rows[start:end]]))
            key_positions.append(
                torch.cat([past, own_positions[earlier], own_positions[start:end]])
            )
            own = branches[start:end]
            sees = ((own == 0) | (own == own[:, None])).tril()
            mask = torch.cat([sees.new_ones(len(own), s.past + len(earlier)), sees], 1)
            masks.append(mask[tokens[start:end]])
    sizes = [len(mask) for mask in masks], [len(keys) for keys in sources]
    where = positions[is_token], torch.cat(key_positions)
    return Layout(*sizes, torch.cat(sources), [*masks], causal, *where)


def _block_starts(sequence: TokenSequence) -> list[int]:
    """A block is a sequence, some of its label phrases, or an example whose context is detached."""
    if not sequence.route.earlier_examples:
        return sequence.starts
    starts = [0]
    for index, (before, branch) in enumerate(pairwise(sequence.branches), 1):
        if before and branch not in (0, before) and index - starts[-1] >= _BRANCH_TOKENS:
            starts.append(index)
    return starts
