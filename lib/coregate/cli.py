"""The `coregate` command."""

import argparse
import shutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from coregate.utils.files import MARKER, project_root, replacing, shipped

_CONTENT = ["notebooks/*.ipynb", "benchmarks/*.py", "docs/*.md"]
_CONTENT += ["figures/published/*.*", "figures/runs/*.json"]
_LAB = Path(__file__).parent / "lab"  # JupyterLab's settings, and the README of a laid-out folder


def init(folder: Path, *, overwrite: bool = False) -> tuple[list[Path], list[Path]]:
    """Lay out the notebooks, docs and recorded runs. Returns the files written, and those kept.

    A file that is there and differs is kept, unless `overwrite`.
    """
    source, written, kept = shipped(), [], []
    originals = sorted(path for pattern in _CONTENT for path in source.glob(pattern))
    copies = {folder / "README.md": _LAB / "README.md"}
    copies |= {folder / original.relative_to(source): original for original in originals}
    for copy, original in copies.items():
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


def lab_options(root: Path) -> list[str]:
    """JupyterLab on the whole project, so that every link opens, starting at the first notebook."""
    start = root / "notebooks" / "00_start_here.ipynb"
    options = [f"--ServerApp.root_dir={root}", f"--LabApp.app_settings_dir={_LAB}"]
    if start.is_file():
        options.append(str(start))
    return options


def predict(args: argparse.Namespace) -> None:
    """Label a table with a saved model."""
    from coregate import PromptClassifier, Table  # they load torch, which the others do not need
    from coregate.allocation import tune_allocator
    from coregate.own_data import label_table

    tune_allocator()
    warnings.formatwarning = lambda message, *_, **__: f"coregate: note: {message}\n"
    try:
        model = PromptClassifier.load(args.model, model=args.backbone, device=args.device)
        table = Table(args.input, model.text_columns, encoding=args.encoding, sheet=args.sheet)
        rows = label_table(model, table, args.output, overwrite=args.overwrite)
    except (ValueError, OSError) as error:
        sys.exit(f"coregate: {error}")
    print(f"Wrote {rows:,} predictions to {args.output}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="coregate")
    commands = parser.add_subparsers(required=True, dest="command")
    about = "Lay out the notebooks, their manual and the recorded runs in a folder."
    command = commands.add_parser("init", help=about, description=about)
    command.add_argument("folder", metavar="DIR", type=Path, help="created if it does not exist")
    command.add_argument("--overwrite", action="store_true", help="replace files that differ")
    about = "Open the project in JupyterLab. Any further options are JupyterLab's."
    commands.add_parser("lab", help=about, description=about)
    about = "Write a table again, with a saved model's prediction beside each row."
    command = commands.add_parser("predict", help=about, description=about)
    command.add_argument("model", metavar="MODEL", help="the folder of a saved model")
    command.add_argument("input", metavar="INPUT", help="the table to label")
    command.add_argument("output", metavar="OUTPUT", help="its ending chooses the format")
    command.add_argument("--encoding", help="of a text file that is not Unicode, such as cp1252")
    command.add_argument("--sheet", help="of a workbook that has several")
    command.add_argument("--backbone", help="where the model's frozen backbone is, if it has moved")
    command.add_argument("--overwrite", action="store_true", help="replace whatever OUTPUT holds")
    command.add_argument("--device", default="auto")
    args, others = parser.parse_known_args(arguments)
    if args.command == "lab":
        from jupyterlab.labapp import LabApp  # slow to import

        return LabApp.launch_instance([*lab_options(project_root()), *others])
    parser.parse_args(arguments)  # which refuses any unknown option
    if args.command == "predict":
        return predict(args)
    try:
        written, kept = init(args.folder.expanduser(), overwrite=args.overwrite)
    except OSError as error:
        sys.exit(f"coregate: cannot lay out {args.folder}: {error}")
    print(f"Wrote {len(written)} files to {args.folder}. In that folder, run: coregate lab")
    if kept:
        print(f"Kept {len(kept)} that differ from this version's; --overwrite replaces them:")
        print(*(f"  {path}" for path in kept), sep="\n")
