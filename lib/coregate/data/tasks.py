"""Tasks: the benchmarks from a folder or the hub, the bundled samples, and one's own rows."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow
from pyarrow.parquet import read_table as read_parquet

from coregate.data.catalog import BENCHMARKS, Benchmark, base_name, read_original
from coregate.data.rows import Rows, as_rows, class_indices, texts
from coregate.tables import read_table
from coregate.utils.checks import one_of
from coregate.utils.files import find

Dataset = Any  # a datasets.Dataset; that package is slow to import, and reading records needs none
SPLITS = ("train", "validation")
_FILE_NAMES = {"validation": ["val", "dev", "devset"], "test": ["testset_w_refs"]}  # in downloads
_SAMPLES_DIR = Path(__file__).parent / "samples"
# For each partial copy that runs are recorded on: its row numbers among the official training rows.
_SUBSETS = {path.stem: path for path in (Path(__file__).parent / "subsets").glob("*.txt")}
_AG_NEWS_FIRST_ROWS = 10429


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Training and validation rows, whose `label` column indexes `labels`."""

    name: str  # a partial copy of a benchmark carries its row count, as in "boolq@1933"
    fields: tuple[str, ...]
    labels: list[str]
    splits: dict[str, Dataset]

    @classmethod
    def from_rows(
        cls,
        name: str,
        train: Rows,
        validation: Rows,
        *,
        fields: Sequence[str],
        labels: Sequence[Any],
        label_column: str = "label",
    ) -> Self:
        """A task from any rows. `labels` lists the values of `label_column`, in class order."""
        import datasets

        splits = {}
        for split, given in zip(SPLITS, (train, validation), strict=True):
            rows = as_rows(given, fields)
            columns: dict[str, list[Any]] = {field: texts(rows, field) for field in fields}
            if labels:
                columns["label"] = class_indices(rows, label_column, labels)
            splits[split] = datasets.Dataset.from_dict(columns)
        return cls(name, tuple(fields), [str(label) for label in labels], splits)

    @property
    def train(self) -> Dataset:
        """The training rows."""
        return self._split("train")

    @property
    def dev(self) -> Dataset:
        """A few-shot split's rows for choosing a checkpoint."""
        if "dev" not in self.splits:
            raise ValueError(f"{self.name} has no dev rows; only a split from few_shot has them.")
        return self.splits["dev"]

    @property
    def validation(self) -> Dataset:
        """The rows to score: the official validation set, or AG News's test set."""
        return self._split("validation")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the texts and labels, in order, whatever file format they came from."""
        dev = [self.dev] if "dev" in self.splits else []
        return self._digest(self.train, self.validation, *dev)

    @cached_property
    def test_fingerprint(self) -> str:
        """The same for the validation rows alone, which all few-shot splits of a task share."""
        return self._digest(self.validation)

    def holdout(self, rows: int) -> Self:
        """The task with a fixed sample of its training rows in place of the validation set."""
        if not 0 < rows < len(self.train):
            raise ValueError(
                f"Cannot hold out {rows} of {self.name}'s {len(self.train)} training rows."
            )
        held, kept = np.split(np.random.default_rng(0).permutation(len(self.train)), [rows])
        parts = (self.train.select(sorted(kept)), self.train.select(sorted(held)))
        return replace(self, splits=dict(zip(SPLITS, parts, strict=True)))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows)} {split}" for split, rows in self.splits.items())
        return f"Task({self.name!r}: {sizes}; fields {list(self.fields)}; labels {self.labels})"

    def _digest(self, *splits: Dataset) -> str:
        digest = hashlib.sha256()
        for split in splits:
            columns = split.to_dict()
            content = [[text.strip() for text in columns[field]] for field in self.fields]
            digest.update(json.dumps([self.fields, content, columns.get("label")]).encode())
        return digest.hexdigest()[:16]

    def _split(self, split: str) -> Dataset:
        if split not in self.splits:
            raise ValueError(
                f"This copy of {base_name(self.name)} has no {split} file. "
                "Add it to the folder, or point data_dir at a complete download."
            )
        return self.splits[split]


def as_dataset(rows: list[dict[str, Any]]) -> Dataset:
    """These rows as a `datasets.Dataset`."""
    import datasets

    return datasets.Dataset.from_list(rows)


def label_array(rows: Dataset) -> np.ndarray:
    """Each row's class index. Through Arrow, that takes no step in Python for each row."""
    return rows.with_format("arrow")[:]["label"].to_numpy()


def task_name(task: str | Task) -> str:
    """The name of a task, however it is given."""
    return task.name if isinstance(task, Task) else task


def built_in_name(task: str | Task) -> str:
    """The built-in task that this is, by name or as loaded. A task of the user's own gives ""."""
    if not isinstance(task, Task):
        return one_of("task", base_name(task) if isinstance(task, str) else task, BENCHMARKS)
    name = base_name(task.name)
    known = BENCHMARKS.get(name)
    return (
        name if known and (known.fields, list(known.labels)) == (task.fields, task.labels) else ""
    )


def data_folder(data_dir: str | os.PathLike[str] | None) -> Path | None:
    """`data_dir`, else `$COREGATE_DATA`, else None for the hub."""
    folder = data_dir or os.environ.get("COREGATE_DATA")
    return find(folder) if folder else None


def load_task(name: str, data_dir: str | os.PathLike[str] | None = None) -> Task:
    """Load a built-in task from `data_dir`, else `$COREGATE_DATA`, else the Hugging Face hub.

    A folder holds repositories from the hub, `<task>/<split>.jsonl.gz` files with their columns, or
    an original download. The samples ship with the package, and never stand in for a benchmark that
    cannot be found. "boolq@1933" and "ag_news@10429", the partial copies that we have records on,
    are also cut from complete ones.
    """
    base = built_in_name(name)
    benchmark = BENCHMARKS[base]
    if not benchmark.hub:
        return _load_sample(base)
    folder = data_folder(data_dir)
    splits = _from_folder(base, folder) if folder else _from_hub(base)
    splits = {split: _labelled(base, split, rows) for split, rows in splits.items()}

    train, validation = (len(splits.get(split, ())) for split in SPLITS)
    copy_name = base
    if (train, validation) != benchmark.rows:
        copy_name += f"@{train}" if validation == benchmark.rows[1] else f"@{train}+{validation}"
    elif name in _SUBSETS:
        listed = np.array(_SUBSETS[name].read_text(encoding="ascii").split(), dtype=int)
        splits["train"], copy_name = splits["train"].select(listed), name
    elif name == f"ag_news@{_AG_NEWS_FIRST_ROWS}":
        splits["train"], copy_name = splits["train"].select(range(_AG_NEWS_FIRST_ROWS)), name
    if name not in (base, copy_name):
        raise ValueError(
            f"{name!r} was asked for, but the copy within reach is {copy_name!r}. "
            "Point data_dir at the other copy, or ask for this one."
        )
    return Task(copy_name, benchmark.fields, list(benchmark.labels), splits)


def _load_sample(name: str) -> Task:
    fields, labels = BENCHMARKS[name].fields, BENCHMARKS[name].labels
    rows = read_table(_SAMPLES_DIR / f"{name.removeprefix('sample-')}.tsv")
    train, validation = ([row for row in rows if row["split"] == split] for split in SPLITS)
    return Task.from_rows(name, train, validation, fields=fields, labels=labels)


def _from_folder(name: str, root: Path) -> dict[str, Dataset]:
    benchmark = BENCHMARKS[name]
    name, original = benchmark.part_of or name, benchmark.folder or benchmark.title
    folders = [root / name, root / original, *([root] if root.name in (name, original) else [])]
    splits = {}
    for split, file in zip(SPLITS, benchmark.splits, strict=True):
        candidates = (
            folder / f"{stem}{suffix}"
            for folder in folders
            for suffix in (".jsonl.gz", ".jsonl", ".tsv", ".csv")
            for stem in (file, *_FILE_NAMES.get(file, ()))
        )
        path = next(filter(Path.is_file, candidates), None)
        if path:
            splits[split] = as_dataset(read_original(name, path, BENCHMARKS[name].labels))
    if not splits:
        splits = _from_repository(benchmark, root)
    if not splits:
        cause = f"holds no {benchmark.hub_folder}/, {name}/ or {original}/ data"
        cause = cause if root.is_dir() else "is no folder"
        raise ValueError(f"Cannot load {name}: {str(root)!r} {cause}. {_remedy(name)}")
    return splits


def _from_repository(benchmark: Benchmark, root: Path) -> dict[str, Dataset]:
    """The Parquet files of a repository from the hub, which is `root` or lies in it."""
    import datasets

    folder = root if root.name == benchmark.hub_folder else root / benchmark.hub_folder
    part = benchmark.hub[1] if len(benchmark.hub) > 1 else "*"
    splits = {}
    for split, file in zip(SPLITS, benchmark.splits, strict=True):
        # A repository's own files are named like the first, and the hub's conversions the second.
        patterns = f"{part}/{file}-*.parquet", f"{part}/{file}/*.parquet"
        paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
        if paths:
            splits[split] = datasets.Dataset(pyarrow.concat_tables(map(read_parquet, paths)))
    return splits


def _from_hub(name: str) -> dict[str, Dataset]:
    import datasets

    benchmark = BENCHMARKS[name]
    try:
        loaded = datasets.load_dataset(*benchmark.hub, revision=benchmark.revision)
    except Exception as error:  # the hub client's errors share no narrower base
        raise ValueError(
            f"Cannot load {name}: no data folder is set, and {benchmark.hub[0]} could not be read "
            f"from the Hugging Face hub ({type(error).__name__}: {error}). {_remedy(name)}"
        ) from error
    return {split: loaded[file] for split, file in zip(SPLITS, benchmark.splits, strict=True)}


def _labelled(name: str, split: str, rows: Dataset) -> Dataset:
    """The rows that have a class: -1 marks those on which SNLI's annotators did not agree."""
    needed = [*BENCHMARKS[name].fields, *(["label"] if BENCHMARKS[name].labels else [])]
    missing = [column for column in needed if column not in rows.column_names]
    if missing:
        raise ValueError(f"{name}'s {split} rows lack the columns {missing}. {_remedy(name)}")
    if "label" not in needed:
        return rows
    whole = BENCHMARKS[name].part_of
    if whole:
        ids = {BENCHMARKS[whole].labels.index(x): i for i, x in enumerate(BENCHMARKS[name].labels)}
        rows = as_dataset([row | {"label": ids.get(row["label"], -1)} for row in rows.to_list()])
    has_class = label_array(rows) >= 0
    return rows if has_class.all() else rows.select(np.flatnonzero(has_class))


def _remedy(name: str) -> str:
    benchmark = BENCHMARKS[name]
    command = f"hf download {benchmark.hub[0]} --repo-type dataset"
    if benchmark.revision:
        command += f" --revision {benchmark.revision}"
    return (
        "Download it into a folder data/, and give that as data_dir or in COREGATE_DATA: "
        f"{command} --local-dir data/{benchmark.hub_folder}"
    )
