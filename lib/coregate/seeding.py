"""Random draws that depend on a run's seed alone, and leave the caller's generators untouched."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(seed: int, number: int) -> int:
    """A seed for one purpose within a run, independent of those for the others."""
    return int(np.random.SeedSequence(seed, spawn_key=[number]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch on the CPU, and on `device` if it is a GPU, for the length of the block."""
    kind = "cuda" if device is None or device.type == "cpu" else device.type
    gpus = [device] if device is not None and device.type == kind else []
    with torch.random.fork_rng(gpus, device_type=kind):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.get_device_module(gpu).set_rng_state(
                torch.Generator(gpu).manual_seed(seed).get_state(), gpu
            )
        yield
