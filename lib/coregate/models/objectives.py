"""CoRe's objectives, as the routes that a gradient may take through a packed sequence.

Gij is the gradient of answer j's loss through the prompt copy at position i. An answer reaches an
earlier copy only through that example's keys and values. Treating those as constants therefore
leaves exactly the Gjj, and one backward pass gives them all.
"""

from typing import NamedTuple


class Route(NamedTuple):
    """What one backward pass may reach."""

    first_copy: bool = True
    later_copies: bool = True
    earlier_examples: bool = True


OBJECTIVES = {
    "core": (Route(),),  # every Gij with i <= j: Eq. 6
    "attuning": (Route(later_copies=False),),  # G00 and G0j: Eq. 1
    "filtering": (Route(earlier_examples=False),),  # every Gjj: Eq. 4
    "exact": (Route(later_copies=False), Route(first_copy=False, earlier_examples=False)),
}


def routes(objective: str, sequence_size: int) -> tuple[Route, ...]:
    """The backward passes whose sum is `objective`. For a pair, "exact" is "core": Eq. 5."""
    same_as_core = sequence_size == 1 or (objective == "exact" and sequence_size == 2)
    return OBJECTIVES["core" if same_as_core else objective]
