"""Large tensors in huge pages, where Linux gives those only on request.

Fine-tuning on a CPU frees and allocates every gradient at each step, and faulting them in page by
page took a sixth of the time.
"""

import os
from contextlib import suppress
from pathlib import Path


def ask_for_huge_pages() -> None:
    """Set torch's switch, unless the user has. torch reads it when it makes its first tensor."""
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
