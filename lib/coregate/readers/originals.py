"""The original GLUE, SuperGLUE and AG News downloads, read into the hub's columns and label ids."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from coregate.readers.tables import open_text, read_table

Rows = Iterator[dict[str, Any]]

# By task: our column, and the position of its cell in a line of GLUE's TSV. Names will not do: some
# SNLI lines have more cells than the header, and only the last is sure to be the gold label.
_TSV_CELLS = {
    "rte": {"premise": 1, "hypothesis": 2, "label": -1},
    "mrpc": {"sentence1": 3, "sentence2": 4, "label": 0},
    "qqp": {"question1": 3, "question2": 4, "label": 5},
    "qnli": {"question": 1, "sentence": 2, "label": -1},
    "snli": {"premise": 7, "hypothesis": 8, "label": -1},
    "sst2": {"sentence": 0, "label": 1},
}


def read_original(task: str, path: Path, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Read one split of `task`. A row without a gold label gets -1, as on the hub."""
    ids = {name: i for i, name in enumerate(labels)} | {str(i): i for i in range(len(labels))}
    ids |= {"-": -1, "-1": -1}
    if path.suffix == ".csv":
        rows = _ag_news(path)
    elif path.suffix == ".tsv":
        rows = _glue(task, path)
    else:
        rows = _superglue(task, path)
    try:
        return [row | {"label": ids[str(row["label"])]} for row in rows]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not laid out like {task}'s file ({type(error).__name__}: {error}). "
            "Download it again."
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
        next(lines, None)
        for number, cells in enumerate(filter(None, lines)):
            if task == "qqp" and len(cells) < 6:
                continue  # the first release of QQP has a few broken lines, which GLUE skips
            row = {column: cells[position] for column, position in _TSV_CELLS[task].items()}
            yield row if task == "snli" else row | {"idx": number}


def _ag_news(path: Path) -> Rows:
    with open_text(path) as file:
        for label, title, description in filter(None, csv.reader(file)):
            yield {"text": f"{title} {description}", "label": int(label) - 1}
