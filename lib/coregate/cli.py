"""The `coregate` command."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from coregate.files import replacing
from coregate.paths import MARKER, shipped

_CONTENT = ("notebooks/*.ipynb", "docs/*.md", "figures/cpu/*.*", "figures/runs/*.json")


def init(folder: Path, *, overwrite: bool = False) -> tuple[list[Path], list[Path]]:
    """Lay out the notebooks, docs and recorded runs. Returns the files written, and those kept.

    A file that is there and differs is kept, unless `overwrite`.
    """
    source, written, kept = shipped(), [], []
    for original in sorted(path for pattern in _CONTENT for path in source.glob(pattern)):
        copy = folder / original.relative_to(source)
        if copy.is_file() and copy.read_bytes() == original.read_bytes():
            continue
        if (copy.exists() or copy.is_symlink()) and not overwrite:
            kept.append(copy)
            continue
        with replacing(copy) as temporary:
            shutil.copyfile(original, temporary)
        written.append(copy)
    if not (folder / MARKER).exists():
        note = "Notebooks that run in or below this folder use its figures/.\n"
        (folder / MARKER).write_text(note, encoding="utf-8")
    return written, kept


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="coregate")
    about = "Lay out the notebooks, their manual and the recorded runs in a folder."
    command = parser.add_subparsers(required=True).add_parser("init", help=about, description=about)
    command.add_argument("folder", metavar="DIR", type=Path, help="created if it does not exist")
    command.add_argument("--overwrite", action="store_true", help="replace files that differ")
    args = parser.parse_args(arguments)
    try:
        written, kept = init(args.folder.expanduser(), overwrite=args.overwrite)
    except OSError as error:
        sys.exit(f"coregate: cannot lay out {args.folder}: {error}")
    print(
        f"Wrote {len(written)} files to {args.folder}. In that folder, run: jupyter lab notebooks"
    )
    if kept:
        print(f"Kept {len(kept)} that differ from this version's; --overwrite replaces them:")
        print(*(f"  {path}" for path in kept), sep="\n")
