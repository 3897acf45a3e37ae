"""How torch allocates on a CPU. It reads these switches on first use; a user's own are kept."""

import os
from contextlib import suppress
from pathlib import Path


def tune_allocator() -> None:
    """Set two switches, for this process and those that it starts.

    Importing coregate does not. A notebook's `Experiment` and a sweep's workers call this, and a
    program of your own may, before it makes its first tensor.
    """
    # Fine-tuning frees and allocates every gradient at each step, and faulting them in page by
    # page is slow. So ask for huge pages, where Linux gives those only on request.
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Nearly every pass has a new number of tokens, so an old bf16 kernel is seldom used again, and
    # each one that is kept holds a piece of the heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
