"""Linear layers that multiply by oneDNN are still the same layers."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from coregate.classifier.engine import products

pytestmark = pytest.mark.skipif(not products._ON_X86, reason="needs an x86 processor")


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("shape", [(5, 6), (2, 3, 6), (6,)])
def test_outputs_gradients_and_counted_operations_are_torch_s(shape, trained):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(6, 7), Conv1D(4, 7), nn.Linear(4, 3, bias=False))
    ours = deepcopy(stock.requires_grad_(trained))
    products.speed_up(ours, "bf16")  # in which every layer is given over, on any processor
    values = torch.randn(shape)

    def run(model):
        x = values.clone().requires_grad_()
        inputs = [x, *(p for p in model.parameters() if trained)]
        with FlopCounterMode(display=False) as counter:
            (output := model(x)).square().sum().backward()
        return (output, *(tensor.grad for tensor in inputs)), counter.get_flop_counts()["Global"]

    (found, counts), (expected, stock_counts) = run(ours), run(stock)
    torch.testing.assert_close(found, expected)
    assert torch.ops.mkldnn._linear_pointwise in counts
    assert sum(counts.values()) == sum(stock_counts.values())
    assert list(ours.state_dict()) == list(stock.state_dict())


@pytest.mark.skipif(not products._HAS_BF16, reason="needs a processor with bf16")
def test_a_frozen_bf16_weight_is_arranged_again_when_it_changes():
    stock = nn.Sequential(nn.Linear(32, 48), Conv1D(16, 48)).bfloat16().requires_grad_(False)
    products.speed_up(ours := deepcopy(stock), "bf16")
    x = torch.randn(5, 32, requires_grad=True)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            found, expected = ((y := m(x), *torch.autograd.grad(y.sum(), x)) for m in (ours, stock))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-2)
        for model in (ours, stock):
            model[0].weight.mul_(-2)
