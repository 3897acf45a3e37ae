"""The built-in tasks: what each holds, and how its original download is laid out.

Columns and label ids are those of the Hugging Face hub.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coregate.tables import formats, read_table

SUPERGLUE = "aps/super_glue"
GLUE = "nyu-mll/glue"


@dataclass(frozen=True)
class Benchmark:
    """One built-in task."""

    title: str
    hub: tuple[str, ...]  # the arguments of datasets.load_dataset; none for a bundled sample
    fields: tuple[str, ...]  # the text columns, in the order that a template reads them
    labels: tuple[str, ...]  # class names, by label id
    words: tuple[str, ...]  # their label words in CoRe's runs, which the paper leaves to us
    rows: tuple[int, int]  # labelled training and validation rows in a complete copy
    tokens: int  # in an average example, to estimate a run's cost
    folder: str = ""  # in the original download, if that is not its title
    splits: tuple[str, str] = ("train", "validation")  # the files that serve as those
    part_of: str = ""  # the task from which it keeps the rows of its own classes
    revision: str | None = None  # the hub's branch, if its main one holds no data

    @property
    def hub_folder(self) -> str:
        """What its repository on the hub is called, without the owner."""
        return self.hub[0].partition("/")[2]


_NLI, _PAIR = ("premise", "hypothesis"), ("sentence1", "sentence2")
_CB = ("entailment", "contradiction", "neutral"), ("yes", "no", "maybe")
_ENTAILS = ("entailment", "not_entailment"), ("yes", "no")
_TRUTH = ("False", "True"), ("no", "yes")
_SAME = ("not_equivalent", "equivalent"), ("no", "yes")
_E2E = ("meaning_representation", "human_reference")

# fmt: off
BENCHMARKS = {
    "cb": Benchmark("CB", (SUPERGLUE, "cb"), _NLI, *_CB, (250, 56), 81),
    "rte": Benchmark("RTE", (SUPERGLUE, "rte"), _NLI, *_ENTAILS, (2490, 277), 70),
    "wsc": Benchmark(
        "WSC", (SUPERGLUE, "wsc"), ("text", "span1_text", "span2_text"), *_TRUTH, (554, 104), 34),
    "wic": Benchmark("WiC", (SUPERGLUE, "wic"), (*_PAIR, "word"), *_TRUTH, (5428, 638), 23),
    "copa": Benchmark(
        "COPA", (SUPERGLUE, "copa"), ("premise", "question", "choice1", "choice2"),
        ("choice1", "choice2"), ("first", "second"), (400, 100), 26),
    "boolq": Benchmark(
        "BoolQ", (SUPERGLUE, "boolq"), ("passage", "question"), *_TRUTH, (9427, 3270), 137),
    "multirc": Benchmark(
        "MultiRC", (SUPERGLUE, "multirc"), ("paragraph", "question", "answer"), *_TRUTH,
        (27243, 4848), 349),
    "mrpc": Benchmark("MRPC", (GLUE, "mrpc"), _PAIR, *_SAME, (3668, 408), 60),
    "qqp": Benchmark(
        "QQP", (GLUE, "qqp"), ("question1", "question2"), ("not_duplicate", "duplicate"),
        ("no", "yes"), (363846, 40430), 33),
    "qnli": Benchmark(
        "QNLI", (GLUE, "qnli"), ("question", "sentence"), *_ENTAILS, (104743, 5463), 53),
    "snli": Benchmark(
        "SNLI", ("stanfordnlp/snli",), _NLI, ("entailment", "neutral", "contradiction"),
        ("yes", "maybe", "no"), (549367, 9842), 27),
    # SNLI's test file is its training pool: ample for a draw, and whole in every copy.
    "snli-binary": Benchmark(
        "two-class SNLI", ("stanfordnlp/snli",), _NLI, ("entailment", "contradiction"),
        ("yes", "no"), (6605, 6607), 33, "SNLI", ("test", "validation"), part_of="snli"),
    "sst2": Benchmark(
        "SST-2", ("stanfordnlp/sst2",), ("sentence",), ("negative", "positive"),
        ("negative", "positive"), (67349, 872), 14),
    "ag_news": Benchmark(
        "AG News", ("fancyzhx/ag_news",), ("text",), ("World", "Sports", "Business", "Sci/Tech"),
        ("world", "sports", "business", "technology"), (120000, 7600), 54, "ag_news_csv",
        ("train", "test")),
    # Generation, so it has no classes. Its validation file is its training pool.
    "e2e": Benchmark(
        "E2E", ("tuetschek/e2e_nlg",), _E2E, (), (), (4672, 4693), 65, "e2e-dataset",
        ("validation", "test"), revision="refs/convert/parquet"),
    # The bundled samples, written for this project.
    "sample-nli": Benchmark("sample-nli", (), _NLI, *_CB, (87, 57), 20),
    "sample-paraphrase": Benchmark("sample-paraphrase", (), _PAIR, *_SAME, (72, 48), 20),
    "sample-restaurants": Benchmark("sample-restaurants", (), _E2E, (), (), (24, 12), 45),
}
# fmt: on


def base_name(name: str) -> str:
    """The task that `name` is a partial copy of, as "boolq@1933" is of "boolq", or else itself."""
    return name.partition("@")[0]


def task_title(name: str) -> str:
    """A task as a reader knows it, such as "BoolQ". A user's own name stays as it is."""
    return BENCHMARKS[base_name(name)].title if base_name(name) in BENCHMARKS else name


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
    if not labels:
        return [dict(zip(_E2E, row.values(), strict=False)) for row in read_table(path)]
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


def _open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(formats.open_bytes(path), "utf-8-sig", newline="")


def _superglue(task: str, path: Path) -> Iterator[dict[str, Any]]:
    for row in read_table(path):
        if task == "multirc" and "passage" in row:
            yield from _multirc(row)
        else:
            row.pop("version", None)
            spans = row.pop("target", {})  # WSC
            yield row | spans


def _multirc(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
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


def _glue(task: str, path: Path) -> Iterator[dict[str, Any]]:
    with _open_text(path) as file:
        lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        header = next(lines, [])
        missing = [name for name in _GLUE_COLUMNS[task].values() if name not in header]
        if missing:
            raise ValueError(f"its header lacks GLUE's columns {missing}")
        indices = {column: header.index(name) for column, name in _GLUE_COLUMNS[task].items()}
        if task == "snli":
            indices["label"] = -1  # some lines have more cells than the header
        for number, cells in enumerate(filter(None, lines)):
            if task == "qqp" and len(cells) < len(header):
                continue  # the first release of QQP has a few broken lines, which GLUE skips
            row = {column: cells[place] for column, place in indices.items()}
            yield row if task == "snli" else row | {"idx": number}


def _ag_news(path: Path) -> Iterator[dict[str, Any]]:
    with _open_text(path) as file:
        for label, title, description in filter(None, csv.reader(file)):
            yield {"text": f"{title} {description}", "label": int(label) - 1}
