"""Every link between the README, the manual and the notebooks leads somewhere."""

import re

import nbformat
import pytest

from support import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")])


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


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_their_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor.lower() in anchors(target), f"{name}#{anchor}"
