"""Values and small helpers that several test files share."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import nbformat
import torch

ROOT = Path(__file__).resolve().parents[1]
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


def write_cb(root, rows, splits=("train", "validation")):
    (root / "cb").mkdir(parents=True)
    for split in splits:
        with gzip.open(root / "cb" / f"{split}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return root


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
