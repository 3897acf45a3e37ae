"""AdamW without decay, 10% warm-up, linear decay and clipping at 1.

The CoRe paper does not state its optimizer or schedule; these are our choices.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

MAX_GRADIENT_NORM = 1.0


def rate_factor(step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step has a rate of zero."""
    warmup = steps // 10
    return step / warmup if step <= warmup else (steps - step + 1) / (steps - warmup)


def train(
    module: nn.Module,
    backward: Callable[[list[int]], float],
    batches: Iterable[list[int]],
    *,
    steps: int,
    learning_rate: float,
    dev_accuracy: Callable[[], float] | None,
    eval_every: int,
    progress: bool,
    on_step: Callable[[dict[str, Any]], object] | None,
) -> list[dict[str, Any]]:
    """Train `module` and return one entry per step.

    `backward` accumulates a batch's gradient and returns its loss. With `dev_accuracy`, the module
    ends at its best checkpoint, and the later of two equal ones wins.
    """
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.0, fused=True)
    optimizer.zero_grad()
    history = []
    best_accuracy, best_state = -math.inf, None
    with tqdm(total=steps, desc="Training", unit="step", leave=False, disable=not progress) as bar:
        for step, batch in enumerate(batches, 1):
            loss = backward(batch)
            norm = nn.utils.clip_grad_norm_(module.parameters(), MAX_GRADIENT_NORM).item()
            if not math.isfinite(loss + norm):
                raise FloatingPointError(
                    f"Step {step} has a non-finite loss ({loss}) or gradient norm ({norm}). "
                    'Lower learning_rate, or set precision="fp32".'
                )
            rate = optimizer.param_groups[0]["lr"] = learning_rate * rate_factor(step, steps)
            optimizer.step()
            optimizer.zero_grad()

            entry = {"step": step, "loss": loss, "gradient_norm": norm, "learning_rate": rate}
            if dev_accuracy and (step % eval_every == 0 or step == steps):
                entry["dev_accuracy"] = dev_accuracy()
                if entry["dev_accuracy"] >= best_accuracy:
                    best_accuracy = entry["dev_accuracy"]
                    best_state = copy.deepcopy(module.state_dict())
            history.append(entry)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if on_step:
                on_step(entry)
    if best_state is not None:
        module.load_state_dict(best_state)
    return history
