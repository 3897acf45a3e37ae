"""The best weights so far."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from coregate.files import needing_space


class BestWeights:
    """Keeps the weights that scored highest; the later of two equal ones wins.

    They wait in a temporary file: a copy in memory would add 1.7 GB to a RoBERTa-large run.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.score = -math.inf
        self.evaluations_without_gain = 0
        self._file: IO[bytes] | None = None

    def offer(self, score: float) -> None:
        """Keep the present weights if no earlier ones scored higher."""
        self.evaluations_without_gain += 1
        if score > self.score:
            self.evaluations_without_gain = 0
        if score >= self.score:
            self.score = score
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.seek(0)
            with needing_space(Path(tempfile.gettempdir()), "set TMPDIR to another folder"):
                for parameter in self.parameters:
                    self._file.write(parameter.detach().cpu().contiguous().numpy().data)
                self._file.flush()

    def kept(self) -> list[Tensor]:
        """The kept weights, if there are any, as views of the file."""
        if self._file is None:
            return []
        raw = torch.from_numpy(np.memmap(self._file, mode="c"))
        pieces = zip(raw.split([p.nbytes for p in self.parameters]), self.parameters, strict=True)
        return [piece.view(p.dtype).view(p.shape) for piece, p in pieces]

    @torch.no_grad()
    def restore(self) -> None:
        """Put the kept weights back, if there are any, and let go of the file."""
        if self._file is None:
            return
        with self._file as file:
            file.seek(0)
            for parameter in self.parameters:
                raw = bytearray(file.read(parameter.nbytes))
                parameter.copy_(torch.frombuffer(raw, dtype=parameter.dtype).view_as(parameter))
        self._file = None
