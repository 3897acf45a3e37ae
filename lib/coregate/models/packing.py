"""Examples to sequences, and sequences to one row of tokens with no padding.

A sequence lists what stands at each place, and which tokens to score from where. Training and
prediction, in causal and in masked models, differ only in how they build it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from coregate.models.attention import Layout
from coregate.models.objectives import Route


@dataclass(frozen=True)
class Example:
    """One row in its template, without its label word."""

    ids: list[int]  # soft slot k is stored as ~k, which is negative
    kinds: list[str]  # for each id: "field", "literal", "soft", "special", or "answer" for a mask
    label: int | None  # the class index, where the row is used for training
    truncated: bool

    def places(self, kind: str) -> list[int]:
        """Where the ids of one kind stand."""
        return [place for place, found in enumerate(self.kinds) if found == kind]

    @property
    def prompt_places(self) -> list[int]:
        """What a gate multiplies: the soft slots or, without any, the template's own tokens."""
        return self.places("soft") or self.places("literal")


@dataclass
class TokenSequence:
    """What the backbone reads as one context."""

    causal: bool = True
    past: int = 0  # the remembered places that stand before it
    route: Route = field(default_factory=Route)
    # A token id, or ~k for the prompt's k-th vector: a soft slot, or a prefix slot.
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Branch 0 is seen by all later places, any other only from within itself.
    branches: list[int] = field(default_factory=list)
    # One entry per answer: the (place to read from, token to score) of each of its tokens.
    answers: list[list[tuple[int, int]]] = field(default_factory=list)
    examples: list[tuple[int, Example]] = field(default_factory=list)  # each with its first place
    starts: list[int] = field(default_factory=list)  # the same, counting an example's prefix

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, ids: Sequence[int], position: int, branch: int = 0) -> None:
        """Append `ids`, numbering their positions from `position`, counted after the past."""
        self.ids += ids
        self.positions += range(self.past + position, self.past + position + len(ids))
        self.branches += [branch] * len(ids)

    def add_example(self, example: Example, prefix_length: int = 0) -> None:
        """Append a prefix's slots, if there are any, and then the example."""
        self.starts.append(len(self))
        self.examples.append((len(self) + prefix_length, example))
        self.add([~slot for slot in range(prefix_length)] + example.ids, len(self))

    def held(self) -> list[bool]:
        """For each place, whether its copy of the prompt is a constant on this route."""
        first, route = [*self.starts, len(self)][1], self.route
        return [not route.first_copy] * first + [not route.later_copies] * (len(self) - first)


def in_groups(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    """Neighbours, `size` at a time; the last group takes what is left."""
    return [examples[i : i + size] for i in range(0, len(examples), size)]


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
    held: Tensor | None  # (T,) whether a token's embedding is a constant; None if none is
    slots: Tensor  # (S,) every copy of a prefix's slots, each by its number in the prefix
    slot_positions: Tensor  # (S,)
    layout: Layout
    examples: list[tuple[int, Example]]  # each with its first token's row
    read: Tensor  # (R,) the tokens whose next-token distribution is needed
    read_index: Tensor  # (A,) each answer token's row in `read`
    targets: Tensor  # (A,) its id
    owners: Tensor  # (A,) the answer that it belongs to
    answers: int


class LossTerm(NamedTuple):
    """Sequences to read, and the share of a batch's loss that any one pass over them adds."""

    sequences: list[TokenSequence]
    share: Callable[[Tensor, Batch, Tensor], Tensor]  # of the hidden states, pass and prompt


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
    start = owner = 0
    for sequence in sequences:
        examples += [(start + place, example) for place, example in sequence.examples]
        for answer in sequence.answers:
            scored += [(start + place, target, owner) for place, target in answer]
            owner += 1
        start += len(sequence)
    places, targets, owners = torch.tensor(scored).T
    read, read_index = token_row[places].unique(return_inverse=True)

    held = torch.tensor([flag for sequence in sequences for flag in sequence.held()])
    own_row = torch.where(is_token, token_row, is_token.sum() + (~is_token).cumsum(0) - 1)
    layout = _layout(sequences, is_token, 2 * own_row + (held & ~is_token))
    if has_prefix:
        rows = token_row.tolist()
        examples = [(rows[place], example) for place, example in examples]
    return Batch(
        ids=ids[is_token].to(device),
        positions=positions[is_token].to(device),
        held=held[is_token].to(device) if held.any() else None,
        slots=~ids[~is_token].to(device),
        slot_positions=positions[~is_token].to(device),
        layout=layout.padded(device) if pads_attention(device) else layout,
        examples=examples,
        read=read.to(device),
        read_index=read_index.to(device),
        targets=targets.to(device),
        owners=owners.to(device),
        answers=owner,
    )


def _layout(sequences: Sequence[TokenSequence], is_token: Tensor, bank_rows: Tensor) -> Layout:
    """A block is a sequence or, where earlier examples are constants, one example of it."""
    lengths, causal = [len(sequence) for sequence in sequences], sequences[0].causal
    plain = (not s.past and s.route.earlier_examples and not any(s.branches) for s in sequences)
    if is_token.all() and all(plain):
        return Layout(lengths, lengths, None, [None] * len(lengths), causal)

    sources, masks = [], []
    for s, tokens, rows in zip(
        sequences, is_token.split(lengths), bank_rows.split(lengths), strict=True
    ):
        past = torch.arange(s.past)
        branches = torch.tensor([0] * s.past + s.branches)
        sees = ((branches == 0) | (branches == branches[s.past :, None])).tril(s.past)
        for start, end in pairwise([*([0] if s.route.earlier_examples else s.starts), len(s)]):
            constants = rows[:start] | 1  # the odd row of each pair
            sources.append(torch.cat([past, s.past + constants, s.past + rows[start:end]]))
            masks.append(sees[start:end, : s.past + end][tokens[start:end]])
    sizes = [len(mask) for mask in masks], [len(keys) for keys in sources]
    return Layout(*sizes, torch.cat(sources), [*masks], causal)
