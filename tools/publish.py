"""Execute the notebooks in place, and bring all that repeats their results into line with them.

This is `make notebooks`. nbval holds the stored outputs to the records, and a test holds the README
to those outputs, so none of its numbers can go stale.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat

from coregate.report import Claim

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


def answer_of(notebook: nbformat.NotebookNode) -> list[str]:
    """The items of the first list among a notebook's outputs, which is its answer."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    texts = (output.get("data", {}).get("text/markdown", "") for output in outputs)
    return next((text.splitlines() for text in texts if text.startswith("- ")), [])


def between(text: str, name: str, content: str) -> str:
    """`text` with `content` between the two comments that carry `name`."""
    pattern = rf"(?s)(<!-- {name} -->).*?(<!-- end of {name} -->)"
    return re.sub(pattern, lambda match: f"{match[1]}\n{content}\n{match[2]}", text)


def fresh_readme(readme: str, published: Path = PUBLISHED) -> str:
    """`readme` with today's effects, its index's answers, and any runs at the paper's scale."""
    claims = [
        Claim.from_json(values)
        for path in sorted(published.glob("*_claims.json"))
        for values in json.loads(path.read_text(encoding="utf-8"))
    ]
    primary = {claim.primary: claim for claim in claims}

    def effect(match: re.Match[str]) -> str:
        return match["start"] + primary[int(match["number"])].effect

    def index_line(match: re.Match[str]) -> str:
        lines = answer_of(nbformat.read(ROOT / match["path"], 4))
        bold = re.search(r"\*\*(.*?)\*\*", lines[0]) if lines else None
        return f"{match['start']} {bold[1].rstrip(':,')} |" if bold else match[0]

    readme = re.sub(r"(?P<start><!-- claim (?P<number>\d+) -->)\S+ \[.*?\]", effect, readme)
    readme = re.sub(
        r"(?m)^(?P<start>\| \[.*?\]\((?P<path>notebooks/.*?)\) \|).*", index_line, readme
    )
    at_scale = [f"- {claim}" for claim in claims if claim.about.get("profile") == "paper"]
    return between(readme, "at the paper's scale", "\n".join(at_scale))


def with_findings(notebook: nbformat.NotebookNode, readme: str) -> nbformat.NotebookNode:
    """`notebook` with the README's findings, if it has a place for them."""
    (findings,) = re.findall(r"(?s)<!-- findings -->\n(.*?)\n<!-- end of findings -->", readme)
    findings = re.sub(r"\]\((?!http)", "](../", findings).replace("../notebooks/", "")
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = between(cell.source, "findings", findings)
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="some of the notebooks; by default all")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    every = sorted((ROOT / "notebooks").glob("*.ipynb"))
    chosen = [ROOT / "notebooks" / f"{name}.ipynb" for name in args.names] or every
    with ThreadPoolExecutor(args.workers) as pool:
        list(pool.map(execute, [path for path in chosen if path.stem != "scorecard"]))
    execute(ROOT / "notebooks" / "scorecard.ipynb")  # last, since it reads the others' claims

    readme = fresh_readme((ROOT / "README.md").read_text(encoding="utf-8"))
    (ROOT / "README.md").write_text(readme, encoding="utf-8")
    for path in every:
        nbformat.write(with_findings(nbformat.read(path, 4), readme), path)


if __name__ == "__main__":
    main()
