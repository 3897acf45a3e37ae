"""A dry run: the hours, memory and downloads that a grid needs. It reads no data and no weights."""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import pandas as pd
from IPython.display import display

from coregate.data.catalog import BENCHMARKS, task_title
from coregate.data.tasks import Task, built_in_name
from coregate.runs import Executor, Run
from coregate.runs.jobs import Job
from coregate.tables.writing import write_table
from coregate.utils.files import shown_path

# Sustained on one data-centre GPU, where none is at hand to time.
ASSUMED_FLOPS = {"fp32": 15e12, "bf16": 100e12}


class Shape(NamedTuple):
    """A transformer's size."""

    layers: int
    width: int
    vocabulary: int

    @property
    def block_weights(self) -> int:
        """The weights that every token is multiplied by."""
        return 12 * self.layers * self.width**2


# So that the papers' grids are priced before anything is downloaded. GPT-J has two embeddings.
_SHAPES = {
    "openai-community/gpt2-xl": Shape(48, 1600, 50257),
    "EleutherAI/gpt-j-6b": Shape(28, 4096, 2 * 50400),
    "FacebookAI/roberta-large": Shape(24, 1024, 50265),
}


def check_device(device: Any, executor: Executor) -> None:
    """Refuse to train the `paper` profile on a CPU that nobody asked for."""
    from coregate.utils.devices import resolve_device

    if executor.kind != "slurm" and device == "auto" and resolve_device(device).type == "cpu":
        raise ValueError(
            "The paper profile needs a GPU, and torch finds none. Install torch for your "
            'driver, take the profile "cpu", or set device="cpu" to train here for weeks.'
        )


def show(
    jobs: Sequence[Job], missing: Sequence[Job], device: Any, executor: Executor, listing: Path
) -> None:
    """Show a line for each model and task, and write one for each job to `listing`."""
    from coregate.utils.devices import resolve_device

    due, unique = {job.key for job in missing}, {job.key: job for job in jobs}
    recorded = len(unique) - len(due)
    print(f"Dry run: {len(unique):,} asked for, {recorded:,} recorded, {len(due):,} to run.")
    if not unique:
        return
    here = None if executor.kind == "slurm" else resolve_device(device)
    table = pd.DataFrame(_describe(job, key in due, here) for key, job in unique.items())
    write_table(table, listing)

    # A CPU is timed with all its threads, so these are hours on the clock, and not core-hours.
    hours = "hours on this CPU" if here and here.type == "cpu" else "GPU hours"
    lines = table.groupby(["model", "task"], sort=False).agg(
        runs=("name", "size"),
        **{"to run": ("to_run", "sum"), hours: ("hours", "sum")},
        **{"memory, GB": ("memory_gb", "max"), "download, GB": ("download_gb", "max")},
    )
    display(lines.round(1).rename(index=lambda name: PurePath(name).name, level="model"))
    how = "at an assumed " + " and ".join(
        f"{rate / 1e12:.0f} TFLOP/s in {precision}" for precision, rate in ASSUMED_FLOPS.items()
    )
    if here:
        how = f"from a few steps timed on {here}, with random weights of each model's width"
    print(f"In all about {table['hours'].sum():,.1f} {hours}, {how}.")
    if any(not isinstance(job, Run) for job in missing):
        print("Measurements are counted, but their hours are not estimated.")
    print(f"Each run is listed with its settings in {shown_path(listing)}.")


def operations(run: Run) -> float:
    """A weight costs two operations a token forward, two back, and two for its own gradient."""
    settings, task = run.settings, run.task
    about = BENCHMARKS[built_in_name(task) or "sample-nli"]  # a user's texts are taken to be short
    (rows, test_rows), classes = about.rows, len(about.labels)
    if isinstance(task, Task):
        rows, test_rows, classes = len(task.train), len(task.validation), len(task.labels)
    length = min(about.tokens, settings.max_length)
    if run.holdout:
        rows, test_rows = max(1, rows - run.holdout), run.holdout
    choice = run.draw or run.split
    if choice:
        rows = run.draw.train_rows if run.draw else run.split.shots * classes  # type: ignore[union-attr]
        test_rows = min(test_rows, choice.test_rows or test_rows)
    steps, per_epoch = settings.steps_for(rows) * settings.trains, settings.steps_per_epoch(rows)

    is_exact = settings.objective == "exact" and settings.sequence_size > 2
    passes = 2 if is_exact or settings.prompt == "dart" else 1
    scorings = 1 if settings.gate in ("none", "constant") else 3
    scorings += steps // run.curve.every if run.curve else 0
    scorings += run.osgr.steps if run.osgr else 0
    scored = test_rows * scorings
    if run.split:
        scored += rows * steps // (settings.eval_every or per_epoch)  # dev is as large as train
    trained = passes * steps * rows / per_epoch
    per_weight = (6 if settings.train_backbone else 4) * trained + 2 * scored
    return _shape(settings.model).block_weights * per_weight * length


def _describe(job: Job, due: bool, device: Any) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": job.name,
        "model": "measurements",
        "task": task_title(job.task_name),
    }
    row |= {"to_run": due, "hours": 0.0, "memory_gb": 0.0, "download_gb": 0.0}
    if not isinstance(job, Run):
        return row
    settings = job.settings
    if due:
        shape = _shape(settings.model)
        precision = settings.computes_in
        rate = (
            _measured_rate(shape.width, precision, device) if device else ASSUMED_FLOPS[precision]
        )
        embeddings = shape.vocabulary * shape.width
        block_bytes = 16 if settings.train_backbone else 2 if precision == "bf16" else 4
        memory = block_bytes * shape.block_weights + max(4, block_bytes) * embeddings
        memory += 16 * 14 * shape.width**2  # P-tuning's encoder, with its gradient and moments
        memory += 56 * shape.layers * shape.width * 512  # a small pass; more is used if it is free
        row["hours"], row["memory_gb"] = operations(job) / rate / 3600, memory / 1e9
        row["download_gb"] = 4 * (shape.block_weights + embeddings) / 1e9
    return row | {"split": job.split and job.split.seed} | settings.to_json()


@cache
def _shape(model: str) -> Shape:
    if model in _SHAPES:
        return _SHAPES[model]
    from coregate.classifier.engine.loading import inspect_model

    config = inspect_model(model)[0].get_text_config()
    return Shape(config.num_hidden_layers, config.hidden_size, config.vocab_size)


@cache
def _measured_rate(width: int, precision: str, device: Any) -> float:
    """The operations a second in our training steps, on a few random GPT-2 blocks of this width."""
    import torch
    from transformers import AutoModelForCausalLM, GPT2Config

    from coregate.classifier.engine import attention, heads, loading, network
    from coregate.models.prompts import Softprompt
    from coregate.models.sequence import Example

    on_cpu = device.type == "cpu"
    shape, rows = Shape(2 if on_cpu else 6, width, 256), 4 if on_cpu else 32
    sizes = {"n_embd": width, "n_layer": shape.layers, "n_head": max(1, width // 64)}
    config = GPT2Config(vocab_size=shape.vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
    with torch.device(device):
        backbone = AutoModelForCausalLM.from_config(config, attn_implementation=attention.PACKED)
    loading.prepare(backbone.requires_grad_(False).eval(), precision, trainable=False)
    prompt = Softprompt.build(1, backbone, ()).to(device)
    model = network.Network(
        prompt, None, heads.CausalHead(backbone, [[0]], 0, 1), 0, precision, 10**6
    )
    batch = [Example([~0, *range(79)], ["soft"] + ["field"] * 79, 0, False)] * rows
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        model.backward(batch)  # which waits for the device, since it returns the loss
        seconds.append(time.perf_counter() - start)
    # The last block's MLP, two thirds of its weights, runs only at the answers.
    return 4 * 80 * rows * (shape.block_weights - 8 * width**2) / min(seconds)
