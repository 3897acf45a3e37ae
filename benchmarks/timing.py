"""The instruments of the speed notebook: a clock, peak memory, a profile and a fresh process."""

import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch

from coregate.allocation import tune_allocator
from coregate.classifier.engine import products
from coregate.data.rows import Row

# A part of an operation's name, and the kind of work that it is. The first that fits counts.
_KINDS = {
    "attention": "attention",
    "convolution": "convolutions",
    "mm": "matrix products",
    "_linear_pointwise": "matrix products",
    "gelu": "GELU",
    "layer_norm": "layer norm",
    "adam": "optimizer",
    "bernoulli": "dropout",
    "copy": "copies and casts",
    "cat": "copies and casts",
}
_WARM_UP_ROWS = 4


class Arm(Protocol):
    """One way to do the work."""

    def train(self, rows: Sequence[Row]) -> object:
        """Take one optimizer step."""

    def predict(self, rows: Sequence[Row]) -> object:
        """Score the rows."""


def time_arm(
    build: Callable[[], Arm],
    device: torch.device,
    unseen: Sequence[Row],
    batches: Sequence[Sequence[Row]],
    profiled: Sequence[Row] = (),
) -> dict[str, Any]:
    """Predict `unseen`, train on `batches`, and profile one more step; any may be empty.

    Prediction goes first because it needs less memory, and a peak cannot be taken back.
    """
    arm, found = build(), {}
    phases = {"prediction": ("predict", [unseen]), "training": ("train", batches)}
    for phase, (method, work) in phases.items():
        if any(work):
            step = getattr(arm, method)
            step(work[0][-_WARM_UP_ROWS:])
            seconds = sum(seconds_of(step, rows, device) for rows in work)
            speed = sum(map(len, work)) / seconds
            found[phase] = {"examples_per_second": speed, "peak_gb": peak_gb(device)}
    if profiled:
        found["profile"] = _profile(arm, profiled, device)
    return found


def seconds_of(step: Callable[[Any], object], rows: Any, device: torch.device) -> float:
    """The wall-clock time of `step(rows)`, until the device has finished it."""
    start = time.perf_counter()
    step(rows)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def peak_gb(device: torch.device) -> float:
    """The most memory held so far: by tensors on a GPU, and else by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "linux":  # there, getrusage would count the parent's peak as well
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes) / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def product_rate(precision: str, device: torch.device, seconds: float = 1) -> float:
    """The best GFLOP/s of one large matrix product, by any library: the limit for a step."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    size = 1024 if device.type == "cpu" else 8192
    x, out = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    ways = [partial(torch.mm, x, out=out)]
    if products.applies(x, x):
        ways.append(partial(products.product, x))
    best, end = float("inf"), time.perf_counter() + seconds
    while time.perf_counter() < end:
        best = min(best, *(seconds_of(way, x, device) for way in ways))
    return 2 * size**3 / best / 1e9


def in_new_process(function: Callable[[], Any]) -> Any:
    """The result of `function` from a process of its own, whose memory no other has touched."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=tune_allocator) as pool:
        return pool.submit(function).result()


def _profile(arm: Arm, rows: Sequence[Row], device: torch.device) -> dict[str, Any]:
    """A step's time in percent by kind of operation, and its products' GFLOP over all its time."""
    undisturbed = seconds_of(arm.train, rows, device)  # the profiler slows a short step
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.profiler.profile(with_flops=True, record_shapes=True) as profiler:
        seconds = seconds_of(arm.train, rows, device)
    spent: dict[str, float] = {}
    operations = 0
    for event in profiler.events():
        if event.key.startswith(("aten::", "mkldnn::", "Optimizer")):
            kind = next((k for part, k in _KINDS.items() if part in event.key.lower()), "other")
            own = (
                event.self_cpu_time_total if device.type == "cpu" else event.self_device_time_total
            )
            spent[kind] = spent.get(kind, 0) + own / 1e4 / seconds
            again = event.cpu_parent and event.cpu_parent.key == event.key  # as under autocast
            operations += _operations(event) * (kind == "matrix products" and not again)
    spent["other"] = 100 - sum(share for kind, share in spent.items() if kind != "other")
    return {"percent": spent, "gflops": operations / undisturbed / 1e9}


def _operations(event: Any) -> int:
    """The profiler counts those of torch's own products, but not those of oneDNN's."""
    if "_linear_pointwise" not in event.key:
        return event.flops or 0
    return products.operations(*event.input_shapes)
