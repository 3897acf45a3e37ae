"""Training speed and peak memory of GPT-2 prompts on CB at batch 32, beside PEFT on the same rows.

Each arm runs in a process of its own: one step to warm up, then the timed steps. The result is
recorded under this machine's hardware, and printed from the record when asked for again.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import pandas as pd
import torch

from coregate import PromptClassifier, Task
from coregate.data.encoding import Encoder
from coregate.data.samplers import batches
from coregate.experiments import core_settings
from coregate.models.backbone import inspect_model, resolve_device, resolve_precision
from coregate.paths import project_root
from coregate.quiet import quiet_loading
from coregate.runs import Measurement, sweep
from coregate.runs.provenance import hardware

MODEL = "openai-community/gpt2"
BATCH_SIZE = 32
TUNED_MICRO_BATCH = 4

Batch = list[dict[str, Any]]
Step = Callable[[Batch], None]


def ours(prompt: str, sequence_size: int, device: torch.device) -> Step:
    """A step of this library at its defaults, tokenizing included."""
    settings = core_settings("paper", MODEL, "cb", prompt, sequence_size)
    model = PromptClassifier(**vars(settings), device=device)
    optimizer = torch.optim.AdamW(model.prompt.parameters(), settings.learning_rate, fused=True)

    def step(rows: Batch) -> None:
        model.backward(rows)
        update(optimizer)

    return step


def peft(tuned: bool, device: torch.device) -> Step:
    """A step of PEFT's prompt tuning, on the same tokens and with as many soft vectors.

    As usually used: fp32, dropout on, the batch padded to its longest row, logits everywhere.
    Tuned: bf16 where the hardware has it, no dropout, length-sorted micro-batches, and logits at
    the last position alone.
    """
    from peft import PromptTuningConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config, tokenizer = inspect_model(MODEL)
    settings = core_settings("paper", MODEL, "cb", "softprompt")
    encoder = Encoder(settings, tokenizer, config)
    half = tuned and resolve_precision("auto", device) == "bf16"
    with quiet_loading():
        backbone = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.bfloat16 if half else torch.float32
        )
    backbone.loss_type = "ForCausalLM"
    adapter = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(backbone, adapter).to(device).train(not tuned)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-2)

    def pad(rows: list[list[int]], value: int) -> torch.Tensor:
        width = max(map(len, rows))
        return torch.tensor([[value] * (width - len(row)) + row for row in rows], device=device)

    def step(rows: Batch) -> None:
        examples = [
            ([token for token in example.ids if token >= 0], encoder.answers[example.label])
            for example in encoder.encode(rows, labelled=True)
        ]
        if tuned:
            examples.sort(key=lambda example: len(example[0]))
            for start in range(0, len(examples), TUNED_MICRO_BATCH):
                texts, answers = zip(*examples[start : start + TUNED_MICRO_BATCH], strict=True)
                ids = pad(list(texts), -1)
                output = model(ids.clamp(min=0), (ids >= 0).long(), logits_to_keep=1)
                targets = torch.tensor(answers, device=device)[:, 0]
                loss = torch.nn.functional.cross_entropy(output.logits[:, -1].float(), targets)
                (loss * len(texts) / len(examples)).backward()
        else:
            ids = pad([text + answer for text, answer in examples], -1)
            labels = pad([[-100] * len(text) + answer for text, answer in examples], -100)
            model(ids.clamp(min=0), (ids >= 0).long(), labels=labels).loss.backward()
        update(optimizer)

    return step


def update(optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).item()
    optimizer.step()
    optimizer.zero_grad()


ARMS: dict[str, Callable[[torch.device], Step]] = {
    "Softprompt": partial(ours, "softprompt", 1),
    "Softprompt, s = 2": partial(ours, "softprompt", 2),
    "P-tuning": partial(ours, "p-tuning", 1),
    "Prefix": partial(ours, "prefix", 1),
    "PEFT, tuned": partial(peft, True),
    "PEFT, usual": partial(peft, False),
}


def time_arm(arm: str, work: list[Batch], device: torch.device) -> dict[str, float]:
    """Examples a second and peak memory: the process's on a CPU, the tensors' on a GPU."""
    step = ARMS[arm](device)
    step(work[0][:4])
    start = time.perf_counter()
    for rows in work:
        step(rows)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    return {"examples_per_second": sum(map(len, work)) / seconds, "peak_gb": peak / 1e9}


def profile_step(work: list[Batch], device: torch.device) -> dict[str, float]:
    """Where our Softprompt step spends its time on the host, in percent by kind of operation."""
    kinds = {"mm": "matrix products", "attention": "attention", "gelu": "GELU"}
    step = ARMS["Softprompt"](device)
    step(work[0][:4])
    with torch.profiler.profile() as profiler:
        step(work[0])
    spent = dict.fromkeys([*kinds.values(), "other"], 0.0)
    for event in profiler.key_averages():
        kind = next((name for part, name in kinds.items() if part in event.key), "other")
        spent[kind] += event.self_cpu_time_total
    return {kind: 100 * total / sum(spent.values()) for kind, total in spent.items()}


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


def measure(task: Task, device: torch.device, steps: int, rounds: int, **_: str) -> dict[str, Any]:
    rows = task.train.to_list()
    work = [[rows[i] for i in batch] for batch in batches(len(rows), BATCH_SIZE, steps, seed=0)]
    timings: dict[str, list[dict[str, float]]] = {arm: [] for arm in ARMS}
    for _round in range(rounds):  # the arms take turns, so that a slow spell is shared among them
        for arm in ARMS:
            timings[arm].append(in_new_process(time_arm, arm, work, device))
            print(f"{arm}: {timings[arm][-1]['examples_per_second']:.2f} examples a second")
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    return {
        "precision": resolve_precision("auto", device),
        "arms": timings,
        "profile_percent": in_new_process(profile_step, work, device),
        "product_gflops": {name: product_rate(dtype, device) for name, dtype in dtypes.items()},
    }


def summarize(metrics: dict[str, Any]) -> pd.DataFrame:
    """The median speed over the rounds, the highest peak, and the ratios between the arms."""
    table = pd.DataFrame(
        {
            "examples/s": statistics.median(t["examples_per_second"] for t in timings),
            "peak GB": max(t["peak_gb"] for t in timings),
        }
        for timings in metrics["arms"].values()
    ).set_axis(list(metrics["arms"]))
    for base in ("PEFT, usual", "PEFT, tuned", "Softprompt"):
        table[f"× {base}"] = table["examples/s"] / table.loc[base, "examples/s"]
    return table.round(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data-dir", help="else $COREGATE_DATA, else the Hugging Face hub")
    parser.add_argument("--runs-dir", default=project_root() / "figures" / "runs")
    parser.add_argument("--again", action="store_true", help="measure even if there is a record")
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")

    device = resolve_device(args.device)
    options = {"hardware": hardware(device), "steps": args.steps, "rounds": args.rounds}
    job = Measurement("cb", "speed", partial(measure, device=device), options)
    (record,) = sweep(
        [job], args.runs_dir, data_dir=args.data_dir, retrain=args.again, progress=False
    )
    print(f"\n{record.provenance['hardware']}; precision {record.metrics['precision']}")
    print(summarize(record.metrics).to_string())
    for title, key in (("Softprompt's time, %", "profile_percent"), ("GFLOP/s", "product_gflops")):
        print(f"{title}:", ", ".join(f"{name} {x:.0f}" for name, x in record.metrics[key].items()))


if __name__ == "__main__":
    main()
