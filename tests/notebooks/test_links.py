"""Links between the README, the manual and the notebooks lead somewhere, and findings agree."""

import re

import nbformat
import pytest

import publish
from support import ROOT, links, pages, prose


def anchors(page):
    """GitHub makes a heading's anchor by itself, and JupyterLab needs the same one written out."""
    written = re.findall(r'<a id="(.*)"></a>\n\n#+ (.+)', prose(page))
    return {
        anchor
        for anchor, heading in written
        if anchor == re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower()
    }


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_links_reach_their_file_and_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_names_every_notebook():
    linked = {name.rpartition("/")[2] for name, _ in links(ROOT / "README.md")}
    assert {path.name for path in ROOT.glob("notebooks/*.ipynb")} <= linked


def test_the_readme_s_numbers_and_answers_are_the_notebooks():
    readme = (ROOT / "README.md").read_text()
    assert publish.fresh_readme(readme) == readme
    for pattern, other in [
        (r"(table1_main.ipynb\) \|).*", r"\1 Yes. |"),
        (r"(claim 2 -->)\S+", r"\1+9"),
    ]:
        altered = re.sub(pattern, other, readme)
        assert altered != readme == publish.fresh_readme(altered)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_no_notebook_has_a_pasted_answer_that_would_stand_over_another_run(path):
    notebook, readme = nbformat.read(path, 4), (ROOT / "README.md").read_text()
    assert publish.with_findings(nbformat.read(path, 4), readme) == notebook
    written = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert not [line for line in publish.answer_of(notebook) if line in written]


def test_the_readme_s_trainer_example_runs_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[0]
    exec(example, namespace := {})
    assert all(w.any() for name, w in namespace["model"].named_parameters() if "lora_B" in name)
    assert list(tmp_path.glob("adapter/*/adapter_model.safetensors"))


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_commands_can_be_pasted_into_zsh(page):
    """It has no comments when interactive, splits no variable into words, and expands brackets."""
    for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text()):
        assert not re.search(r"[#$\[]", re.sub(r"'.*?'|\".*?\"", "", block)), block
