"""Where a model runs, and in which precision."""

import torch


def resolve_device(device: str | torch.device) -> torch.device:
    """CUDA where there is one, for "auto"; otherwise the named device, if it can be used."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f'Cannot use device={device!r} ({error}). Try "auto" or "cpu".') from error


def resolve_precision(precision: str, device: torch.device) -> str:
    """For "auto", bf16 where the hardware multiplies it natively. Emulating it is very slow."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = torch.cpu.get_capabilities()
        native = device.type == "cpu" and any(flags.get(f) for f in ("avx512_bf16", "amx_bf16"))
    return "bf16" if native else "fp32"
