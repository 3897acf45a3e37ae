"""The original GLUE, SuperGLUE and AG News downloads, read into the hub's columns and label ids."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from coregate.readers.tables import read_table
from coregate.readers.text import open_text

Rows = Iterator[dict[str, Any]]

# By task: our columns, and what GLUE's header calls them.
_GLUE_COLUMNS = {
    "rte": {"premise": "sentence1", "hypothesis": "sentence2", "label": "label"},
    "mrpc": {"sentence1": "#1 String", "sentence2": "#2 String", "label": "Quality"},
    "qqp": {"question1": "question1", "question2": "question2", "label": "is_duplicate"},
    "qnli": {"question": "question", "sentence": "sentence", "label": "label"},
    "snli": {"premise": "sentence1", "hypothesis": "sentence2", "label": "gold_label"},
    "sst2": {"sentence": "sentence", "label": "label"},
}


def read_original(task: str, path: Path, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Read one split of `task`. A row without a gold label gets -1, as on the hub."""
    ids = {name: i for i, name in enumerate(labels)} | {str(i): i for i in range(len(labels))}
    ids |= {"-": -1, "-1": -1}
    if path.suffix == ".csv" and task == "ag_news":
        rows = _ag_news(path)
    elif path.suffix == ".tsv" and task in _GLUE_COLUMNS:
        rows = _glue(task, path)
    else:
        rows = _superglue(task, path)
    try:
        return [row | {"label": ids[str(row["label"])]} for row in rows]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not laid out like {task}'s file ({type(error).__name__}: {error}). "
            "Use the original download, or JSON Lines with the hub's columns."
        ) from error


def _superglue(task: str, path: Path) -> Rows:
    for row in read_table(path):
        if task == "multirc" and "passage" in row:
            yield from _multirc(row)
        else:
            row.pop("version", None)
            spans = row.pop("target", {})  # WSC
            yield row | spans


def _multirc(row: dict[str, Any]) -> Rows:
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            yield {
                "paragraph": row["passage"]["text"],
                "question": question["question"],
                "answer": answer["text"],
                "idx": {
                    "paragraph": row["idx"],
                    "question": question["idx"],
                    "answer": answer["idx"],
                },
                "label": answer["label"],
            }


def _glue(task: str, path: Path) -> Rows:
    with open_text(path) as file:
        lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        header = next(lines, [])
        if missing := [name for name in _GLUE_COLUMNS[task].values() if name not in header]:
            raise ValueError(f"its header lacks GLUE's columns {missing}")
        indices = {column: header.index(name) for column, name in _GLUE_COLUMNS[task].items()}
        if task == "snli":
            indices["label"] = -1  # some lines have more cells than the header
        for number, cells in enumerate(filter(None, lines)):
            if task == "qqp" and len(cells) < len(header):
                continue  # the first release of QQP has a few broken lines, which GLUE skips
            row = {column: cells[place] for column, place in indices.items()}
            yield row if task == "snli" else row | {"idx": number}


def _ag_news(path: Path) -> Rows:
    with open_text(path) as file:
        for label, title, description in filter(None, csv.reader(file)):
            yield {"text": f"{title} {description}", "label": int(label) - 1}
