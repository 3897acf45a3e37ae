"""Folders that mean the same from papermill, which runs where it is called, as from JupyterLab and
nbval, which run in the notebook's folder."""

import os
from pathlib import Path


def project_root() -> Path:
    """The checkout that this package was installed from, or else the working directory."""
    checkout = Path(__file__).resolve().parents[2]
    return checkout if (checkout / "notebooks").is_dir() else Path.cwd()


def find_folder(folder: str | os.PathLike[str], *, output: bool = False) -> Path:
    """`folder`, or else its namesake under the project's root, if only that one exists.

    An `output` folder is looked for there only from within the project: someone who works elsewhere
    and writes to "figures" does not mean ours.
    """
    path, root = Path(folder).expanduser(), project_root()
    if path.is_dir() or (output and not Path.cwd().is_relative_to(root)):
        return path
    return root / path if (root / path).is_dir() else path
