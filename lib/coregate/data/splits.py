"""A few training rows out of many: a draw for each seed, or one of LM-BFF's few-shot splits.

With the same rows for every seed, an interval would describe that one training set. With rows of
its own for each seed, it describes training sets of that size.
"""

import csv
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from coregate.data.catalog import BENCHMARKS, read_original
from coregate.data.rows import Row
from coregate.data.tasks import Dataset, Task, as_dataset, data_folder, label_array, load_task
from coregate.utils.checks import make_whole


@dataclass(frozen=True)
class Draw:
    """Which training rows to take: `train_rows` in all, and equally many from each class.

    A test set above `test_rows` is cut to one fixed sample, which is the same for every seed.
    `dev_rows` are further training rows, which are set apart for a `Curve`.
    """

    seed: int
    train_rows: int
    test_rows: int | None = None
    dev_rows: int = 0

    def __post_init__(self) -> None:
        make_whole(self, seed=0, train_rows=1, test_rows=1, dev_rows=0)

    def of(self, task: Task) -> Task:
        """`task` with the drawn rows in place of its own."""
        each, left_over = divmod(self.train_rows, len(task.labels))
        if left_over or not each:
            raise ValueError(
                f"train_rows={self.train_rows} cannot be shared equally among the "
                f"{len(task.labels)} classes of {task.name}. Give a multiple of {len(task.labels)}."
            )
        labels = label_array(task.train)
        # The second number keeps this stream apart from the one that orders the batches.
        order = np.random.default_rng([self.seed, 1]).permutation(len(labels))
        chosen, dev, with_dev = [], [], each + self.dev_rows // len(task.labels)
        for label, name in enumerate(task.labels):
            of_class = order[labels[order] == label]
            if len(of_class) < with_dev:
                raise ValueError(
                    f"The class {name!r} of {task.name} has {len(of_class)} training rows, and "
                    f"train_rows={self.train_rows} needs {with_dev}. Lower train_rows, or add rows."
                )
            chosen += of_class[:each].tolist()
            dev += of_class[each:with_dev].tolist()
        splits = {"train": task.train.select(sorted(chosen))}
        splits["validation"] = fixed_sample(task.validation, self.test_rows)
        if dev:
            splits["dev"] = task.train.select(sorted(dev))
        return replace(task, splits=splits)


def fixed_sample(rows: Dataset, size: int | None) -> Dataset:
    """At most `size` of `rows`, in their order, and the same ones every time."""
    if size is None or len(rows) <= size:
        return rows
    return rows.select(np.sort(np.random.default_rng(0).choice(len(rows), size, replace=False)))


SPLIT_SEEDS = (13, 21, 42, 87, 100)
# A digest of each row in LM-BFF's own files, from tools/list_split_rows.py.
LISTED_ROWS = Path(__file__).parent / "subsets" / "lmbff.csv"


@dataclass(frozen=True)
class Split:
    """One of LM-BFF's few-shot splits (Gao, Fisch and Chen, 2021), which IGATE follows.

    It has `shots` training rows and as many dev rows of each class.
    A test set above `test_rows` is cut to one fixed sample."""

    seed: int
    shots: int = 16
    test_rows: int | None = None

    def __post_init__(self) -> None:
        make_whole(self, seed=0, shots=1, test_rows=1)


def few_shot(
    task: str | Task, split: Split | int, data_dir: str | os.PathLike[str] | None = None
) -> Task:
    """One split of `task`, as a task with `.train`, `.dev` and `.validation`.

    `split` may be just a seed. A benchmark given by name takes LM-BFF's own files where the data
    folder has them, and else finds those very rows in its training set. Any other split is drawn by
    their recipe.
    The rows gain the columns that LM-BFF's templates read; see `with_variants`.
    """
    split = split if isinstance(split, Split) else Split(split)
    whole = task if isinstance(task, Task) else load_task(task, data_dir)
    name, parts = whole.name, None
    if isinstance(task, str) and task in BENCHMARKS and BENCHMARKS[task].hub:
        parts = _read(task, split, data_folder(data_dir))
        if not parts and whole.name == task:  # a partial copy would lack most of the rows
            parts = _listed(whole, split)
        if parts and len(whole.validation) == BENCHMARKS[task].rows[1]:
            name = task  # it no longer matters that the training set is partial
    parts = parts or _draw(whole, split)

    test = fixed_sample(whole.validation, split.test_rows)
    splits = {
        part: as_dataset([with_variants(row, whole.fields) for row in rows])
        for part, rows in (parts | {"validation": test.to_list()}).items()
    }
    return replace(whole, name=name, splits=splits)


def with_variants(row: Row, fields: Sequence[str]) -> dict[str, Any]:
    """`row` with two more columns for each field: `<field>_shortened`, without its last character,
    and `<field>_lowered`, with a small first letter."""
    extended = dict(row)
    for field in fields:
        text = row[field].strip()
        extended[f"{field}_shortened"] = text[:-1]
        extended[f"{field}_lowered"] = text[:1].lower() + text[1:]
    return extended


def row_digest(texts: Sequence[str], label: int) -> str:
    """A name for a row that holds across copies, which differ in their quotation marks."""
    bare = [_without_quotes(text) for text in texts]
    return hashlib.sha256("\n".join([*bare, str(label)]).encode()).hexdigest()[:12]


def _without_quotes(text: str) -> str:
    return text.strip().replace('"', "")


def _listed(task: Task, split: Split) -> dict[str, list[dict[str, Any]]]:
    """The rows of LM-BFF's files, with their quotation marks. Empty if they have no such split."""
    with LISTED_ROWS.open(encoding="ascii", newline="") as file:
        wanted = [line for line in csv.reader(file) if line[:2] == [task.name, str(split.seed)]]
    if not wanted or split.shots != 16:
        return {}
    columns = task.train.select_columns([*task.fields, "label"]).to_dict().values()
    rows = enumerate(zip(*columns, strict=True))
    numbers = {row_digest(texts, label): number for number, (*texts, label) in rows}

    parts: dict[str, list[dict[str, Any]]] = {"train": [], "dev": []}
    for _, _, part, digest, *quotes in wanted:
        if digest not in numbers:
            raise ValueError(
                f"This copy of {task.name} lacks a row of LM-BFF's split {split.seed}. Put their "
                "own files, the folder k-shot/ from https://github.com/princeton-nlp/LM-BFF, into "
                "the data folder."
            )
        row = task.train[numbers[digest]]
        for field, places in zip(task.fields, quotes, strict=True):
            row[field] = _without_quotes(row[field])
            for place in map(int, places.split()):
                row[field] = f'{row[field][:place]}"{row[field][place:]}'
        parts[part].append(row)
    return parts


def _draw(task: Task, split: Split) -> dict[str, list[dict[str, Any]]]:
    labels = label_array(task.train)
    for label, name in enumerate(task.labels):
        count = (labels == label).sum()
        if count < 2 * split.shots:
            raise ValueError(
                f"The class {name!r} of {task.name} has {count} training rows, and {split.shots} "
                f"shots need {2 * split.shots}: as many again for dev. Lower shots, or add rows."
            )
    order = np.random.RandomState(split.seed).permutation(len(labels))  # NumPy's legacy generator
    shuffled = labels[order]
    by_class = np.array(
        [order[shuffled == label][: 2 * split.shots] for label in dict.fromkeys(shuffled)]
    )
    halves = zip(("train", "dev"), np.split(by_class, 2, axis=1), strict=True)
    return {part: task.train.select(rows.ravel()).to_list() for part, rows in halves}


def _read(name: str, split: Split, root: Path | None) -> dict[str, list[dict[str, Any]]] | None:
    if root is None:
        return None
    benchmark, stem = BENCHMARKS[name], f"{split.shots}-{split.seed}"
    folders = [root / "lmbff" / name / stem, root / "k-shot" / benchmark.title / stem]
    folder = next(filter(Path.is_dir, folders), None)
    if folder is None:
        return None
    parts = {}
    for part in ("train", "dev"):
        files = (folder / f"{part}{suffix}" for suffix in (".jsonl.gz", ".jsonl", ".tsv"))
        path = next(filter(Path.is_file, files), None)
        parts[part] = read_original(name, path, benchmark.labels) if path else []
        labels = [row["label"] for row in parts[part] if row.keys() >= set(benchmark.fields)]
        if sorted(labels) != sorted([*range(len(benchmark.labels))] * split.shots):
            raise ValueError(
                f"{folder} needs a {part} file with the columns {list(benchmark.fields)} and "
                f"{split.shots} rows of each class. Mend it, or move it away to draw the split."
            )
    return parts
