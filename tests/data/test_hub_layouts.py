"""Someone who has only the hub's datasets gets the very rows behind our records.

The hub is stood in for by folders with its repositories' file names, columns and row counts.
"""

import gzip
import json
import random
import re
import shlex
from dataclasses import replace

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from coregate import few_shot, load_task
from coregate.data.catalog import BENCHMARKS
from coregate.experiments import Experiment
from support import ROOT, in_process

FILES = {
    "aps/super_glue": "{task}/{split}-00000-of-00001.parquet",
    "nyu-mll/glue": "{task}/{split}-00000-of-00001.parquet",
    "stanfordnlp/snli": "plain_text/{split}-00000-of-00001.parquet",
    "stanfordnlp/sst2": "data/{split}-00000-of-00001.parquet",
    "fancyzhx/ag_news": "data/{split}-00000-of-00001.parquet",
    "tuetschek/e2e_nlg": "default/{split}/0000.parquet",  # only on the branch of its conversion
}
ON_THE_HUB = [name for name, benchmark in BENCHMARKS.items() if benchmark.hub]
WITHOUT_A_LABEL = {"train": 785, "validation": 158, "test": 176}  # in SNLI


def write(root, name, split, rows):
    repository = BENCHMARKS[name].hub[0]
    path = root / repository.split("/")[1] / FILES[repository].format(task=name, split=split)
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [*BENCHMARKS[name].fields, *["label"] * bool(BENCHMARKS[name].labels)]
    pyarrow.parquet.write_table(pyarrow.table({c: [row[c] for row in rows] for c in columns}), path)
    return path


def read(path):
    with gzip.open(path, "rt") as file:
        return list(map(json.loads, file))


@pytest.mark.parametrize("name", ON_THE_HUB)
def test_the_folder_that_the_error_s_command_downloads_is_read(name, tmp_path):
    with pytest.raises(ValueError) as refusal:
        load_task(name, tmp_path)
    command = shlex.split(re.search("hf download .*", str(refusal.value))[0])
    assert command[2] in FILES and ("refs/convert/parquet" in command) == (name == "e2e")

    benchmark = BENCHMARKS[name]
    for split in ("train", "validation", "test"):
        write(
            tmp_path / "data", name, split, [dict.fromkeys(benchmark.fields, split) | {"label": 0}]
        )
    for folder in ("data", command[-1]):
        task = load_task(name, tmp_path / folder)
        texts = [rows[0][task.fields[0]] for rows in (task.train, task.validation)]
        assert texts == list(benchmark.splits)


def test_a_split_s_rows_are_found_in_any_order_and_with_any_quotation_marks(
    benchmarks, tmp_path, monkeypatch
):
    for name in ("qqp", "rte", "snli"):
        rows = [row for path in benchmarks.glob(f"lmbff/{name}/*/*") for row in read(path)]
        random.Random(0).shuffle(rows)
        first, second = BENCHMARKS[name].fields
        for row in rows:
            row[first], row[second] = row[first].replace('"', ""), row[second].replace('"', '""')
        write(tmp_path, name, "train", rows)
        write(tmp_path, name, "validation", rows[:3])
        expected = few_shot(name, 42, benchmarks)
        monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], rows=(len(rows), 3)))
        found = few_shot(name, 42, tmp_path)
        for part in ("train", "dev"):
            for field in (first, second):
                texts = ([x.strip() for x in own.splits[part][field]] for own in (found, expected))
                assert next(texts) == next(texts)

    write(tmp_path, name, "train", [row | {first: "Something else."} for row in rows])
    with pytest.raises(ValueError, match=r"lacks a row of LM-BFF's split 42.*k-shot/"):
        few_shot(name, 42, tmp_path)


def complete_training_rows(benchmarks, name):
    """Our rows, where the hub has them, and made-up ones in the place of those that we lack."""
    rows = read(benchmarks / name / "train.jsonl.gz")
    benchmark = BENCHMARKS[name]
    filled = [dict.fromkeys(benchmark.fields, "Filler.") | {"label": 0}] * benchmark.rows[0]
    if name in ("qqp", "qnli", "snli"):
        rows = [row for path in benchmarks.glob(f"lmbff/{name}/*/*") for row in read(path)]
        places = random.Random(0).sample(range(len(filled)), len(rows))
    else:
        places = [row["idx"] for row in rows] if name == "boolq" else range(len(rows))
    for place, row in zip(places, rows, strict=True):
        filled[place] = row
    return filled


@pytest.mark.full
def test_every_notebook_of_the_study_finds_the_rows_behind_its_records(
    benchmarks, tmp_path, monkeypatch
):
    files = {}
    for name in set(ON_THE_HUB) - {"snli-binary"}:
        for path in (benchmarks / name).glob("*.jsonl.gz"):
            split = path.name.partition(".")[0]
            rows = complete_training_rows(benchmarks, name) if split == "train" else read(path)
            if name == "snli":
                rows = [rows[0] | {"label": -1}] * WITHOUT_A_LABEL[split] + rows
            if split in WITHOUT_A_LABEL:
                own = files.setdefault(BENCHMARKS[name].hub, {})
                own[split] = datasets.Dataset(
                    pyarrow.parquet.read_table(write(tmp_path, name, split, rows))
                )

    def from_the_hub(*path, revision=None):
        if path == BENCHMARKS["e2e"].hub and revision != "refs/convert/parquet":
            raise RuntimeError("Dataset scripts are no longer supported")
        return files[path]

    recorded, sweep = {}, Experiment.sweep

    def noting(experiment, jobs):
        records = sweep(experiment, jobs)
        for job, record in zip(jobs, records, strict=True):
            recorded.setdefault((job.task, job.split), {})[job.draw, job.holdout] = job, record
        return records

    monkeypatch.setattr(Experiment, "sweep", noting)
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        if notebook.stem.startswith(("table", "figure", "appendix", "igate", "beyond")):
            assert not in_process(notebook, tmp_path, runs_dir=None)[1], notebook.stem

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    monkeypatch.delenv("COREGATE_DATA")
    assert len(recorded) > 25
    for on_one_source in recorded.values():
        task = next(iter(on_one_source.values()))[0].load(None)
        for job, record in on_one_source.values():
            assert job.rows(task).fingerprint == record.data["fingerprint"], job.name
