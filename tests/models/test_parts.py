"""The papers' ideas as plain parts, each against a reference that is written another way."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from coregate import InstanceGate, OsgrMeter, SimilaritySampler
from coregate.classifier import samplers
from coregate.models.sampling import PARTNERS
from support import ROOT


def gate_by_hand(gate, words):
    """Eq. 3 for one unpadded example, (T, D), with a window written out at every position."""
    pooled = []
    for layer in gate.convolutions:
        size = layer.weight.shape[-1]
        windows = F.pad(words, (0, 0, size // 2, size // 2)).unfold(0, size, 1)  # (T, D, size)
        pooled.append((torch.einsum("tds,ods->to", windows, layer.weight) + layer.bias).amax(0))
    return (gate.dense.weight @ torch.cat(pooled) + gate.dense.bias).sigmoid()


@pytest.mark.parametrize("padding", [0.0, 1e4, math.nan])
def test_padding_on_either_side_never_changes_a_row_s_weights(padding):
    torch.manual_seed(0)
    gate, words = InstanceGate(8), torch.randn(3, 9, 8)
    mask = torch.tensor([[1] * 9, [1] * 2 + [0] * 7, [0] * 4 + [1] * 5])
    expected = [gate_by_hand(gate, row[own.bool()]) for row, own in zip(words, mask, strict=True)]
    weights = gate(words.masked_fill(mask[..., None] == 0, padding), mask)
    torch.testing.assert_close(weights, torch.stack(expected))
    weights.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in gate.parameters())


@pytest.mark.parametrize("options", [{}, {"cnn": False}, {"dense": False}, {"standardize": True}])
@pytest.mark.parametrize("of_gate", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("of_words", [torch.float32, torch.bfloat16])
def test_the_gate_works_in_bf16(options, of_gate, of_words):
    torch.manual_seed(0)
    gate, words, mask = InstanceGate(8, **options), torch.randn(2, 5, 8), torch.ones(2, 5)
    expected = gate(words, mask).to(of_words)
    found = gate.to(of_gate)(words.to(of_words), mask)
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(None, "attention_mask"), (torch.ones(2, 4), "attention_mask"), (torch.zeros(2, 5), "Row 0")],
)
def test_the_gate_refuses_to_guess_what_is_padding(mask, message):
    with pytest.raises(ValueError, match=message):
        InstanceGate(8)(torch.randn(2, 5, 8), mask)


VECTORS = np.random.default_rng(0).normal(size=(44, 6)).astype("float32")
UNIT = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)


@pytest.mark.parametrize("partner", PARTNERS)
def test_each_anchor_s_partner_is_among_the_wanted_unused_rows(partner):
    order = list(SimilaritySampler(torch.tensor(VECTORS, requires_grad=True), 8, partner))
    assert sorted(order) == list(range(44))
    for start in range(0, 44, 8):
        anchors, partners = order[start : start + 8 : 2], order[start + 1 : start + 8 : 2]
        unused = set(order[start:]) - set(anchors)
        for anchor, chosen in zip(anchors, partners, strict=True):
            ranked = sorted(unused, key=(UNIT @ UNIT[anchor]).__getitem__, reverse="max" in partner)
            assert ranked.index(chosen) < (len(unused) / 10 if "pct" in partner else 1)
            unused.remove(chosen)


@pytest.mark.parametrize("partner", PARTNERS)
def test_an_epoch_s_pairs_are_the_classifier_s_however_it_is_reached(partner):
    rows = samplers.TrainingRows(np.zeros(44), [""] * 44, lambda: UNIT)
    epochs = np.concatenate(list(samplers.batches(rows, 8, 18, 7, partner))).reshape(3, 44).tolist()
    sampler = SimilaritySampler(UNIT, 8, partner, seed=7)
    for epoch in (2, 0, 1, 1):
        sampler.set_epoch(epoch)
        assert list(sampler) == epochs[epoch]
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((UNIT, 8, "standard"), "partner"), ((UNIT, 1), "batch_size"), ((UNIT[0],), r"\(rows, D\)")],
)
def test_the_sampler_names_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        SimilaritySampler(*arguments)


def test_the_meter_divides_the_summed_drops():
    """Each step halves the way to the batch's optimum at 0. The validation rows' is at 1."""
    weight = torch.tensor(8.0)
    meter = OsgrMeter(lambda: (weight - 1) ** 2)
    assert math.isnan(meter.ratio)
    for _ in range(2):
        with meter.step(lambda: weight**2):
            weight.div_(2)
    with pytest.raises(ZeroDivisionError), meter.step(lambda: weight**2):
        raise ZeroDivisionError
    assert meter.drops.to_dict("list") == {"batch_drop": [48, 12], "validation_drop": [40, 8]}
    assert meter.ratio == 48 / 60


def test_each_part_s_file_runs_with_nothing_else_of_coregate():
    program = "import runpy, sys; sys.modules['coregate'] = None; "
    program += "[runpy.run_path(path) for path in sys.argv[1:]]"
    files = ["trainer.py", "models/gate.py", "models/sampling.py", "models/osgr.py"]
    subprocess.run(
        [sys.executable, "-P", "-c", program, *files], cwd=ROOT / "lib/coregate", check=True
    )


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_manual_s_examples_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/parts.md").read_text()):
        exec(example, namespace)
    assert namespace["meter"].drops["batch_drop"].item() > 0
    assert namespace["logits"].shape[:2] == namespace["mask"].shape
    assert list(tmp_path.glob("tuned/*/adapter_model.safetensors"))
