"""Links between the README, the manual and the notebooks lead somewhere, and findings agree."""

import re
import runpy

import pytest

from support import ROOT, links, pages, prose


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_links_reach_their_file_and_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor.lower() in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("index", ["README.md", "notebooks/00_start_here.ipynb"])
def test_an_index_names_every_notebook(index):
    linked = {name.rpartition("/")[2] for name, _ in links(ROOT / index)} | {"00_start_here.ipynb"}
    assert {path.name for path in ROOT.glob("notebooks/*.ipynb")} <= linked


def test_the_readme_s_findings_are_the_notebooks():
    with_findings = runpy.run_path(str(ROOT / "tools" / "publish.py"))["with_findings"]
    readme = (ROOT / "README.md").read_text()
    assert with_findings(readme) == readme
    altered = re.sub(r"(table1_main.ipynb\) \|[^|]*\|).*", r"\1 CoRe wins. |", readme)
    assert altered != readme == with_findings(altered)
