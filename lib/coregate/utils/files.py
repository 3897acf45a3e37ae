"""Finding a file, writing one so that it is whole or as it was, and telling if it changed."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

MARKER = ".coregate"  # the file by which a folder from `coregate init` is known
_PACKAGE = Path(__file__).resolve().parents[1]
_ABANDONED_AFTER = 24 * 3600  # seconds


def shipped() -> Path:
    """Where the notebooks, docs and recorded runs of this installation are."""
    return _PACKAGE / "workspace" if (_PACKAGE / "workspace").is_dir() else _PACKAGE.parents[1]


def project_root() -> Path:
    """The folder from `coregate init` that we are in, else the checkout that this package was
    installed from, else the working directory."""
    here = Path.cwd()
    marked = next((f for f in (here, *here.parents) if (f / MARKER).is_file()), None)
    if marked:
        return marked
    checkout = _PACKAGE.parents[1]
    return checkout if (checkout / "notebooks").is_dir() else here


def find(name: str | os.PathLike[str], folder: Path | None = None) -> Path:
    """The first of these that exists: `name`, the same in `folder`, and under the project's root.

    So a relative path means the same to papermill, which runs where it is called, as to JupyterLab
    and nbval, which run in the notebook's folder.
    """
    path = Path(name).expanduser()
    candidates = [path, (folder or Path()) / path, project_root() / path]
    return next(filter(os.path.exists, candidates), path)


def shown_path(path: Path) -> str:
    """`path` as JupyterLab's file browser knows it, and as `find` takes it."""
    whole, root = path.resolve(), project_root()
    return whole.relative_to(root).as_posix() if whole.is_relative_to(root) else str(whole)


def public_name(model: str) -> str:
    """A model's name for what others may read: of a local folder, only its last part."""
    path = Path(model)
    return path.resolve().name if path.is_absolute() or path.is_dir() else model


def map_models(config: dict[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    """`config`, however deeply nested, with `change` applied to the name of every model."""
    changed = dict(config)
    for name, value in config.items():
        if isinstance(value, dict):
            changed[name] = map_models(value, change)
        elif str(name).endswith(("model", "encoder", "generator")):
            changed[name] = change(str(value))
    return changed


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with every model under its `public_name`."""
    return map_models(config, public_name)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file. If the block ends well, it takes the place and the mode of `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(path.parent)
    # A folder of its own also catches the temporary files of the library that does the writing.
    folder = tempfile.TemporaryDirectory(".coregate-tmp", ".", path.parent)
    with needing_space(path), folder:
        temporary = Path(folder.name) / path.name
        yield temporary
        fsync(temporary)
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)


def remove_leftovers(folder: Path) -> None:
    """Delete what `replacing` left in `folder` when its process was killed.

    Only its age can tell that, since the writer may be on another host or in another container.
    """
    for leftover in folder.glob(".*.coregate-tmp"):
        with suppress(OSError):  # its writer may finish at this moment
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(leftover)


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
    usual = path.with_name("mode.tmp")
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
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"Cannot write {what} to {str(folder)!r} ({error.strerror}). "
            f"Choose another {parameter}."
        ) from error


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """The commit of a hub model that has been downloaded. A folder has none."""
    from huggingface_hub import try_to_load_from_cache

    config = None
    with suppress(ValueError):  # for a name that no repository could have
        if not Path(name).is_dir():
            config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None
