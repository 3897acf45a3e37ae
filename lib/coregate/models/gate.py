"""IGATE's gate: a prompt that is scaled, channel by channel, to suit each example.

    W = sigmoid(Dense(Pooling(CNN(E))))    Eq. 3, `InstanceGate`, from the word embeddings E
    P' = W ⊙ P                             Eq. 4, `apply_gate`, on the prompt's vectors P

The paper's Table 7 has one row of weights for all prompt tokens, which we follow. Its text implies
a row for each, which `slots` gives. It does not define the ablations of its Table 4, so those are
our readings.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

KERNEL_WIDTHS = (3, 5, 7)


class InstanceGate(nn.Module):
    """Eq. 3: three parallel convolutions, the maximum over positions, a dense layer, a sigmoid.

    Without the CNN, the embeddings themselves are pooled. Without the dense layer, the three pooled
    vectors are averaged. With `slots`, each of that many prompt vectors gets weights of its own.
    With `standardize`, an example's pooled features are scaled to mean 0 and variance 1.
    """

    def __init__(
        self,
        width: int,
        *,
        slots: int | None = None,
        cnn: bool = True,
        dense: bool = True,
        sigmoid: bool = True,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        if not dense and (slots or not cnn):
            raise ValueError("Without its dense layer, the gate needs its CNN and takes no slots.")
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, size, padding=size // 2) for size in KERNEL_WIDTHS if cnn
        )
        features = width * len(KERNEL_WIDTHS) if cnn else width
        self.norm = (
            nn.LayerNorm(features, elementwise_affine=False) if standardize else nn.Identity()
        )
        self.shape = torch.Size((slots, width) if slots else (width,))
        self.dense = nn.Linear(features, self.shape.numel()) if dense else None
        self.activation = nn.Sigmoid() if sigmoid else nn.Identity()

    def forward(
        self, embeddings: Tensor | Sequence[Tensor], attention_mask: Tensor | None = None
    ) -> Tensor:
        """From word embeddings (B, T, D) and their mask (B, T) to weights: (B, D) or (B, slots, D).

        A list of B examples, each (T, D) at its own length, needs no mask. The weights have the
        embeddings' dtype.
        """
        examples = _without_padding(embeddings, attention_mask)
        features = self._convolve(examples) if self.convolutions else examples
        pooled = self.norm(torch.stack([x.amax(0) for x in features]).float())  # (B, 3D)
        # Examples differ by a few thousandths around 0.5, which is bf16's step there.
        with torch.autocast(pooled.device.type, enabled=False):
            if self.dense is None:
                logits = pooled.unflatten(1, (len(KERNEL_WIDTHS), -1)).mean(1)
            else:
                logits = F.linear(pooled, self.dense.weight.float(), self.dense.bias.float())
        return self.activation(logits.unflatten(1, self.shape)).to(examples[0].dtype)

    def _convolve(self, examples: Sequence[Tensor]) -> Sequence[Tensor]:
        """One pass over all examples, with enough zeros between them that no window spans two."""
        gap = examples[0].new_zeros(max(KERNEL_WIDTHS) // 2, examples[0].shape[1])
        pieces = [piece for example in examples for piece in (example, gap)]
        line = torch.cat(pieces).T.to(next(self.parameters()).dtype)  # (D, N)
        features = torch.cat([convolve(line) for convolve in self.convolutions]).T  # (N, 3D)
        return features.split([len(piece) for piece in pieces])[::2]


def apply_gate(vectors: Tensor, weights: Tensor) -> Tensor:
    """Eq. 4: scale each example's prompt vectors, (B, P, D), by its weights."""
    return (weights[:, None] if weights.ndim == 2 else weights) * vectors


def _without_padding(
    embeddings: Tensor | Sequence[Tensor], mask: Tensor | None
) -> Sequence[Tensor]:
    if not isinstance(embeddings, Tensor):
        return embeddings
    if mask is None or embeddings.ndim != 3 or mask.shape != embeddings.shape[:2]:
        raise ValueError("The gate takes embeddings (B, T, D) with their attention_mask (B, T).")
    lengths = mask.bool().sum(1).tolist()
    if 0 in lengths:
        raise ValueError(f"Row {lengths.index(0)} is all padding, so the gate has nothing to read.")
    return embeddings[mask.bool()].split(lengths)
