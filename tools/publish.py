"""Execute the notebooks in place, and bring the tracked figures and the README into line with them.

This is `make notebooks`. nbval holds the stored outputs to the records, and a test holds the README
to the stored outputs, so no number in either can go stale.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]
WRITTEN, PUBLISHED = ROOT / "figures" / "cpu", ROOT / "figures" / "published"


def execute(notebook: Path) -> None:
    """Run one notebook with its defaults, and copy what it writes to the tracked folder."""
    for old in WRITTEN.glob(f"{notebook.stem}*"):
        old.unlink()
    command = [sys.executable, "-m", "nbconvert", "--to", "notebook", "--execute", "--inplace"]
    command += ["--ExecutePreprocessor.record_timing=False", str(notebook)]
    no_bars = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    subprocess.run(command, env=os.environ | no_bars | {"OMP_NUM_THREADS": "1"}, check=True)
    for old in PUBLISHED.glob(f"{notebook.stem}*"):
        old.unlink()
    for path in WRITTEN.glob(f"{notebook.stem}*"):
        shutil.copy(path, PUBLISHED)


def first_finding(name: str) -> str | None:
    """The first item of the list with which a notebook states its result."""
    for cell in nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells:
        for output in cell.get("outputs", []):
            if (text := output.get("data", {}).get("text/markdown", "")).startswith("- "):
                first = text[2:].partition("\n")[0].replace("**", "")
                first = first.partition(" The baseline does")[0]
                return first + " More runs are planned." * ("Not complete yet" in text)
    return None


def with_findings(readme: str) -> str:
    """`readme` with each line of its index ending in that notebook's first finding."""

    def line(match: re.Match[str]) -> str:
        finding = first_finding(match["name"])
        return f"{match['start']} {finding} |" if finding else match[0]

    start, end = readme.index("<!-- findings -->"), readme.index("<!-- end of findings -->")
    pattern = r"(?m)^(?P<start>\|[^|]*\(notebooks/(?P<name>\w+)\.ipynb\) \|[^|]*\|).*$"
    return readme[:start] + re.sub(pattern, line, readme[start:end]) + readme[end:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="some of the notebooks; by default all")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    every = sorted((ROOT / "notebooks").glob("*.ipynb"))
    chosen = [ROOT / "notebooks" / f"{name}.ipynb" for name in args.names] or every
    with ThreadPoolExecutor(args.workers) as pool:
        # The scorecard comes last, since it reads any records that the others have had to make.
        for last in (False, True):
            list(pool.map(execute, [n for n in chosen if (n.stem == "scorecard") == last]))
    readme = ROOT / "README.md"
    readme.write_text(with_findings(readme.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
