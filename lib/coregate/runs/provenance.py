"""Where, when and with what a record was made. None of it enters a record's key."""

import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("coregate", "torch", "transformers", "datasets", "sentence-transformers", "numpy")
_PACKAGE_DIR = Path(__file__).parents[1]


def provenance(device: torch.device) -> dict[str, Any]:
    """The code, the libraries and the hardware, as they are now."""
    return {
        "commit": _commit(),
        "date": datetime.now(UTC).date().isoformat(),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "hardware": hardware(device),
    }


def hardware(device: torch.device) -> str:
    """The GPU's name, or the processor's with its vector instructions and the threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _commit() -> str | None:
    """The checkout's commit, marked if the library differs from it. None outside a checkout."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=_PACKAGE_DIR, capture_output=True, text=True, check=True
        ).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # not merely installed inside a checkout
        return git("rev-parse", "HEAD") + ("-modified" if git("status", "--porcelain", ".") else "")
    except (OSError, subprocess.CalledProcessError):
        return None
