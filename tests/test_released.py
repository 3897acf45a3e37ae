"""What was released keeps working. The lists in tests/released must only ever grow."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from coregate.moved import MOVED
from support import ROOT, code_cells, execute

RELEASE = "57ff4ea"
PINNED = ROOT / "tests" / "released"
PARAMETERS = json.loads((PINNED / "parameters.json").read_text())


def test_every_released_name_can_be_imported():
    for line in (PINNED / "names.txt").read_text().split():
        module, name = line.split(":")
        exec(f"from {module} import {name}", {})


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_is_the_same_module_under_its_old_name(old):
    assert import_module(old) is import_module(MOVED[old])


@pytest.mark.parametrize("notebook", PARAMETERS)
def test_a_notebook_keeps_its_parameters_and_their_defaults(notebook):
    found = {}
    exec(code_cells(ROOT / "notebooks" / f"{notebook}.ipynb")[0].source, found)
    assert PARAMETERS[notebook].items() <= found.items()


def test_every_released_record_keeps_its_key():
    """test_recipe.py finds each run by its key, and the notebooks each measurement."""
    names = (PINNED / "records.txt").read_text().split()
    assert [name for name in names if not (ROOT / "figures" / "runs" / name).exists()] == []


def test_the_names_of_stored_weights_are_the_released_ones(make):
    model = make("p-tuning", gate="trained")
    assert {"table", "lstm.weight_ih_l1_reverse", "mlp.2.bias"} <= model.prompt.state_dict().keys()
    assert {"convolutions.2.weight", "dense.bias"} <= model.gate.state_dict().keys()
    assert {"table", "mlp.2.weight"} <= make("prefix").prompt.state_dict().keys()
    assert list(make("dart", "roberta").prompt.state_dict()) == ["vectors"]


@pytest.mark.parametrize(
    "notebook",
    [
        pytest.param(name, marks=[] if name == "beyond_rope_prefix" else [pytest.mark.full])
        for name in PARAMETERS
    ],
)
def test_a_released_notebook_runs_unchanged_and_finds_its_records(notebook, tmp_path):
    command = ["git", "show", f"{RELEASE}:notebooks/{notebook}.ipynb"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    (tmp_path / "released.ipynb").write_bytes(shown.stdout)
    runs_dir = "runs" if notebook == "your_data" else str(ROOT / "figures" / "runs")
    _, errors = execute(tmp_path / "released.ipynb", tmp_path, runs_dir=runs_dir)
    assert not errors  # with no data within reach, a missing record would be one
    assert list((tmp_path / "figures" / "cpu").glob(f"{notebook}.csv"))


def loaded_by(code):
    """The modules that `code` loads in a new process, and the environment variables it sets."""
    script = (
        f"import json, os, sys\nbefore = dict(os.environ)\n{code}\n"
        "print(json.dumps([list(sys.modules), [k for k in os.environ if k not in before]]))"
    )
    clean = {"PYTHONPATH": str(ROOT / "lib")}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, env=clean, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def test_importing_and_the_command_line_load_no_torch_and_set_nothing(tmp_path):
    modules, variables = loaded_by(f"import coregate.cli as c\nc.main(['init', {str(tmp_path)!r}])")
    assert ("torch" in modules, "pandas" in modules, variables) == (False, False, [])


def test_reading_records_needs_neither_the_scheduler_nor_a_model():
    modules, variables = loaded_by("import coregate.report, coregate.runs")
    assert not {"submitit", "coregate.classifier", "transformers.modeling_utils"} & set(modules)
    assert not {"THP_MEM_ALLOC_ENABLE", "LRU_CACHE_CAPACITY"} & set(variables)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("models", ("engine", "data", "settings", "classifier", "runs")),
        ("data", ("engine", "settings", "classifier", "runs")),
        ("export", ("classifier", "runs")),
        ("report", ("experiments", "classifier", "executors")),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    for path in (ROOT / "lib" / "coregate" / folder).glob("*.py"):
        assert not [name for name in forbidden if f"from coregate.{name}" in path.read_text()], path
