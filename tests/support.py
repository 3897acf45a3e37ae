"""Values and small helpers that several test files share."""

import gzip
import io
import json
import linecache
import re
import subprocess
import sys
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import torch

from coregate import Settings
from coregate.runs import Record, Run
from coregate.utils.metrics import classification_metrics

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "figures" / "published"
ARCHITECTURES = ["gpt2", "gptj", "llama"]
PROMPTS = ["softprompt", "p-tuning", "prefix"]

_SOFT = "{soft} {premise}{soft} {hypothesis}{soft}{answer}"
_TEXT = "{premise} {hypothesis}{answer}"
TEMPLATES = {"softprompt": _SOFT, "p-tuning": _SOFT, "prefix": _TEXT, "none": _TEXT}

MASKED = ["roberta", "bert"]
_CLOZE = " {premise} .{answer}{soft}{soft} {hypothesis}{soft}"
CLOZES = {
    "softprompt": _CLOZE,
    "p-tuning": _CLOZE,
    "none": "{premise} ?{answer} , {hypothesis}",
    "dart": "{premise}{sep} ?{answer} , {hypothesis}",
}

WORDS = {0: "yes", 1: "no", 2: "maybe"}
PHRASES = {0: "yes", 1: "not in the least", 2: "not really known"}


def gradient(model):
    """The prompt's gradient as one vector, which is then cleared."""
    flat = torch.cat([p.grad.flatten() for p in model.prompt.parameters()]).cpu()
    model.prompt.zero_grad()
    return flat


def gradients(**modules):
    """Each module's gradient as one vector, which is then cleared. Frozen ones are left out."""
    found = {}
    for name, module in modules.items():
        if module and (trained := [p for p in module.parameters() if p.requires_grad]):
            found[name] = torch.cat([p.grad.flatten() for p in trained]).cpu()
            module.zero_grad()
    return found


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()]).cpu()


def relative_error(found, expected):
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def record(seed, predictions, fingerprint="a", labels=(0, 1, 1, 2), name="toy", **settings):
    """A made-up run, for the statistics."""
    config = {"settings": Settings("model", _SOFT, WORDS, seed=seed, **settings).to_json()}
    metrics = classification_metrics(predictions, list(labels), 1 + max(labels))
    data = {"name": name, "fingerprint": fingerprint}
    return Record(1, "run", config, metrics, data, {}, predictions, list(labels))


def tiny_grid(tiny, task, seeds=1):
    settings = {"prompt": "softprompt", "steps": 1, "precision": "fp32"}
    return [
        Run(task, Settings(tiny["gpt2"], TEMPLATES["softprompt"], WORDS, seed=seed, **settings))
        for seed in range(seeds)
    ]


def write_cb(root, rows, splits=("train", "validation")):
    (root / "cb").mkdir(parents=True)
    for split in splits:
        with gzip.open(root / "cb" / f"{split}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return root


def pages(root):
    return sorted([root / "README.md", *root.glob("docs/*.md"), *root.glob("notebooks/*.ipynb")])


def prose(page):
    """The page's Markdown, a notebook's outputs included, without its blocks of code."""
    if page.suffix == ".md":
        parts = [page.read_text()]
    else:
        cells = nbformat.read(page, 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        parts = [cell.source for cell in cells if cell.cell_type == "markdown"]
        parts += [output.get("data", {}).get("text/markdown", "") for output in outputs]
    return re.sub(r"(?s)```.*?```", "", "\n".join(parts))


def links(page):
    """The file and the heading of each link that stays within the project."""
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))


def code_cells(notebook):
    return [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]


def run_cell(source, namespace):
    """As IPython does, whose cells' source can be looked up."""
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)


def in_process(notebook, folder, *, edit=lambda cell, namespace: None, **parameters):
    """Like `execute`, without starting a kernel. It leaves out the cells tagged "live", which show
    what a pretrained model does and which nbval runs. `edit` is called before each cell."""
    parameters = {"runs_dir": "runs", "figures_dir": "figures", "data_dir": "absent"} | parameters
    injected = "# Parameters\n" + "\n".join(f"{name} = None" for name in parameters)
    defaults, *cells = code_cells(notebook)
    namespace, printed, errors = {"__name__": "__main__", "In": [injected]}, io.StringIO(), []
    # What a notebook sets for itself must not outlast it.
    options = ["display.width", "display.max_colwidth", "display.html.use_mathjax"]
    kept = pd.option_context(*(x for option in options for x in (option, pd.get_option(option))))
    formatwarning = warnings.formatwarning
    plt.switch_backend("agg")
    with (
        chdir(folder),
        redirect_stdout(printed),
        kept,
        plt.rc_context(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        exec(defaults.source, namespace)
        namespace |= parameters
        try:
            for cell in cells:
                if "live" not in cell.metadata.get("tags", ()):
                    edit(cell, namespace)
                    run_cell(cell.source, namespace)
        except ValueError as error:
            errors.append(f"ValueError: {error}")
        finally:
            warnings.formatwarning = formatwarning
            plt.close("all")
    return printed.getvalue(), errors


def papermill_command(notebook, **parameters):
    """papermill's command, for a folder of its own, with no benchmarks within reach."""
    parameters = {"runs_dir": "runs", "figures_dir": "figures", "data_dir": "absent"} | parameters
    options = [word for pair in parameters.items() for word in ("-p", *pair)]
    return [sys.executable, "-m", "papermill", notebook, "out.ipynb", *options]


def execute(notebook, folder, **parameters):
    """Run that command from `folder`, and return what the notebook printed and its errors."""
    command = papermill_command(notebook, **parameters)
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    errors = [f"{o.ename}: {o.evalue}" for o in outputs if o.output_type == "error"]
    errors = [error for error in errors if error != "SystemExit: 0"]  # the end of a dry run
    assert bool(result.returncode) == bool(errors), result.stderr
    return printed, errors
