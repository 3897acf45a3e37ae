"""Timing the arms of a benchmark, each in a process of its own."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from coregate import PromptClassifier, Settings, Split, Task
from coregate.data.samplers import batches
from coregate.models.backbone import resolve_precision

Batch = list[dict[str, Any]]
Step = Callable[[Batch], None]
Arm = Callable[[torch.device], Step]

# A part of an operation's name, and the kind of work that it is.
KINDS = {
    "mm": "matrix products",
    "attention": "attention",
    "gelu": "GELU",
    "convolution": "convolutions",
    "adam": "optimizer",
    "rnn": "prompt encoder",
}


@dataclass(frozen=True)
class Suite:
    """Ways to train on the same batches, or to score them. The first is profiled."""

    task: str
    split: Split | None
    batch_size: int
    arms: dict[str, Arm]
    bases: tuple[str, ...]  # the arms that speeds are given as multiples of
    title: str = "speed"  # of its record

    def measure(
        self, task: Task, device: torch.device, steps: int, rounds: int, **_: str
    ) -> dict[str, Any]:
        rows = task.train.to_list()
        work = [[rows[i] for i in batch] for batch in batches(len(rows), self.batch_size, steps, 0)]
        timings: dict[str, list[dict[str, float]]] = {name: [] for name in self.arms}
        for _round in range(rounds):  # the arms take turns, so that they share any slow spell
            for name, arm in self.arms.items():
                timings[name].append(in_new_process(time_arm, arm, work, device))
                print(f"{name}: {timings[name][-1]['examples_per_second']:.2f} examples a second")
        first = next(iter(self.arms.values()))
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
        return {
            "precision": resolve_precision("auto", device),
            "arms": timings,
            "profile_percent": in_new_process(profile_step, first, work, device),
            "product_gflops": {name: product_rate(dtype, device) for name, dtype in dtypes.items()},
        }

    def summarize(self, metrics: dict[str, Any]) -> pd.DataFrame:
        """The median speed over the rounds, the highest peak, and the ratios between the arms."""
        table = pd.DataFrame(
            {
                "examples/s": statistics.median(t["examples_per_second"] for t in timings),
                "peak GB": max(t["peak_gb"] for t in timings),
            }
            for timings in metrics["arms"].values()
        ).set_axis(list(metrics["arms"]))
        for base in self.bases:
            table[f"× {base}"] = table["examples/s"] / table.loc[base, "examples/s"]
        return table.round(2)


def ours(settings: Settings, device: torch.device) -> Step:
    """A step of this library at its defaults, tokenizing included, with dropout as in `fit`."""
    model = PromptClassifier(**vars(settings), device=device)
    model.backbone.train(settings.train_backbone)
    optimizer = model.optimizer()

    def step(rows: Batch) -> None:
        model.backward(rows)
        update(optimizer)

    return step


def update(optimizer: torch.optim.Optimizer) -> None:
    """Clip, step and clear, as every arm does."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
    optimizer.step()
    optimizer.zero_grad()


def time_arm(arm: Arm, work: list[Batch], device: torch.device) -> dict[str, float]:
    """Examples a second and peak memory: the process's on a CPU, the tensors' on a GPU."""
    step = arm(device)
    step(work[0][:4])
    start = time.perf_counter()
    for rows in work:
        step(rows)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_bytes()
    return {"examples_per_second": sum(map(len, work)) / seconds, "peak_gb": peak / 1e9}


def peak_bytes() -> int:
    """This process's peak resident size."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def profile_step(arm: Arm, work: list[Batch], device: torch.device) -> dict[str, float]:
    """Where a step spends its time on the host, in percent by kind of operation."""
    step = arm(device)
    step(work[0][:4])
    with torch.profiler.profile() as profiler:
        step(work[0])
    spent: dict[str, float] = {}
    for event in profiler.key_averages():
        kind = next((name for part, name in KINDS.items() if part in event.key.lower()), "other")
        spent[kind] = spent.get(kind, 0) + event.self_cpu_time_total
    shares = {kind: 100 * total / sum(spent.values()) for kind, total in spent.items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The best GFLOP/s seen in two seconds of one of GPT-2's matrix products."""
    x, w = (torch.randn(768, n, dtype=dtype, device=device) for n in (768, 3072))
    best, end = float("inf"), time.perf_counter() + 2
    while (start := time.perf_counter()) < end:
        (x @ w)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * x.numel() * w.shape[1] / best / 1e9


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
