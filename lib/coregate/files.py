"""Writing a file so that it is either whole or as it was, and telling whether it has changed."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`. If the block ends well, that file takes its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        fsync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def fsync(path: Path) -> None:
    """Put a new file on the disk, with the usual permissions: safetensors' are private."""
    usual = path.with_name(f"{path.name}.mode.tmp")
    usual.touch()
    shutil.copymode(usual, path)
    usual.unlink()
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sha256(path: Path) -> str:
    """The digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(folder: Path, what: str, parameter: str) -> None:
    """Fail now, rather than after work whose result would have nowhere to go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".{uuid.uuid4().hex}.tmp"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ValueError(
            f"Cannot write {what} to {str(folder)!r} ({error.strerror}). "
            f"Choose another {parameter}."
        ) from error
