"""Making one job's record: what is checked first, the training, and where it was done."""

import platform
import subprocess
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coregate.classifier.encoding import Encoder, TruncationWarning
from coregate.classifier.engine.loading import inspect_model
from coregate.classifier.prompt_classifier import PromptClassifier
from coregate.classifier.template import Template
from coregate.data.splits import with_variants
from coregate.data.tasks import Task
from coregate.runs import probes
from coregate.runs.jobs import Job, Measurement, Run, digest, model_revision
from coregate.runs.record import FORMAT, Record, array_to_json
from coregate.utils.files import hub_commit

_PACKAGES = ("coregate", "torch", "transformers", "datasets", "sentence-transformers", "numpy")
_inspect = cache(inspect_model)


def check(job: Job, task: Task) -> None:
    """Raise ValueError for whatever can be seen to be wrong without loading any weights."""
    if not isinstance(job, Run):
        return
    settings, fields = job.settings, list(task.fields)
    if job.split:
        fields = list(with_variants(dict.fromkeys(fields, ""), task.fields))
    missing = [c for c in Template.parse(settings.template).columns if c not in fields]
    if missing:
        raise ValueError(f"The template reads {missing}, but {task.name} has the fields {fields}.")
    if job.split and job.holdout:
        raise ValueError("A few-shot run takes no holdout; pilot on a Draw of as many rows.")
    if not job.split and (settings.eval_every or settings.patience):
        raise ValueError(
            "eval_every and patience need the dev rows of a few-shot split, and this run has none. "
            "Give it a split, or follow it with curve=Curve(every)."
        )
    ids = list(range(len(task.labels)))
    if list(settings.label_words) != ids or settings.label_column != "label":
        raise ValueError(
            f"A run on {task.name} needs label_words for the label ids {ids}, in that order "
            f"({', '.join(task.labels)}), and the default label_column."
        )
    task = job.rows(task)
    if not len(task.validation):
        raise ValueError(f"{task.name} has no validation rows to score.")
    if job.curve and not settings.trains:
        raise ValueError("A curve follows the training, and this run trains nothing.")
    if job.osgr:
        job.osgr.window(settings, len(task.train))
    config, tokenizer = _inspect(settings.model)
    encoder, size = Encoder(settings, tokenizer, config), settings.sequence_size
    if size * settings.max_length > encoder.positions:  # only then can a sequence overflow
        for part, rows in task.splits.items():
            encoder.check_fits(encoder.encode(rows.to_list()), size if part == "train" else 1)


def make(
    job: Job,
    task: Task,
    device: torch.device,
    advance: Callable[[float], object] = lambda share: None,
    checkpoint_dir: Path | None = None,
    precision: str | None = None,
) -> Record:
    """Do a job, and tell `advance` each share of it that is done.

    `precision` replaces a run's own, so that a record is retrained as it was made.
    """
    start, key, task = time.perf_counter(), job.key, job.rows(task)
    config = {"task": task.name, **job.row_choice(), **job.request()}
    rows = {"test" if part == "validation" else part: len(x) for part, x in task.splits.items()}
    data: dict[str, Any] = {"name": task.name, "fingerprint": task.fingerprint}
    data |= {"classes": task.labels, "rows": rows}
    if job.split or job.draw:
        data["test_fingerprint"] = task.test_fingerprint
    record = Record(FORMAT, "measurement", config, {}, data, provenance(device))
    if isinstance(job, Measurement):
        record = replace(record, metrics=job.measure(task, **job.options))
    elif isinstance(job, Run):
        config |= {"holdout": job.holdout, "settings": job.settings.to_json()}
        settings = job.settings
        if precision:
            settings = replace(settings, precision=precision)
        model = PromptClassifier(**vars(settings), device=device, progress=False)
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):  # it is counted
            if settings.trains:
                _train(model, job, task, advance, checkpoint_dir)
            record = _scored(replace(record, kind="run"), model, job, task)
    commits = {name: hub_commit(name) for name in job.models()}
    commits = {name: commit for name, commit in commits.items() if commit}
    record.provenance.update(
        key=key, commits=commits, seconds=round(time.perf_counter() - start, 1)
    )
    return record


def _train(
    model: PromptClassifier,
    run: Run,
    task: Task,
    advance: Callable[[float], object],
    checkpoint_dir: Path | None,
) -> None:
    train, test = task.train.to_list(), task.validation.to_list()
    dev = task.dev.to_list() if "dev" in task.splits else None

    def on_step(entry: dict[str, Any]) -> None:
        step, steps = entry["step"], len(model.batches)
        if run.osgr:
            entry |= probes.osgr_losses(model, run.osgr, step, train, test)
        if run.curve and (step % run.curve.every == 0 or step == steps):
            entry |= probes.held_out_scores(model, test, dev)
        advance(0.9 / steps)  # the rest is the scoring

    model.fit(
        train,
        dev if run.split else None,
        on_step=on_step,
        checkpoint_dir=checkpoint_dir,
        keep_checkpoint=checkpoint_dir is not None,  # scoring can take long too
    )


def _scored(record: Record, model: PromptClassifier, run: Run, task: Task) -> Record:
    """`record`, which says what was asked for, filled in with what came of it."""
    settings, history, test = model.settings, model.history, task.validation.to_list()
    on_dev = f"dev_{settings.dev_metric}"
    dev_scores = [entry[on_dev] for entry in history if on_dev in entry]
    if run.curve and len(dev_scores) <= 1:  # the curve has just scored these weights
        scores = np.array(history[-1]["held_out_scores"])
    else:
        scores = model.label_scores(test).to_numpy()
    record = replace(record, labels=[row["label"] for row in test]).with_scores(scores)

    record.metrics["trained_parameters"] = model.trained_parameters
    if dev_scores:
        record.metrics["dev_score"] = max(dev_scores)
    record.data["truncated"] = {
        "test" if part == "validation" else part: sum(
            example.truncated for example in model.encoder.encode(rows.to_list())
        )
        for part, rows in task.splits.items()
    }
    record.probes["order"] = digest(model.batches)
    if run.osgr:
        record.probes["osgr"] = probes.osgr_drops(history)
    if run.curve:
        record.probes["curve"] = probes.curve(history)
    if model.gate is not None:
        record.probes["gate"] = probes.gate(model, test, task.fields, scores)
    elif settings.prompt_fills == "slots" and not settings.train_backbone:
        record.probes["prompt"] = array_to_json(model.prompt().detach().cpu().numpy())
    record.provenance.update(
        precision=model.precision,
        token_budget=model.token_budget,
        model_revision=model_revision(settings.model),
        **({"resumed_at": model.resumed_at} if model.resumed_at else {}),
    )
    numbers = [
        {name: _short(x) for name, x in entry.items() if not isinstance(x, list)}
        for entry in history
    ]
    return replace(record, history=numbers)


def _short(number: float) -> float:
    return number if isinstance(number, int) else float(f"{number:.6g}")


def provenance(device: torch.device) -> dict[str, Any]:
    """The code, the libraries and the hardware, as they are now. None of it enters a key."""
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
        options: dict[str, Any] = {"capture_output": True, "text": True, "check": True}
        return subprocess.run(["git", *arguments], cwd=Path(__file__).parents[1], **options).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # not merely installed inside a checkout
        modified = "-modified" if git("status", "--porcelain", ".") else ""
        return git("rev-parse", "HEAD").strip() + modified
    except (OSError, subprocess.CalledProcessError):
        return None
