"""What a language model reads: an example, and the sequences that are made of examples.

`core_sequence` is CoRe's method. It lists tokens, and the classifier's engine runs them.
Records do not notice a change here, so try a variant as a context: see `contexts.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from coregate.models.contexts import Context, Placement, Turn, full
from coregate.models.losses import Route


@dataclass(frozen=True)
class Example:
    """One row in its template, without its label word."""

    ids: list[int]  # soft slot k is stored as ~k, which is negative
    kinds: list[str]  # for each id: "field", "literal", "soft", "special", or "answer" for a mask
    label: int | None  # the class index, where the row is used for training
    truncated: bool
    weight: float = 1.0  # by which its loss counts in training

    def positions(self, kind: str) -> list[int]:
        """Where the ids of one kind stand."""
        return [position for position, own in enumerate(self.kinds) if own == kind]

    @property
    def prompt_positions(self) -> list[int]:
        """What a gate multiplies: the soft slots or, without any, the template's own tokens."""
        return self.positions("soft") or self.positions("literal")


@dataclass
class TokenSequence:
    """What the backbone reads as one context. An index counts its entries from 0.

    Tokens on branch 0 are seen by all later ones. A token on any other branch is seen only from
    that branch, so several answers can be scored after one example without seeing each other.
    """

    causal: bool = True
    past: int = 0  # the number of cached keys that stand before it
    route: Route = field(default_factory=Route)

    # For each token:
    ids: list[int] = field(default_factory=list)  # ~k is the prompt's k-th vector
    branches: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)  # how many tokens lead up to it
    positions: list[int] = field(default_factory=list)  # the same, unless a context moves it

    # For each example:
    examples: list[tuple[int, Example]] = field(default_factory=list)  # with its first index
    starts: list[int] = field(default_factory=list)  # that index, or that of its prefix
    placements: list[Placement] = field(default_factory=list)

    # For each token of each answer: the index whose output predicts it, and its id.
    answers: list[list[tuple[int, int]]] = field(default_factory=list)
    _shift: int = 0  # of the present example's positions from its depths

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, ids: Sequence[int], branch: int = 0) -> None:
        """Append `ids`. A side branch takes the next positions without using them up."""
        depth = self._next_depth()
        self.ids += ids
        self.branches += [branch] * len(ids)
        self.depths += range(depth, depth + len(ids))
        self.positions += range(depth + self._shift, depth + self._shift + len(ids))

    def add_example(
        self, example: Example, prefix_length: int = 0, placement: Placement | None = None
    ) -> None:
        """Append a prefix's slots, if there are any, and then the example."""
        placement = placement or Placement()
        if placement.start is not None:
            self._shift = placement.start - self._next_depth()
        self.starts.append(len(self))
        self.placements.append(placement)
        self.examples.append((len(self) + prefix_length, example))
        self.add([~slot for slot in range(prefix_length)] + example.ids)

    def add_answer(self, tokens: Sequence[int], after: int, branch: int = 0) -> None:
        """Score `tokens` as what follows index `after`. The last is predicted, and not read."""
        self.answers.append([(after, tokens[0]), *enumerate(tokens[1:], len(self))])
        self.add(tokens[:-1], branch)

    def detached(self) -> list[bool]:
        """For each token, whether its example's copy of the prompt is detached on this route."""
        first, route = [*self.starts, len(self)][1], self.route
        return [not route.first_copy] * first + [not route.later_copies] * (len(self) - first)

    def _next_depth(self) -> int:
        return self.past + self.branches.count(0)


def core_sequence(
    examples: Sequence[Example],
    label_words: Sequence[list[int]],
    prefix_length: int = 0,
    context: Context = full,
    progress: float = 0.0,
) -> TokenSequence:
    """CoRe Section 3: prompt, example and label word, then the same again for each example.

    `label_words` has the tokens of each class's word. `context` places each example.
    """
    sequence = TokenSequence()
    for index, example in enumerate(examples):
        assert example.label is not None
        placement = context(Turn(index, example.label, len(label_words), progress))
        weighted = replace(example, weight=example.weight * placement.weight)
        sequence.add_example(weighted, prefix_length, placement)

        answer, last_token = label_words[example.label], len(sequence) - 1
        if index == len(examples) - 1:  # nothing follows, so its word's last token is not needed
            sequence.add_answer(answer, last_token)
        elif placement.shows in (None, example.label):
            sequence.add_answer(answer, last_token)
            sequence.add(answer[-1:])
        else:  # the true word is scored on a side branch, and later examples read another
            sequence.add_answer(answer, last_token, branch=index + 1)
            sequence.add(label_words[placement.shows])
    return sequence
