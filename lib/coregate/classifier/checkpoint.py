"""The state of an unfinished run, from which it goes on as if it had never stopped.

The batches, the learning rate and dropout all follow from the seed and the step. What remains to be
kept is the weights, the optimizer's moments, the best weights so far and the history.
"""

import glob
import hashlib
import json
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from coregate.utils.checks import number_within
from coregate.utils.files import (
    check_writable,
    folder_digests,
    needing_space,
    remove_leftovers,
    replacing,
)

FORMAT = 1
CHECKPOINT_SECONDS = 300
_WORK_PER_WRITE = 20  # on a slow disk, a large model's checkpoints come less often


def default_folder() -> Path:
    """Where a run keeps its checkpoint unless it is told otherwise: in the user's cache."""
    return platformdirs.user_cache_path("coregate") / "checkpoints"


def run_key(description: Any, weights: Iterable[Tensor]) -> str:
    """A name that only a run with this description and these starting weights has."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode())
    for weight in weights:
        digest.update(_on_cpu(weight).numpy().data)
    return digest.hexdigest()[:24]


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


class Checkpoint:
    """One file, written anew once `seconds` have passed since the last time.

    `model` is the backbone's name. If it is a folder, any change in that makes the file stale.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None, key: str, seconds: float, model: str = ""
    ) -> None:
        self._model, self._marks = model, {"exact": "yes"}
        directory = default_folder() if folder is None else Path(folder).expanduser()
        if folder is not None:
            check_writable(directory, "checkpoints", "checkpoint_dir")
        self.path = directory / f"{key}.safetensors"
        self.seconds = number_within("checkpoint_seconds", seconds, 0, math.inf)
        self.resumed_at = 0  # the steps that an earlier process had taken
        self._due = time.monotonic() + self.seconds

    def take_over(self, key: str) -> bool:
        """Go on from the checkpoint of `key`, if an earlier version wrote that under its defaults.

        One that this version wrote says "exact": its settings are those that were asked for.
        """
        path = self.path.with_stem(key)
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            if "exact" not in file.metadata():
                self.path, self._marks = path, {}
        return self.path == path

    def has_only_others(self) -> bool:
        """Whether its folder holds checkpoints, and none of this run."""
        names = glob.glob("*.safetensors", root_dir=self.path.parent)  # noqa: PTH207 (never raises)
        return bool(names) and self.path.name not in names

    def save_if_due(
        self, optimizer: torch.optim.Optimizer, best: BestWeights, history: list[dict[str, Any]]
    ) -> None:
        """Write the state. A failure is no reason to stop the training, so it only warns."""
        start = time.monotonic()
        if start < self._due:
            return
        tensors = {f"weights.{i}": _on_cpu(p) for i, p in enumerate(best.parameters)}
        tensors |= {f"best.{i}": kept for i, kept in enumerate(best.kept())}
        for i, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{i}.{name}": _on_cpu(x) for name, x in moments.items()}
        state = {"history": history, "best": [best.score, best.evaluations_without_gain]}
        metadata = {"format": str(FORMAT), "state": json.dumps(state, default=str), **self._marks}
        try:
            metadata["backbone"] = self._backbone_digest()
            metadata["content"] = _content_digest(metadata["state"], tensors, tensors.__getitem__)
            with replacing(self.path) as temporary:
                save_file(tensors, temporary, metadata)
        except (OSError, SafetensorError) as error:
            cause = error.__cause__ or error
            warnings.warn(f"Cannot write the checkpoint {self.path}: {cause}", stacklevel=2)
        if self.seconds:
            now = time.monotonic()
            self._due = now + max(self.seconds, _WORK_PER_WRITE * (now - start))

    @torch.no_grad()
    def restore(self, optimizer: torch.optim.Optimizer, best: BestWeights) -> list[dict[str, Any]]:
        """Put the saved state back, if there is one, and return its history."""
        if not os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises for a closed folder)
            return []
        try:
            with safe_open(self.path, "pt") as file:
                stored_format = int(file.metadata()["format"])
                if stored_format <= FORMAT:
                    return self._restore(file, optimizer, best)
        except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"The checkpoint {self.path} is damaged ({type(error).__name__}: {error}). "
                "Move it away to start this run again."
            ) from error
        raise ValueError(
            f"The checkpoint {self.path} has format {stored_format}, and this version reads up to "
            f"{FORMAT}. Upgrade coregate, or move it away to start this run again."
        )

    def remove(self) -> None:
        """Delete the file, and any that a process was killed in the middle of."""
        with suppress(OSError):
            self.path.unlink(missing_ok=True)
            remove_leftovers(self.path.parent)

    def _backbone_digest(self) -> str:
        is_folder = self._model and Path(self._model).is_dir()
        return run_key(folder_digests(Path(self._model)), []) if is_folder else ""

    def _restore(
        self, file: Any, optimizer: torch.optim.Optimizer, best: BestWeights
    ) -> list[dict[str, Any]]:
        def load(group: str) -> None:
            for i, parameter in enumerate(best.parameters):
                parameter.copy_(file.get_tensor(f"{group}.{i}"))

        metadata, names = file.metadata(), file.keys()
        if "content" in metadata:  # the first checkpoints had neither digest
            if metadata["content"] != _content_digest(metadata["state"], names, file.get_tensor):
                raise ValueError("its content is not what was written")
            if metadata["backbone"] != self._backbone_digest():
                return []
        state = json.loads(metadata["state"])
        if "best.0" in names:
            load("best")
            best.offer(state["best"][0])
        best.evaluations_without_gain = state["best"][1]
        load("weights")
        moments: dict[int, dict[str, Tensor]] = {}
        for name in names:
            if name.startswith("optimizer."):
                _, i, moment = name.split(".")
                moments.setdefault(int(i), {})[moment] = file.get_tensor(name).clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        self.resumed_at = len(state["history"])
        return state["history"]


def _content_digest(state: str, names: Iterable[str], tensor: Callable[[str], Tensor]) -> str:
    return run_key(state, map(tensor, sorted(names)))


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous()
