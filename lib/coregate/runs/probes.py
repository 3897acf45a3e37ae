"""What a gated run measures before its weights are gone, so that figures redraw without them."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from coregate.classifier import PromptClassifier
from coregate.data.fewshot import with_variants
from coregate.data.rows import Row
from coregate.data.tasks import load_task
from coregate.engine import forward, packing

SHOWN_ROWS = 8  # IGATE Figure 2
SHOWN_CHANNELS = 32
JITTER = 1e-5  # far below the differences between rows


def gate_probes(
    model: PromptClassifier, test: Sequence[Row], fields: Sequence[str], probabilities: np.ndarray
) -> dict[str, Any]:
    """The gate's values on the test rows, and what changes when a row is not given its own.

    `probabilities` are the model's own on `test`. docs/records.md lists the keys.
    """
    gates = model.gate_values(test)  # (rows, D)
    order = np.random.default_rng(0).permutation(len(test))
    donors = np.roll(order, 1)[order.argsort()]  # one cycle, so that no row keeps its own gate

    def replaced(values: np.ndarray) -> dict[str, Any]:
        unchanged = (values == gates).all()  # a constant gate
        found = probabilities
        if not unchanged:
            found = model.predict_proba(test, gate_values=values).to_numpy()
        moved = np.abs(found - probabilities).max()
        return {"predictions": found.argmax(1).tolist(), "largest_move": _rounded(moved)}

    mean = gates.mean(0, np.float64, keepdims=True).astype(gates.dtype)
    controls = {"swapped": gates[donors], "averaged": mean}
    if model.precision == "bf16":  # any change rounds differently; this shows how much that does
        controls["jittered"] = gates + JITTER * np.random.default_rng(0).normal(size=gates.shape)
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
        **{name: replaced(values) for name, values in controls.items()},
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
    return np.array(values.tolist()).round(6).tolist()
