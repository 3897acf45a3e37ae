"""Two of torch's CUDA defaults that do not suit us, changed only while one of our calls runs.

cuDNN's attention makes a new plan for each shape, and a run has hundreds of shapes. Its LSTM and
its convolution round to TF32, though the prompt and the gate are meant to be in fp32.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_calls = 0  # the switches are the whole process's, so the last call to end puts them back
_before = (True, True)


@contextmanager
def cudnn_settings(device: torch.device) -> Iterator[None]:
    """No cuDNN attention and no TF32 in cuDNN for the length of the block, if `device` is CUDA."""
    global _calls, _before
    if device.type != "cuda":
        yield
        return
    with _lock:
        if not _calls:
            _before = torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.allow_tf32
            _switch(False, False)
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _switch(*_before)


def _switch(attention: bool, tf32: bool) -> None:
    torch.backends.cuda.enable_cudnn_sdp(attention)
    torch.backends.cudnn.allow_tf32 = tf32
