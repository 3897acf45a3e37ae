"""A saved model's card. It names the settings and the labels, and none of the training texts."""

import json
from collections.abc import Mapping
from pathlib import Path

from coregate.data.template import Template
from coregate.files import replacing
from coregate.settings import Settings

_MARK = (
    "<!-- Written by coregate, which replaces this file on saving unless this line is removed. -->"
)


def write(folder: Path, settings: Settings, included: bool, registered: Mapping[str, int]) -> None:
    """Write README.md, unless the folder has one of the user's own."""
    path = folder / "README.md"
    if path.exists() and _MARK.encode() not in path.read_bytes():
        return
    source = Path(settings.model)
    name = source.name if source.is_dir() else settings.model  # a local path is private
    row = dict.fromkeys(Template.parse(settings.template).columns, "...")
    shown = settings.to_json(defaults=False) | {"model": name}
    lines = [
        "---",
        "library_name: coregate",
        "pipeline_tag: text-classification",
        *([] if source.is_dir() else [f"base_model: {json.dumps(name)}"]),
        "---",
        _MARK,
        "",
        "# A prompt-tuned text classifier",
        "",
        f"It chooses among {len(settings.label_words)} labels, by scoring one word for each. "
        + (
            "Its language model was trained too, and is in this folder."
            if included
            else "Its language model is frozen, and is loaded from where it came."
        ),
        "",
        "    from coregate import PromptClassifier",
        "",
        f"    PromptClassifier.load(folder).predict([{row!r}])",
        "",
        *(
            f"It needs a {kind} of its author's, which must be registered first.\n"
            for kind in registered
        ),
        "## Settings",
        "",
        *(f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in shown.items()),
        "",
    ]
    with replacing(path) as temporary:
        temporary.write_text("\n".join(lines), encoding="utf-8")
