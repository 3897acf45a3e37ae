"""The path that a GPU takes. Its attention is also run on the CPU, so that it is always tested."""

import numpy as np
import pytest
import torch

import families
from coregate.classifier.engine import attention, budget, loading
from coregate.classifier.engine.loading import WeightsDoNotFit
from coregate.runs import Executor, sweep
from support import (
    ARCHITECTURES,
    CLOZES,
    MASKED,
    PHRASES,
    PROMPTS,
    ROOT,
    gradient,
    gradients,
    in_process,
    relative_error,
    tiny_grid,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def padded(request, monkeypatch):
    """Call it to take the GPU's attention from then on. It returns the device to use."""

    def switch():
        monkeypatch.setattr(
            "coregate.classifier.engine.packing.pads_attention", lambda device: True
        )
        monkeypatch.delattr(attention, "_block_by_block")
        return request.param

    return switch


@pytest.mark.parametrize(("size", "objective"), [(2, "core"), (3, "exact")])
@pytest.mark.parametrize("prompt", ["softprompt", "prefix"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_call_of_attention_equals_the_loop(
    make, rows, padded, architecture, prompt, size, objective
):
    def results(device):
        options = {"label_words": PHRASES, "sequence_size": size, "objective": objective}
        model = make(prompt, architecture, device=device, **options)
        scores = [model.predict_proba(rows, demonstrations=shown) for shown in (None, rows[:2])]
        return model.backward(rows), gradient(model), np.log(scores)

    expected, found = results("cpu"), results(padded())
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert relative_error(found[1], expected[1]) < 1e-3
    np.testing.assert_allclose(found[2], expected[2], atol=2e-3)


@pytest.mark.parametrize("architecture", MASKED)
def test_a_masked_model_sees_no_padding(make, rows, padded, architecture):
    def results(device):
        model = make("softprompt", architecture, gate="trained", train_backbone=True, device=device)
        model.backward(rows)
        return gradients(prompt=model.prompt, gate=model.gate, backbone=model.backbone)

    expected, found = results("cpu"), results(padded())
    for part in ("prompt", "gate", "backbone"):
        assert relative_error(found[part], expected[part]) < 2e-3


@pytest.mark.parametrize("prompt", ["softprompt", "prefix"])
def test_attention_is_called_once_for_each_layer(make, rows, padded, monkeypatch, prompt):
    def attend(query, *arguments, **options):
        batches.append(len(query))
        return torch.nn.functional.scaled_dot_product_attention(query, *arguments, **options)

    model, batches = make(prompt, device=padded(), token_budget=10_000), []
    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    model.backward(rows)
    assert batches == [len(rows)] * model.backbone.config.num_hidden_layers


@needs_cuda
@pytest.mark.gpu
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_on_cuda_trains_like_the_cpu(make, rows, architecture, prompt):
    options = {"label_words": PHRASES, "sequence_size": 2, "steps": 2}
    cpu = make(prompt, architecture, **options).fit(rows)
    half = make(prompt, architecture, device="cuda", precision="bf16", **options).fit(rows)
    assert half.history[0]["loss"] == pytest.approx(cpu.history[0]["loss"], rel=0.02)


@needs_cuda
@pytest.mark.gpu
def test_a_full_gpu_halves_the_budget(make, tiny, rows, tmp_path):
    wide = {"hidden_size": 768, "num_hidden_layers": 6, "initializer_range": 0.02}
    folder = families.build("gpt2", tmp_path, tiny["gpt2"], **wide)
    model = make("softprompt", folder, device="cuda", token_budget=2**16)
    expected, expected_gradient = model.backward(rows), gradient(model)
    torch.cuda.empty_cache()
    ballast = torch.empty(budget.free_bytes(model.device) - 2**30, dtype=torch.uint8, device="cuda")
    with pytest.warns(UserWarning, match="Out of memory"):
        assert model.backward(rows * 200) == pytest.approx(expected, rel=1e-3)
    del ballast
    assert relative_error(gradient(model), expected_gradient) < 1e-2


@needs_cuda
@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_on_cuda_equals_the_cpu(make, tiny, rows, tmp_path, family):
    masked = family in families.PACKED_MASKED | families.PLAIN_MASKED
    folder = families.build(family, tmp_path, tiny["roberta" if masked else "llama"])
    options = {"template": CLOZES["p-tuning"]} if masked else {"sequence_size": 2}
    cpu, gpu = (make("p-tuning", folder, device=on, **options) for on in ("cpu", "cuda"))
    assert gpu.backward(rows) == pytest.approx(cpu.backward(rows), rel=1e-4)
    assert relative_error(gradient(gpu), gradient(cpu)) < 2e-3


@pytest.mark.parametrize("chosen", ["none", "ieee", "tf32"])
def test_cudnn_computes_in_fp32_whatever_the_user_chose_and_is_put_back(chosen, monkeypatch):
    def switches():
        cudnn = torch.backends.cudnn
        attention = torch.backends.cuda.cudnn_sdp_enabled()
        return attention, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision

    monkeypatch.setattr(torch.backends, "fp32_precision", chosen)
    before = switches()
    with budget.cudnn_settings(torch.device("cuda")):
        assert switches() == (False, "ieee", "ieee") != before
    assert switches() == before


def test_p_tuning_s_lstm_is_in_the_mode_that_cudnn_needs_for_a_backward_pass(make, rows):
    modes, model = [], make("p-tuning")
    model.prompt.lstm.register_forward_pre_hook(lambda lstm, _: modes.append(lstm.training))
    model.backward(rows)
    assert modes == [True]


def test_weights_that_do_not_fit_are_loaded_once_and_named(tiny, tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    def load(*arguments, **options):
        loads.append(options)
        return real(*arguments, **options)

    loads, real = [], loading._load
    monkeypatch.setattr(loading, "_load", load)
    monkeypatch.setattr("transformers.GPT2LMHeadModel.to", too_large)
    with pytest.raises(WeightsDoNotFit, match="in fp32 do not fit on cpu"):
        sweep(tiny_grid(tiny, "sample-nli", seeds=3), tmp_path, device="cpu", progress=False)
    assert [options["use_kernels"] for options in loads if "dtype" in options] == [False]


def test_gpus_per_task_comes_with_a_task_count():
    assert Executor("slurm", slurm={"gpus_per_task": 1}).slurm_settings()["ntasks_per_node"] == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_the_paper_profile_refuses_a_cpu_that_nobody_asked_for(tmp_path):
    _, (error,) = in_process(ROOT / "notebooks" / "table1_main.ipynb", tmp_path, profile="paper")
    assert "needs a GPU" in error
