"""IGATE's gate: a prompt that is scaled, channel by channel, to suit each example.

    W = sigmoid(Dense(Pooling(CNN(E))))    Eq. 3, `Gate`, from the example's word embeddings E
    P' = W ⊙ P                             Eq. 4, `apply_gate`, on the prompt's vectors P

The paper's text implies a row of weights for each prompt token, and its Table 7 one row for all of
them. "trained" follows Table 7, and "per-token" the text. The ablations of its Table 4 are not
defined there, so these are our readings.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature

import torch
from torch import Tensor, nn

from coregate.registry import built_in, lookup
from coregate.utils.devices import seeded, stream

KERNEL_WIDTHS = (3, 5, 7)
PLACEHOLDER = " *"  # the token that the gate reads where a soft vector stands


class Gate(nn.Module):
    """Eq. 3: three parallel convolutions, the maximum over positions, a dense layer, a sigmoid.

    Without the CNN, the embeddings themselves are pooled. Without the dense layer, the three pooled
    vectors are averaged. With `rows`, each of that many prompt vectors gets weights of its own.
    With `standardize`, an example's pooled features are scaled to mean 0 and variance 1.
    """

    def __init__(
        self,
        width: int,
        *,
        rows: int | None = None,
        cnn: bool = True,
        dense: bool = True,
        sigmoid: bool = True,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, size, padding=size // 2) for size in KERNEL_WIDTHS if cnn
        )
        features = width * (len(self.convolutions) or 1)
        self.norm = (
            nn.LayerNorm(features, elementwise_affine=False) if standardize else nn.Identity()
        )
        self.shape = torch.Size((rows, width) if rows else (width,))
        self.dense = nn.Linear(features, self.shape.numel()) if dense else None
        self.activation = nn.Sigmoid() if sigmoid else nn.Identity()

    def forward(self, examples: Sequence[Tensor]) -> Tensor:
        """B examples, each (T, D) at its own length, to their weights: (B, D) or (B, P, D)."""
        features = self._convolve(examples) if self.convolutions else examples
        pooled = self.norm(torch.stack([x.amax(0) for x in features]).float())  # (B, 3D)
        # Examples differ by a few thousandths around 0.5, which is bf16's step there.
        with torch.autocast(pooled.device.type, enabled=False):
            if self.dense is None:
                return self.activation(pooled.unflatten(1, (len(KERNEL_WIDTHS), -1)).mean(1))
            return self.activation(self.dense(pooled).unflatten(1, self.shape))

    def _convolve(self, examples: Sequence[Tensor]) -> Sequence[Tensor]:
        """One pass over all examples, with enough zeros between them that no window spans two."""
        gap = examples[0].new_zeros(max(KERNEL_WIDTHS) // 2, examples[0].shape[1])
        pieces = [piece for example in examples for piece in (example, gap)]
        line = torch.cat(pieces).T  # (D, N)
        features = torch.cat([convolve(line) for convolve in self.convolutions]).T  # (N, 3D)
        return features.split([len(piece) for piece in pieces])[::2]


def apply_gate(vectors: Tensor, weights: Tensor) -> Tensor:
    """Eq. 4: scale each example's prompt vectors, (B, P, D), by its weights."""
    return (weights[:, None] if weights.ndim == 2 else weights) * vectors


class ConstantGate(nn.Module):
    """A control that reads nothing: 0.5 everywhere, which is about where an untrained gate lies."""

    def forward(self, examples: Sequence[Tensor]) -> Tensor:
        return examples[0].new_full((len(examples), examples[0].shape[1]), 0.5)


# Each takes the model's width and, if it names them, the prompt's `slots`.
# With one seed, "frozen" is the gate that "trained" starts as.
GATES: dict[str, Callable[..., nn.Module | None]] = {
    "none": lambda width: None,
    "trained": Gate,
    "frozen": lambda width: Gate(width).requires_grad_(False),
    "constant": lambda width: ConstantGate(),
    "per-token": lambda width, slots: Gate(width, rows=slots),
    "standardized": partial(Gate, standardize=True),
}
for _part in ("cnn", "sigmoid", "dense"):
    GATES[f"no-{_part}"] = partial(Gate, **{_part: False})
    GATES[f"standardized-no-{_part}"] = partial(Gate, standardize=True, **{_part: False})
for _name, _build in GATES.items():
    built_in("gate", _name)(_build)


def build_gate(
    kind: str, width: int, slots: int, seed: int, device: torch.device
) -> nn.Module | None:
    """A new fp32 gate, the same on every device."""
    build = lookup("gate", kind)
    with seeded(stream(seed, 0)):
        gate = build(width, slots=slots) if "slots" in signature(build).parameters else build(width)
    return None if gate is None else gate.to(device).eval()
