"""Training a run, and what its record keeps."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from coregate.classifier import PromptClassifier
from coregate.data.encoding import TruncationWarning
from coregate.data.rows import Row
from coregate.data.tasks import Task
from coregate.metrics import classification_metrics
from coregate.runs.curve import ROW_SCORES
from coregate.runs.jobs import Advance, digest
from coregate.runs.osgr import ROW_LOSSES
from coregate.runs.probes import gate_probes
from coregate.runs.record import Record, array_to_json

if TYPE_CHECKING:
    from coregate.runs.run import Run


def train_and_score(
    run: "Run", task: Task, device: torch.device, advance: Advance, blank: Record
) -> Record:
    """`blank`, which says what was asked for, filled in with what came of it."""
    train, test = task.train.to_list(), task.validation.to_list()
    dev = task.dev.to_list() if "dev" in task.splits else None
    settings = run.settings
    if settings.precision == "auto":  # bf16's rounding would hide the drops that OSGR measures
        settings = replace(settings, precision=run.precision or ("fp32" if run.osgr else "auto"))
    model = PromptClassifier(**vars(settings), device=device, progress=False)
    truncated = {
        part: sum(example.truncated for example in model.encoder.encode(rows))
        for part, rows in (("train", train), ("dev", dev), ("test", test))
        if rows is not None
    }
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):  # counted above
        if settings.trains:
            _fit(run, model, train, dev, test, advance)
        scores = torch.tensor(_final_scores(run, model, test))  # (rows, labels)
        probabilities = scores.softmax(1).numpy()
        probes = {"probabilities": probabilities.round(4).tolist()}
        probes |= {"scores": array_to_json(scores.numpy()), "order": digest(model.batches)}
        if run.osgr:
            probes["osgr"] = run.osgr.drops(model.history)
        if run.curve:
            probes["curve"] = run.curve.collect(model.history)
        if model.gate is not None:
            probes["gate"] = gate_probes(model, test, task.fields, probabilities)
        elif settings.prompt_fills == "slots" and not settings.train_backbone:
            probes["prompt"] = array_to_json(model.prompt().detach().cpu().numpy())

    predictions, labels = probabilities.argmax(1).tolist(), [row["label"] for row in test]
    of_truth = probabilities[np.arange(len(test)), labels].clip(min=1e-12)
    metrics = classification_metrics(predictions, labels, len(task.labels))
    metrics["log_loss"] = float(-np.log(of_truth).mean())
    metrics["trained_parameters"] = model.trained_parameters
    name = f"dev_{settings.dev_metric}"
    if dev_scores := [step[name] for step in model.history if name in step]:
        metrics["dev_score"] = max(dev_scores)
    how = {"precision": model.precision, "token_budget": model.token_budget}
    how |= {"resumed_at": model.resumed_at} if model.resumed_at else {}
    return replace(
        blank,
        metrics=metrics,
        data=blank.data | {"truncated": truncated},
        provenance=blank.provenance | how,
        predictions=predictions,
        labels=labels,
        history=[
            {name: _short(x) for name, x in step.items() if name not in (ROW_LOSSES, ROW_SCORES)}
            for step in model.history
        ],
        probes=probes,
    )


def _final_scores(run: "Run", model: PromptClassifier, test: list[Row]) -> np.ndarray:
    if run.curve and not run.split:  # the curve has just scored these weights
        return np.array(model.history[-1][ROW_SCORES])
    return model.label_scores(test).to_numpy()


def _fit(
    run: "Run",
    model: PromptClassifier,
    train: list[Row],
    dev: list[Row] | None,
    test: list[Row],
    advance: Advance,
) -> None:
    # A training row costs about three test rows, and a gate's probes two more passes.
    cost = 3 * min(run.settings.batch_size, len(train))
    scoring = len(test) * (3 if model.gate is not None else 1)
    share = cost / (cost * run.settings.steps_for(len(train)) + scoring)

    def on_step(entry: dict[str, Any]) -> None:
        if run.osgr:
            entry |= run.osgr.measure(model, entry["step"], train, test)
        if run.curve:
            entry |= run.curve.measure(model, entry["step"], test, dev)
        advance(share)

    model.fit(
        train,
        dev if run.split else None,
        on_step=on_step,
        checkpoint_dir=run.checkpoint_dir,
        checkpoint_seconds=run.checkpoint_seconds,
        keep_checkpoint=run.checkpoint_dir is not None,  # scoring can take long too
    )


def _short(number: float) -> float:
    return number if isinstance(number, int) else float(f"{number:.6g}")
