"""How many tokens go into one pass: a first guess from the free memory, and less if that fails."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from coregate.classifier.engine.network import Network

T = TypeVar("T")

# Enough tokens to keep the matrix products at full rate, and no more. A trained backbone gets more,
# since each further pass writes a gradient for all of its weights. So does one in bf16, where
# each pass through the fp32 head is a larger share of the time.
CPU_TOKEN_BUDGET = 512
CPU_BF16_BUDGET = 1024
CPU_FINE_TUNING_BUDGET = 1024
GPU_TOKEN_BUDGET = 16384

# The bytes that a backward pass needs of each token, for each layer and channel, in fp32.
_FROZEN_BYTES, _TRAINED_BYTES = 56, 96
_OPTIMIZER_BYTES = 12  # for a trained weight: its gradient and AdamW's two moments
_USABLE_SHARE = 0.8
_SWITCHES = threading.RLock()  # cuDNN's are the whole process's, so threads take turns


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors on `device` could have now."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def starting_budget(backbone: Any, checkpointing: bool) -> int:
    """The device's usual budget, halved until a training pass should fit in the free memory."""
    config, device = backbone.config.get_text_config(), backbone.device
    trained = sum(p.numel() for p in backbone.parameters() if p.requires_grad)
    layers = config.num_hidden_layers
    if checkpointing:  # one block at a time is whole, and of the others only the input is kept
        layers = 2 + layers // 8
    per_token = layers * config.hidden_size * (_TRAINED_BYTES if trained else _FROZEN_BYTES)
    room = _USABLE_SHARE * (free_bytes(device) - _OPTIMIZER_BYTES * trained)

    in_bf16 = any(p.dtype == torch.bfloat16 for p in backbone.parameters())
    frozen = CPU_BF16_BUDGET if in_bf16 else CPU_TOKEN_BUDGET
    on_cpu = CPU_FINE_TUNING_BUDGET if trained else frozen
    budget = on_cpu if device.type == "cpu" else GPU_TOKEN_BUDGET
    while budget > 1 and budget * per_token > room:
        budget //= 2
    return budget


def within_memory(
    network: Network, work: Callable[[Network], T], *, training: bool
) -> tuple[T, Network]:
    """The result of `work`, and the network with which it fitted. Only training has dropout.

    Each time the memory runs out, the work starts again with half the budget, as if for the first
    time. If one sequence alone is too much for training, gradient checkpointing is tried.
    """
    modules: Any = [network.prompt, network.gate, network.backbone] if training else []
    trained = [p for p in torch.nn.ModuleList(modules).parameters() if p.requires_grad]
    device = network.backbone.device
    for attempt in _ever_smaller(network, training):
        try:
            with _all_or_nothing(trained, device), cudnn_settings(device):
                result = work(attempt if training else attempt.without_dropout())
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            cause = str(error)  # the error itself would keep the failed pass's tensors alive
        else:
            if attempt is not network:
                also = " and gradient checkpointing" if attempt.gradient_checkpointing else ""
                message = f"Out of memory; going on with token_budget={attempt.token_budget}{also}."
                warnings.warn(message, stacklevel=4)
            return result, attempt
        gc.collect()
        torch.cuda.empty_cache()
    raise MemoryError(
        f"Even one sequence at a time does not fit on {network.backbone.device}. Lower max_length "
        f'or sequence_size, set precision="bf16", or take a smaller model. The cause: {cause}'
    )


def _ever_smaller(network: Network, training: bool) -> Iterator[Network]:
    yield network
    for halvings in range(1, network.token_budget.bit_length()):
        yield replace(network, token_budget=network.token_budget >> halvings)
    if training and not network.gradient_checkpointing:
        yield from _ever_smaller(replace(network, gradient_checkpointing=True), training)


@contextmanager
def _all_or_nothing(parameters: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """If the block fails, it has added no gradient and drawn no random number."""
    earlier = [p.grad for p in parameters]
    on_cpu = torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    for p in parameters:
        p.grad = None
    try:
        yield
    except BaseException:
        for p in parameters:
            p.grad = None
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)
        raise
    finally:
        for p, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                p.grad = gradient if p.grad is None else gradient.add_(p.grad)


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error of its own; the others are known by their words."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(sign in str(error) for sign in signs)


@contextmanager
def cudnn_settings(device: torch.device) -> Iterator[None]:
    """On CUDA, change two of torch's defaults for the length of the block.

    cuDNN's attention makes a new plan for each shape, and a run has hundreds of shapes. Its LSTM
    and its convolution round to TF32, though the prompt and the gate are meant to be in fp32.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn

    def switch(attention: bool, convolution: str, lstm: str) -> None:
        torch.backends.cuda.enable_cudnn_sdp(attention)
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = convolution, lstm

    with _SWITCHES:
        attention = torch.backends.cuda.cudnn_sdp_enabled()
        before = attention, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        switch(False, "ieee", "ieee")
        try:
            yield
        finally:
            switch(*before)
