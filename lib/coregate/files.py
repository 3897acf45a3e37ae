"""Writing a file so that it is either whole or as it was, and telling whether it has changed."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`. If the block ends well, that file takes its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with needing_space(path):
            yield temporary
            fsync(temporary)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def needing_space(path: Path, remedy: str = "choose another folder") -> Iterator[None]:
    """If the disk fills up within the block, say where, and what to do."""
    try:
        yield
    except Exception as error:  # safetensors and pyarrow have errors of their own for it
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        message = f"The disk is too full to write {path}. Free some space, or {remedy}."
        raise OSError(errno.ENOSPC, message) from error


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


def folder_digests(folder: Path) -> dict[str, str]:
    """The digest of each file that lies directly in a model's folder. A file is read only once."""
    files = sorted(path for path in folder.resolve().iterdir() if path.is_file())
    return {path.name: _digest(path, path.stat().st_mtime_ns) for path in files}


@cache
def _digest(path: Path, modified: int) -> str:
    return sha256(path)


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
