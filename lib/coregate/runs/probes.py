"""What a run measures before its weights are gone: its held-out curve, its OSGR, and its gate.

What is measured during training goes into the history, which a checkpoint keeps.
"""

from collections.abc import Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax, softmax
from torch.nn.functional import normalize

from coregate.classifier.engine import forward, packing
from coregate.classifier.prompt_classifier import PromptClassifier
from coregate.data.rows import Row
from coregate.data.splits import with_variants
from coregate.data.tasks import load_task
from coregate.runs.jobs import Osgr
from coregate.runs.record import array_to_json

History = Sequence[dict[str, Any]]
SHOWN_ROWS = 8  # IGATE Figure 2
SHOWN_CHANNELS = 32
JITTER = 1e-5  # far below the differences between rows


def held_out_scores(
    model: PromptClassifier, test: Sequence[Row], dev: Sequence[Row] | None
) -> dict[str, Any]:
    """One point of a curve: the test rows' scores, and the dev rows' log-loss."""
    entry = {"held_out_scores": model.label_scores(test).to_numpy().tolist()}
    if dev:
        log_probabilities = log_softmax(model.label_scores(dev).to_numpy(), axis=1)
        of_truth = log_probabilities[range(len(dev)), [row["label"] for row in dev]]
        entry["dev_log_loss"] = float(-of_truth.mean())
    return entry


def curve(history: History) -> dict[str, Any]:
    """The points of a curve, as each label's score less the first label's, in fp16."""
    measured = [entry for entry in history if "held_out_scores" in entry]
    scores = np.array([entry["held_out_scores"] for entry in measured])  # (steps, rows, labels)
    return {
        "steps": [entry["step"] for entry in measured],
        "log_odds": array_to_json(scores[..., 1:] - scores[..., :1], "float16"),
    }


def osgr_losses(
    model: PromptClassifier, osgr: Osgr, step: int, train: Sequence[Row], test: Sequence[Row]
) -> dict[str, Any]:
    """The losses after `step` that it, or the next step, needs. Every row is read alone."""
    window = osgr.window(model.settings, len(train))
    entry: dict[str, Any] = {}
    for name, measured in (("batch_loss", step), ("next_batch_loss", step + 1)):
        if measured in window:
            entry[name] = model.loss([train[i] for i in model.batches[measured - 1]])
    if entry:
        losses = model.losses(test)
        entry["validation_loss"] = float(losses.mean())
        if step in (window[0] - 1, window[-1]):
            entry["row_losses"] = losses.tolist()
    return entry


def osgr_drops(history: History) -> dict[str, list[float]]:
    """How far each measured step lowered the two losses, and the whole window each test row's."""
    steps = [(before, after) for before, after in pairwise(history) if "batch_loss" in after]
    ends = zip(steps[0][0]["row_losses"], steps[-1][1]["row_losses"], strict=True)
    return {
        "steps": [after["step"] for _, after in steps],
        "batch_drops": [a["next_batch_loss"] - b["batch_loss"] for a, b in steps],
        "validation_drops": [a["validation_loss"] - b["validation_loss"] for a, b in steps],
        "row_drops": [round(before - after, 7) for before, after in ends],
    }


def gate(
    model: PromptClassifier, test: Sequence[Row], fields: Sequence[str], scores: np.ndarray
) -> dict[str, Any]:
    """The gate's values on the test rows, and what changes when a row is not given its own.

    `scores` are the model's own on `test`. docs/formats.md lists the keys.
    """
    gates = model.gate_values(test)  # (rows, D)
    order = np.random.default_rng(0).permutation(len(test))
    donors = np.roll(order, 1)[order.argsort()]  # one cycle, so that no row keeps its own gate

    def replaced(values: np.ndarray) -> dict[str, Any]:
        is_constant = (values == gates).all()
        other = scores if is_constant else model.label_scores(test, gate_values=values).to_numpy()
        moved = np.abs(softmax(other, axis=1) - softmax(scores, axis=1)).max()
        return {
            "predictions": other.argmax(1).tolist(),
            "largest_move": _rounded(moved),
            "log_odds": array_to_json(other[:, 1:] - other[:, :1], "float16"),
        }

    mean = gates.mean(0, np.float64, keepdims=True).astype(gates.dtype)
    controls = {"swapped": gates[donors], "averaged": mean}
    if model.precision == "bf16":  # any change rounds differently; this shows how much that does
        controls["jittered"] = gates + JITTER * np.random.default_rng(0).normal(size=gates.shape)
    replacements = {name: replaced(values) for name, values in controls.items()}
    for name in replacements.keys() - {"swapped"}:
        del replacements[name]["log_odds"]
    by_channel = gates if gates.ndim == 2 else gates[:, 0]  # a per-token gate's first vector
    shown = np.sort(order[:SHOWN_ROWS])
    sample = load_task("sample-paraphrase")
    texts = cycle(sample.validation[0][field] for field in sample.fields)
    pair = with_variants(dict(zip(fields, texts, strict=False)), fields)
    return {
        "rows": shown.tolist(),
        "values": _rounded(by_channel[shown, :SHOWN_CHANNELS]),
        "mean": _rounded(by_channel.mean(0, np.float64)),
        "std": _rounded(by_channel.std(0, np.float64)),
        **replacements,
        "cosine": prompt_cosines(model, pair),
    }


@torch.no_grad()
def prompt_cosines(model: PromptClassifier, row: Row) -> dict[str, Any]:
    """IGATE Figure 3: the cosine of each prompt vector with each text token's word embedding,
    before the gate and after it. Both are (prompt vectors, tokens)."""
    network = model.network
    (example,) = model.encoder.encode([row])
    batch = packing.collate([network.head.scoring_sequence(example)], False, model.device)
    words = forward.word_embeddings(model.backbone, batch, network.placeholder)
    before = forward.with_prompt(words, model.prompt(), batch)[example.prompt_positions].cpu()
    after = before * network.without_dropout().gate_values([example])[0]
    text = example.positions("field")
    tokens = normalize(words[text]).cpu()
    return {
        "tokens": [model.tokenizer.decode([example.ids[position]]) for position in text],
        "before": _rounded(normalize(before) @ tokens.T),
        "after": _rounded(normalize(after) @ tokens.T),
    }


def _rounded(values: Any) -> Any:
    return np.array(values.tolist()).round(5).tolist()
