"""Folders that mean the same from papermill, which runs where it is called, as from JupyterLab and
nbval, which run in the notebook's folder."""

import os
from pathlib import Path


def project_root() -> Path:
    """The checkout that this package was installed from, or else the working directory."""
    checkout = Path(__file__).resolve().parents[2]
    return checkout if (checkout / "notebooks").is_dir() else Path.cwd()


def find_folder(folder: str | os.PathLike[str]) -> Path:
    """`folder`, or else its namesake under the project's root, if only that one exists."""
    path = Path(folder).expanduser()
    from_root = project_root() / path
    return from_root if from_root.is_dir() and not path.is_dir() else path
