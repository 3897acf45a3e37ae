"""Loading a model without the notices and bars that would litter every notebook.

A download keeps its progress bar, since it can take an hour.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils import logging as hub_logging
from transformers.utils import logging

# Without it, a model that has no safetensors, such as GPT-J, is downloaded again in that format.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Silence transformers and the hub client's notices, then restore the caller's settings."""
    levels = logging.get_verbosity(), hub_logging.get_verbosity()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    was_unset = _NO_CONVERSION not in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(_NO_CONVERSION, None)
        logging.set_verbosity(levels[0])
        hub_logging.set_verbosity(levels[1])
        logging.set_tqdm_hook(hook)
