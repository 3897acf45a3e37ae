"""How examples share a training sequence: as CoRe has it, and in our controls.

A context is a function that is asked about each example in turn, and answers with its `Placement`.
Prediction reads every row alone, so a context affects training only.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Turn:
    """What a context is told about the example that is next in a sequence."""

    index: int  # 0 for the first example of its sequence
    label: int  # its true class
    classes: int
    progress: float  # from 0 at the first training step to 1 at the last


@dataclass(frozen=True)
class Placement:
    """How an example joins its sequence. The defaults are CoRe's."""

    # Its first position id. None runs on from the tokens before it.
    start: int | None = None
    # Which of the earlier examples' tokens it attends to. It always attends to its own.
    sees: slice = field(default_factory=lambda: slice(None))
    # The class whose word later examples read after it. None is the true one.
    # Its own loss is always that of the true one.
    shows: int | None = None
    # Its loss is multiplied by this.
    weight: float = 1.0

    @property
    def is_ordinary_text(self) -> bool:
        """Whether positions and attention are those of any text, so that every model can do it."""
        return self.start is None and self.sees == slice(None)


Context = Callable[[Turn], Placement]


def full(turn: Turn) -> Placement:
    """CoRe: an example reads all those before it, with their true answers."""
    return Placement()


def random_labels(turn: Turn) -> Placement:
    """It reads their texts, each followed by an answer that is drawn anew at every step."""
    return Placement(shows=int(torch.randint(turn.classes, ())))


def first_token(turn: Turn) -> Placement:
    """It stands at CoRe's later positions, but reads nothing except the sequence's first token.

    Language models park much of their attention on that token. In CoRe's layouts it is the
    prompt's first vector, so it tells nothing about the first example.
    """
    return Placement(sees=slice(1))


def isolated(turn: Turn) -> Placement:
    """The same without the first token. That alone disturbs GPT-2, so this is no clean control."""
    return Placement(sees=slice(0))


def restarted(turn: Turn) -> Placement:
    """It reads what it reads in CoRe, but its positions start at 0, as they will in prediction."""
    return Placement(start=0)
