"""AdamW with 10% warm-up, linear decay and clipping at 1.

That is IGATE's recipe. The CoRe paper states no optimizer or schedule, so its runs take the same.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from coregate.classifier.checkpoint import BestWeights, Checkpoint
from coregate.utils.devices import seeded, stream
from coregate.utils.progress import bar

MAX_GRADIENT_NORM = 1.0
BACKBONE_DECAY = 0.1


@dataclass(frozen=True)
class Validation:
    """When and how to choose a checkpoint."""

    name: str  # of the score in the history
    score: Callable[[], float]
    every: int
    patience: int | None  # evaluations without a gain before training stops


def build_optimizer(
    added: Iterable[Tensor], rate: float, backbone: Iterable[Tensor], backbone_rate: float
) -> torch.optim.Optimizer:
    """AdamW for whatever is trainable. `added` is the prompt's and the gate's parameters.

    Only the backbone's matrices decay: not its biases and norms, and nothing that was added.
    """
    weights = list(backbone)
    for weight in weights:
        if weight.requires_grad:  # one thawed by hand may be in bf16, too coarse for a step
            weight.data = weight.data.float()
    groups = [
        (added, rate, 0.0),
        ([p for p in weights if p.ndim > 1], backbone_rate, BACKBONE_DECAY),
        ([p for p in weights if p.ndim == 1], backbone_rate, 0.0),
    ]
    options = []
    for parameters, peak, decay in groups:
        trainable = [p for p in parameters if p.requires_grad]
        if trainable:
            options.append(
                {"params": trainable, "lr": peak, "peak_lr": peak, "weight_decay": decay}
            )
    return torch.optim.AdamW(options, fused=True)


def rate_factor(step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step has a rate of zero."""
    warmup = steps // 10
    return step / warmup if step <= warmup else (steps - step + 1) / (steps - warmup)


def train(
    optimizer: torch.optim.Optimizer,
    backward: Callable[[list[int], float], float],
    batches: Sequence[list[int]],
    *,
    seed: int,
    validation: Validation | None,
    progress: bool,
    on_step: Callable[[dict[str, Any]], object] | None,
    checkpoint: Checkpoint | None = None,
    history: list[dict[str, Any]] | None = None,
) -> list[dict[str, Any]]:
    """Take one step for each batch, and return one entry for each step.

    `backward` takes a batch and the training's progress from 0 to 1, accumulates the gradient and
    returns the loss. Its random draws, such as dropout's, depend on the seed and the step alone.
    With `validation`, the parameters end at their best checkpoint. With `checkpoint`, training goes
    on from what it holds, and keeps it fresh.
    An empty `history` is filled as the steps are taken, so that it outlasts an error.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    best, steps = BestWeights(parameters), len(batches)
    history = [] if history is None else history
    history += checkpoint.restore(optimizer, best) if checkpoint else []
    if checkpoint and history and progress:
        print(f"Resuming after step {len(history)} of {steps}, from {checkpoint.path}")
    optimizer.zero_grad()
    bar_options = {"desc": "Training", "unit": "step", "total": steps, "initial": len(history)}
    with bar(visible=progress, **bar_options) as shown:
        for step, batch in enumerate(batches[len(history) :], len(history) + 1):
            with seeded(stream(seed, step), parameters[0].device):
                loss = backward(batch, (step - 1) / max(steps - 1, 1))
            norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM).item()
            if not math.isfinite(loss + norm):
                raise FloatingPointError(
                    f"Step {step} has a non-finite loss ({loss}) or gradient norm ({norm}). "
                    'Lower learning_rate, or set precision="fp32".'
                )
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor(step, steps)
            optimizer.step()
            optimizer.zero_grad()

            rate = optimizer.param_groups[0]["lr"]
            entry = {"step": step, "loss": loss, "gradient_norm": norm, "learning_rate": rate}
            history.append(entry)
            if validation and (step % validation.every == 0 or step == steps):
                entry[validation.name] = validation.score()
                best.offer(entry[validation.name])
            shown.set_postfix(loss=f"{loss:.3f}", refresh=False)
            shown.update()
            if on_step:
                on_step(entry)
            if validation and best.evaluations_without_gain == validation.patience:
                break
            if checkpoint:
                checkpoint.save_if_due(optimizer, best, history)
    best.restore()
    return history
