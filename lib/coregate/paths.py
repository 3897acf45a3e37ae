"""Folders that mean the same from papermill, which runs where it is called, as from JupyterLab and
nbval, which run in the notebook's folder."""

import os
from pathlib import Path

MARKER = ".coregate"  # the file by which a folder from `coregate init` is known

_PACKAGE = Path(__file__).resolve().parent


def shipped() -> Path:
    """Where the notebooks, docs and recorded runs of this installation are."""
    return _PACKAGE / "workspace" if (_PACKAGE / "workspace").is_dir() else _PACKAGE.parents[1]


def project_root() -> Path:
    """The folder from `coregate init` that we are in, else the checkout that this package was
    installed from, else the working directory."""
    here = Path.cwd()
    if marked := next((f for f in (here, *here.parents) if (f / MARKER).is_file()), None):
        return marked
    checkout = _PACKAGE.parents[1]
    return checkout if (checkout / "notebooks").is_dir() else here


def shown_path(path: Path) -> str:
    """`path` as JupyterLab's file browser knows it: from the project's root, if it lies within."""
    whole, root = path.resolve(), project_root()
    return whole.relative_to(root).as_posix() if whole.is_relative_to(root) else str(whole)


def find_folder(folder: str | os.PathLike[str], *, output: bool = False) -> Path:
    """`folder`, or else its namesake under the project's root, if only that one exists.

    An `output` folder is looked for there only from within the project: someone who works elsewhere
    and writes to "figures" does not mean ours.
    """
    path, root = Path(folder).expanduser(), project_root()
    if path.is_dir() or (output and not Path.cwd().is_relative_to(root)):
        return path
    return root / path if (root / path).is_dir() else path


def find_file(
    name: str | os.PathLike[str], folder: Path | None = None, *, must_exist: bool = False
) -> Path:
    """`name`, or else its namesake in `folder` or under the project's root, if only that exists."""
    path = Path(name).expanduser()
    candidates = (path, *(root / path for root in (folder, project_root()) if root))
    if must_exist and not any(map(Path.exists, candidates)):
        places = " or ".join(dict.fromkeys(str(c.absolute().parent) for c in candidates))
        raise ValueError(f"There is no file {path.name!r} in {places}.")
    return next(filter(Path.is_file, candidates), path)
