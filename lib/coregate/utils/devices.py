"""Where a model runs, in which precision, and with which random numbers.

A run's draws depend on its seed alone, and leave the caller's generators untouched.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def resolve_device(device: str | torch.device) -> torch.device:
    """CUDA where there is one, for "auto"; otherwise the named device, if it can be used."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f'Cannot use device={device!r} ({error}). Try "auto" or "cpu".') from error


def fastest_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it natively, and else fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = torch.cpu.get_capabilities()
        native = device.type == "cpu" and any(flags.get(f) for f in ("avx512_bf16", "amx_bf16"))
    return "bf16" if native else "fp32"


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
