"""Sequences laid end to end, as one row of tokens with no padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from coregate.classifier.engine.attention import Layout
from coregate.models.losses import Criterion
from coregate.models.sequence import Example, TokenSequence

_BRANCH_TOKENS = 128  # in one block of attention, so that its cost is linear in the label phrases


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


class Output(Protocol):
    """What a pass gives at the R tokens that are read, on the packed path and on the plain one."""

    def logits(self, rows: slice = slice(None)) -> Tensor:
        """Over the whole vocabulary: (rows, V)."""

    def logits_of(self, tokens: list[int], vectors: Tensor | None = None) -> Tensor:
        """Of these tokens alone: (R, tokens). `vectors` replace their rows of the output layer."""


class LossTerm(NamedTuple):
    """The sequences to run, and the function that computes their loss."""

    sequences: list[TokenSequence]
    loss: Callable[[Output, Batch, Tensor], Tensor]  # of a pass, its batch and the prompt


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
    depths = torch.tensor([depth for sequence in sequences for depth in sequence.depths])
    layout = _layout(sequences, is_token, depths, 2 * own_row + (detached & ~is_token))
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
    simple = (not (s.past or _examples_differ(s) or any(s.branches)) for s in sequences)
    if is_token.all() and all(simple):
        return Layout(lengths, lengths, None, [None] * len(lengths), causal, positions, positions)

    sources, masks, key_positions = [], [], []
    parts = (x.split(lengths) for x in (is_token, positions, key_rows))
    for s, tokens, own_positions, rows in zip(sequences, *parts, strict=True):
        past, branches = torch.arange(s.past), torch.tensor(s.branches)
        trunk = (branches == 0).nonzero()[:, 0]
        sees = {start: placed.sees for start, placed in zip(s.starts, s.placements, strict=True)}
        for start, end in pairwise([*_block_starts(s), len(s)]):
            earlier = trunk[trunk < start][sees.get(start, slice(None))]
            # The odd row of each pair is the key without a gradient.
            earlier_rows = rows[earlier] | int(not s.route.earlier_examples)
            sources.append(torch.cat([past, s.past + earlier_rows, s.past + rows[start:end]]))
            key_positions.append(
                torch.cat([past, own_positions[earlier], own_positions[start:end]])
            )
            own = branches[start:end]
            among_own = ((own == 0) | (own == own[:, None])).tril()
            mask = torch.cat([among_own.new_ones(len(own), s.past + len(earlier)), among_own], 1)
            masks.append(mask[tokens[start:end]])
    return Layout(
        lengths=[len(mask) for mask in masks],
        key_lengths=[len(keys) for keys in sources],
        sources=torch.cat(sources),
        masks=list(masks),
        causal=causal,
        positions=positions[is_token],
        key_positions=torch.cat(key_positions),
    )


def _examples_differ(sequence: TokenSequence) -> bool:
    """Whether later examples need keys of their own: fewer than all, or detached ones."""
    restricted = any(placed.sees != slice(None) for placed in sequence.placements)
    return restricted or not sequence.route.earlier_examples


def _block_starts(sequence: TokenSequence) -> list[int]:
    """A block is a sequence, some of its label phrases, or an example with keys of its own."""
    if _examples_differ(sequence):
        return sequence.starts
    starts = [0]
    for index, (before, branch) in enumerate(pairwise(sequence.branches), 1):
        if before and branch not in (0, before) and index - starts[-1] >= _BRANCH_TOKENS:
            starts.append(index)
    return starts
