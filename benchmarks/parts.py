"""The measurements of the speed notebook. Every arm runs in a process of its own."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import timing
from arms import Ours, Peft, UsualIgate, WithTrainer, on_the_plain_path
from coregate import Settings, Task, write_table
from coregate.data.rows import Row
from coregate.experiments import core_settings, igate_settings
from coregate.utils.devices import fastest_precision
from coregate.utils.progress import quiet_loading

SOFT, PAIRS = {"prompt": "softprompt"}, {"prompt": "softprompt", "sequence_size": 2}
GATED = {"method": "p-tuning", "gate": "trained"}
# For each arm: what builds it, and its arguments for core_settings or igate_settings.
ARMS = {
    "Softprompt": (Ours, SOFT),
    "P-tuning": (Ours, {"prompt": "p-tuning"}),
    "Prefix": (Ours, {"prompt": "prefix"}),
    "Softprompt, plain path": (on_the_plain_path, SOFT),
    "PEFT, tuned": (partial(Peft, tuned=True), SOFT),
    "PEFT, usual": (partial(Peft, tuned=False), SOFT),
    "IGATE": (Ours, GATED),
    "IGATE, usual": (UsualIgate, GATED),
    **{
        f"{name}, {adapter}, {scored}": (
            partial(
                WithTrainer, name=name, lora=adapter == "LoRA", all_scored=scored == "all text"
            ),
            SOFT,
        )
        for name in ("CoReTrainer", "Trainer", "SFTTrainer")
        for adapter in ("LoRA", "soft prompt")
        for scored in ("answers", "all text")
    },
    **{name: (Ours, PAIRS | {"objective": name}) for name in ("core", "attuning", "filtering")},
    "six demonstrations": (partial(Ours, demonstrations=6), PAIRS),
    "zero-shot": (Ours, PAIRS),
}


def compare(
    task: Task,
    device: torch.device,
    model: str,
    arms: Sequence[str],
    batch_size: int,
    steps: int,
    predicted: int,
    fp32_only: bool = False,
    **_: object,
) -> dict:
    """Time the arms on the same rows, and profile the first. A size of 0 leaves its phase out."""
    rows = task.train.shuffle(seed=0).select(np.arange(batch_size * (steps + 1)) % len(task.train))
    *batches, extra = (rows.to_list()[i :: steps + 1] for i in range(steps + 1))
    unseen = task.validation.select(range(predicted)).to_list()
    timings, rates = [], {}
    for precision in ["fp32"] if fp32_only else dict.fromkeys([fastest_precision(device), "fp32"]):
        rates[precision] = timing.product_rate(precision, device)
        for name in (name for name in arms if precision == "fp32" or "usual" not in name):
            arm, options = ARMS[name]
            settings_of = igate_settings if "gate" in options else core_settings
            settings = settings_of("paper", model, task.name, precision=precision, **options)
            work = unseen, batches, extra if name == arms[0] else ()
            timed = partial(timing.time_arm, partial(arm, settings, device), device, *work)
            timings.append({"arm": name, "precision": precision} | timing.in_new_process(timed))
    return {"arms": timings, "product_gflops": rates}


def scaling(task: Task, device: torch.device, files: Sequence[Sequence[int]], **_: object) -> dict:
    """Predict files of so many rows and characters with a tiny model, so that the reading shows."""
    texts = list(task.train[task.fields[0]])
    with tempfile.TemporaryDirectory() as folder:
        _save_random(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1), folder)
        timings = []
        for rows, characters in files:
            column = [text * (1 + characters // len(text)) for text in np.resize(texts, rows)]
            write_table(pd.DataFrame({"text": column}), Path(folder, "rows.csv"))
            size = {"rows": rows, "longest_field": max(map(len, column))}
            timings.append(size | timing.in_new_process(partial(_predict_file, folder, device)))
    return {"table": timings}


def large(task: Task, device: torch.device, shapes: Sequence[Sequence], **_: object) -> dict:
    """One step of P-tuning with CoRe on random weights, with gradient checkpointing and without."""
    rows, timings = task.train.select(range(4)).to_list(), []
    for name, width, heads, layers in shapes:
        kind = transformers.GPTJConfig if name == "GPT-J" else transformers.GPT2Config
        with tempfile.TemporaryDirectory() as folder:
            config = kind(n_embd=width, n_head=heads, n_layer=layers)
            timing.in_new_process(partial(_save_random, config, folder))
            settings = core_settings("paper", folder, task.name, "p-tuning", 2)
            step = timing.in_new_process(partial(_large_step, settings, device, rows))
        timings.append({"shape": name, "layers": layers} | step)
    return {"table": timings}


def _save_random(config: object, folder: str) -> None:
    with quiet_loading():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)


def _predict_file(folder: str, device: torch.device) -> dict:
    model = Ours(Settings(folder, "{soft} {text}{answer}", {0: "no", 1: "yes"}), device).model
    model.predict(["To warm up."] * 200)
    seconds = timing.seconds_of(model.predict, Path(folder, "rows.csv"), device)
    return {"seconds": seconds, "peak_gb": timing.peak_gb(torch.device("cpu"))}


def _large_step(settings: Settings, device: torch.device, rows: list[Row]) -> dict:
    arm = Ours(replace(settings, learning_rate=2e-4), device, gradient_checkpointing=True)
    model = arm.model
    arm.train([rows[0] | dict.fromkeys(model.encoder.template.columns, "A")])  # AdamW's moments
    step = {"precision": model.precision}
    step["weights_gb"] = sum(weight.nbytes for weight in model.backbone.parameters()) / 1e9
    for name, checkpointing in (("checkpointed", True), ("plain", False)):  # the lower peak first
        model.gradient_checkpointing = checkpointing
        step[f"{name}_seconds"] = timing.seconds_of(arm.train, rows, device)
        step[f"{name}_gb"] = timing.peak_gb(device)
    assert all(weight.isfinite().all() for weight in model.prompt.parameters())
    return step
