"""How `make site` turns the README, the manual and the notebooks' stored outputs into a site."""

import json
from pathlib import Path

from sphinx.application import Sphinx

project = html_title = "coregate"
author = copyright = "The coregate maintainers"
extensions = ["myst_nb", "sphinx_external_toc", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source folder is the repository itself, so that every relative link works as it is.
include_patterns = ["*.md", "docs/*.md", "notebooks/*.ipynb", "tools/site/*.rst"]
external_toc_path = str(Path(__file__).with_name("contents.yml"))

nb_execution_mode = "off"
nb_render_markdown_format = "myst"
nb_code_prompt_show, nb_code_prompt_hide = "Show the code", "Hide the code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
default_role = "code"

html_theme = "sphinx_book_theme"
html_theme_options = {"home_page_in_toc": True, "navbar_persistent": []}
html_static_path = html_css_files = ["tables.css"]


def fold_code(app: Sphinx, page: str, source: list[str]) -> None:
    """Fold a notebook's code, except where it is the explanation itself."""
    if not page.startswith("notebooks/") or page.endswith("your_experiment"):
        return
    notebook = json.loads(source[0])
    for cell in notebook["cells"]:
        tags = cell["metadata"].setdefault("tags", [])
        if cell["cell_type"] == "code" and "live" not in tags:
            tags.append("hide-input")
    source[0] = json.dumps(notebook)


def setup(app: Sphinx) -> None:
    app.connect("source-read", fold_code)
