"""The losses of both papers, and which of CoRe's gradients count.

Each function gets the logits of one forward pass. A batch may take several passes, so each divides
by the size of the whole batch, and the passes' results add up to its mean loss.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# From logits (N, classes) and targets (N,) to one loss for each target, (N,).
Criterion = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Minus the log-probability of each target, which both papers minimize."""
    return F.cross_entropy(logits, targets, reduction="none")


def core_loss(
    logits: Tensor, answers: Tensor, batch_size: int, criterion: Criterion = cross_entropy
) -> Tensor:
    """CoRe Eq. 5. A sequence holds s examples, each after a copy of the prompt ω and each followed
    by its answer. Every answer counts, given all that stands before it. For s = 2:

        ω x0 y0 ω x1 y1        L = −½ [log p(y0 | ω x0) + log p(y1 | ω x0 y0 ω x1)]

    With s = 1 this is plain prompt tuning. `logits` is (answer tokens, V): the next-token logits
    just before each token of each answer. The paper writes p where it means −log p.
    """
    return _total(criterion, logits, answers) / batch_size


class Route(NamedTuple):
    """What one backward pass through a CoRe sequence reaches. The rest is detached."""

    first_copy: bool = True  # the first example's copy of the prompt
    later_copies: bool = True  # the other examples' copies
    earlier_examples: bool = True  # their keys and values, as a later example attends to them


# Gij is the gradient of answer j's loss through copy i of the prompt. It is zero for i > j, so we
# sum Eq. 6 over i ≤ j, where the paper prints j < i. An answer reaches an earlier copy only through
# that example's keys and values, so detaching those leaves exactly the Gjj.
OBJECTIVES = {
    # Eq. 6, the practical objective: every Gij, from one ordinary backward pass.
    "core": (Route(),),
    # Eq. 1, context attuning: G00 and every G0j.
    "attuning": (Route(later_copies=False),),
    # Eq. 4, context filtering: every Gjj.
    "filtering": (Route(earlier_examples=False),),
    # Appendix A, the exact objective: G00, every G0j and every Gjj. It takes two passes.
    "exact": (Route(later_copies=False), Route(first_copy=False, earlier_examples=False)),
}


def routes(objective: str, sequence_size: int) -> tuple[Route, ...]:
    """The backward passes whose sum is `objective`. For a pair, "exact" is "core" (Eq. 5)."""
    same_as_core = sequence_size == 1 or (objective == "exact" and sequence_size == 2)
    return OBJECTIVES["core" if same_as_core else objective]


def masked_loss(
    logits: Tensor, labels: Tensor, batch_size: int, criterion: Criterion = cross_entropy
) -> Tensor:
    """IGATE Eq. 1, the loss of a masked model: among the label words alone, at the mask.

        p(y | x) = exp(w_y · h_mask) / Σ_y' exp(w_y' · h_mask)        L = −log p(y | x)

    `logits` is (examples, labels). LM-BFF, P-tuning and DART have the same loss.
    """
    return _total(criterion, logits, labels) / batch_size


def fluency_loss(logits: Tensor, originals: Tensor, correct: Tensor, masked_tokens: int) -> Tensor:
    """DART's second loss (Zhang et al., 2021). The answer slot is given a random class, and some
    of the text is masked. A masked token x should be likely only if that class is the true one:

        L = −[c log p(x) + (1 − c) log(1 − p(x))],  where c is 1 for the true class and else 0

    `logits` is (masked tokens, V), `originals` their ids, and `correct` each one's c.
    """
    original = originals[:, None]
    others = logits.scatter(1, original, -torch.inf).logsumexp(1)
    log_odds = logits.gather(1, original)[:, 0] - others  # exact even where p rounds to 0 or 1
    return F.binary_cross_entropy_with_logits(log_odds, correct, reduction="sum") / masked_tokens


def _total(criterion: Criterion, logits: Tensor, targets: Tensor) -> Tensor:
    losses = criterion(logits, targets)
    if getattr(losses, "shape", None) != targets.shape:
        raise ValueError(
            f"A loss must return one value for each target, of shape {tuple(targets.shape)}, not "
            f'{getattr(losses, "shape", losses)}. Give torch\'s losses reduction="none".'
        )
    return losses.sum()
