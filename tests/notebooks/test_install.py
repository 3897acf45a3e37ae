"""`coregate init`, from this checkout and from a wheel."""

import os
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

from coregate import cli
from coregate.utils.files import project_root, shipped


def test_init_overwrites_nothing_unasked(tmp_path, capsys):
    cli.main(["init", str(tmp_path)])
    edited, deleted = tmp_path / "notebooks" / "table1_main.ipynb", tmp_path / "docs" / "data.md"
    original = edited.read_bytes()
    edited.write_text("mine")
    deleted.unlink()

    cli.main(["init", str(tmp_path)])
    assert edited.read_text() == "mine" and deleted.exists()
    assert f"  {edited}\n" in capsys.readouterr().out.partition("--overwrite replaces them")[2]
    cli.main(["init", str(tmp_path), "--overwrite"])
    assert edited.read_bytes() == original


def test_init_names_a_folder_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"cannot lay out .*file"):
        cli.main(["init", str(tmp_path / "file")])


def test_a_laid_out_folder_is_the_project_from_anywhere_within_it(tmp_path, monkeypatch):
    cli.init(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert project_root() == tmp_path


@pytest.mark.full
def test_a_wheel_lays_out_notebooks_that_run_outside_any_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=shipped(), check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "COREGATE_DATA": "absent"}

    def run(*command):
        subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, check=True)

    (tmp_path / "site" / "coregate" / "workspace" / "docs" / "only-in-the-wheel.md").touch()
    run("coregate", "init", "mine")
    assert (tmp_path / "mine" / "docs" / "only-in-the-wheel.md").exists()
    for pattern in ("notebooks/*.ipynb", "figures/runs/cb-*.json"):
        ours, theirs = ({p.name for p in f.glob(pattern)} for f in (shipped(), tmp_path / "mine"))
        assert ours == theirs

    run("papermill", "mine/notebooks/table1_main.ipynb", "out.ipynb")  # from outside that folder
    rebuilt = pd.read_csv(tmp_path / "figures/cpu/table1_main.csv")
    committed = pd.read_csv(tmp_path / "mine/figures/published/table1_main.csv")
    pd.testing.assert_frame_equal(rebuilt, committed, atol=1e-3)


@pytest.mark.full
def test_the_command_comes_with_an_install_from_git(tmp_path):
    if not (shipped() / ".git").exists():
        pytest.skip("needs a git checkout")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*install, "--target", tmp_path / "site", f"git+{shipped().as_uri()}"], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([tmp_path / "site/bin/coregate", "init", tmp_path], env=environment, check=True)
    for name in ("notebooks/table1_main.ipynb", "docs/data.md"):
        packed = tmp_path / "site" / "coregate" / "workspace" / name
        assert (tmp_path / name).read_bytes() == packed.read_bytes()
