"""`load_task` from the hub, from a folder of JSON Lines, and from the original downloads."""

import gzip
import json
from collections import Counter

import datasets
import pytest

from coregate import load_task
from support import write_cb

NLI = ["premise", "hypothesis"]
# Each task's hub id and text columns, written out apart from the catalogue that they check.
HUB = {
    "cb": ("aps/super_glue/cb", NLI),
    "rte": ("aps/super_glue/rte", NLI),
    "wsc": ("aps/super_glue/wsc", ["text", "span1_text", "span2_text"]),
    "wic": ("aps/super_glue/wic", ["word", "sentence1", "sentence2"]),
    "copa": ("aps/super_glue/copa", ["premise", "choice1", "choice2", "question"]),
    "boolq": ("aps/super_glue/boolq", ["question", "passage"]),
    "multirc": ("aps/super_glue/multirc", ["paragraph", "question", "answer"]),
    "mrpc": ("nyu-mll/glue/mrpc", ["sentence1", "sentence2"]),
    "qqp": ("nyu-mll/glue/qqp", ["question1", "question2"]),
    "qnli": ("nyu-mll/glue/qnli", ["question", "sentence"]),
    "snli": ("stanfordnlp/snli", NLI),
    "sst2": ("stanfordnlp/sst2", ["sentence"]),
    "ag_news": ("fancyzhx/ag_news", ["text"]),
}


@pytest.fixture
def no_folder(monkeypatch):
    monkeypatch.delenv("COREGATE_DATA", raising=False)


@pytest.mark.parametrize("name", HUB)
def test_the_hub_through_a_local_stand_in(name, tmp_path, monkeypatch, no_folder):
    """The real `datasets.load_dataset` reads Parquet files that have the hub's schema."""
    hub_id, columns = HUB[name]
    schema = {column: datasets.Value("string") for column in columns}
    features = datasets.Features(schema | {"label": datasets.ClassLabel(names=["a", "b"])})
    splits = {"train": [0, -1, 1], "validation": [1, 0], "test": [-1, -1]}
    if name == "ag_news":
        splits = {"train": [0, 1], "test": [1, 0]}
    for split, labels in splits.items():
        rows = [{**dict.fromkeys(columns, split), "label": label} for label in labels]
        table = datasets.Dataset.from_list(rows, features=features)
        table.to_parquet(tmp_path / hub_id / f"{split}-00000-of-00001.parquet")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *parts, **_: real(str(tmp_path.joinpath(*parts)), cache_dir=str(tmp_path / "cache")),
    )
    task = load_task(name)
    assert (list(task.train["label"]), list(task.validation["label"])) == ([0, 1], [1, 0])
    assert sorted(task.fields) == sorted(columns)


def test_no_data_within_reach_says_where_to_get_it(monkeypatch, no_folder, tmp_path):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    remedy = r"data_dir.*COREGATE_DATA: hf download aps/super_glue"
    with pytest.raises(ValueError, match="could not be read from the Hugging Face hub.*" + remedy):
        load_task("cb")
    with pytest.raises(ValueError, match="holds no super_glue/, cb/ or CB/ data.*" + remedy):
        load_task("cb", tmp_path)
    with pytest.raises(ValueError, match="is no folder"):
        load_task("cb", tmp_path / "absent")


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"Unknown task 'CB'.*boolq.*Did you mean 'cb'"):
        load_task("CB")


def test_data_dir_comes_before_the_environment(tmp_path, rows, monkeypatch):
    monkeypatch.setenv("COREGATE_DATA", str(write_cb(tmp_path / "a", rows[:2])))
    assert len(load_task("cb").train) == 2
    assert len(load_task("cb", write_cb(tmp_path / "b", rows[:3])).train) == 3


def test_a_relative_folder_is_found_from_the_notebooks_folder_too(tmp_path, rows, monkeypatch):
    write_cb(tmp_path / "data", rows)
    (tmp_path / "notebooks").mkdir()
    monkeypatch.setattr("coregate.utils.files.project_root", lambda: tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert len(load_task("cb", "data").train) == 7


def test_a_partial_copy_has_a_name_of_its_own(tmp_path, rows):
    write_cb(tmp_path, rows)
    assert load_task("cb", tmp_path).name == load_task("cb@7+7", tmp_path).name == "cb@7+7"
    with pytest.raises(ValueError, match="the copy within reach is 'cb@7\\+7'"):
        load_task("cb@100", tmp_path)


def write_boolq(root, train, validation):
    (root / "boolq").mkdir()
    for split, rows in (("train", train), ("validation", validation)):
        (root / "boolq" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


def test_the_recorded_part_of_boolq_is_cut_from_a_complete_copy(tmp_path):
    rows = [{"passage": "P", "question": str(i), "label": i % 2} for i in range(9427)]
    write_boolq(tmp_path, rows, rows[:3270])
    assert len(load_task("boolq", tmp_path).train) == 9427
    part = load_task("boolq@1933", tmp_path)
    places = list(map(int, part.train["question"]))
    assert (part.name, len(set(places)), len(part.validation)) == ("boolq@1933", 1933, 3270)
    assert (places[:4], places[-1]) == ([1, 7, 11, 13], 9426)
    with pytest.raises(ValueError, match="the copy within reach is 'boolq'"):
        load_task("boolq@1934", tmp_path)


def test_that_cut_has_the_fingerprint_of_the_real_part(benchmarks, tmp_path):
    real = load_task("boolq@1933", benchmarks)
    by_place = {row["idx"]: row for row in real.train}
    filler = real.validation[0]
    write_boolq(tmp_path, [by_place.get(i, filler) for i in range(9427)], real.validation)
    assert load_task("boolq@1933", tmp_path).fingerprint == real.fingerprint


def test_a_missing_split_column_or_label_is_named(tmp_path, rows):
    with pytest.raises(ValueError, match="no train file"):
        _ = load_task("cb", write_cb(tmp_path / "a", rows, ["validation"])).train
    with pytest.raises(ValueError, match=r"lack the columns \['hypothesis'\]"):
        load_task("cb", write_cb(tmp_path / "b", [{"premise": "a", "label": 0}]))
    with pytest.raises(ValueError, match=r"train\.jsonl\.gz.*'7'"):
        load_task("cb", write_cb(tmp_path / "c", [rows[0] | {"label": 7}]))


MULTIRC = {
    "idx": 4,
    "passage": {
        "text": "P",
        "questions": [
            {"idx": 5, "question": "Q", "answers": [{"idx": 6, "text": "A", "label": 1}]}
        ],
    },
}
WSC = {"text": "T", "target": {"span1_text": "a", "span2_text": "b"}, "label": True}
SNLI = (
    "index\tsentence1\tsentence2\tlabel1\tgold_label\n"
    "0\tA\tB\tneutral\t-\n"
    "1\tP\tH\tneutral\tneutral\tneutral\tcontradiction\n"
)
MRPC = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n1\t7\t8\tA\tB\r\n"
QQP = 'id\tquestion1\tquestion2\tis_duplicate\nbroken\t0\n1\tA ""x""\tB\t0\n'
RTE = 'index\tsentence1\tsentence2\tlabel\n0\t"P\tH\tnot_entailment\n'


@pytest.mark.parametrize(
    ("name", "file", "content", "expected"),
    [
        ("cb", "CB/val.jsonl", '{"premise":"P","hypothesis":"H","label":"neutral"}', ["P", "H", 2]),
        ("wsc", "WSC/val.jsonl", json.dumps(WSC), ["T", "a", "b", 1]),
        ("multirc", "MultiRC/val.jsonl", json.dumps(MULTIRC), ["P", "Q", "A", 1]),
        ("rte", "RTE/dev.tsv", RTE, ['"P', "H", 1]),
        ("mrpc", "MRPC/dev.tsv", MRPC, ["A", "B", 1]),
        ("qqp", "QQP/dev.tsv", QQP, ['A ""x""', "B", 0]),
        ("qnli", "QNLI/dev.tsv", "question\tsentence\tlabel\nQ\tS\tentailment\n", ["Q", "S", 0]),
        ("sst2", "SST-2/dev.tsv", "sentence\tlabel\nfine \t1\n", ["fine ", 1]),
        ("snli", "SNLI/dev.tsv", SNLI, ["P", "H", 2]),
        ("cb", "cb/validation.csv", "label,hypothesis,premise\n2,H,P\n", ["P", "H", 2]),
        ("ag_news", "ag_news_csv/test.csv", '"4","Title","a, ""b"""\n', ['Title a, "b"', 3]),
    ],
)
def test_original_formats(tmp_path, name, file, content, expected):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_bytes(content.encode())
    for folder in (tmp_path, (tmp_path / file).parent):
        task = load_task(name, folder)
        (row,) = task.validation
        assert [row[column] for column in (*task.fields, "label")] == expected


def test_a_tsv_with_other_columns_is_not_read_as_glue_s(tmp_path):
    (tmp_path / "rte").mkdir()
    (tmp_path / "rte" / "train.tsv").write_text("premise\thypothesis\tidx\tlabel\nP\tH\t0\t1\n")
    with pytest.raises(ValueError, match="header lacks GLUE's columns"):
        load_task("rte", tmp_path)


def test_a_holdout_comes_from_the_training_rows_alone(sample):
    pilot = sample.holdout(20)
    train, held = set(pilot.train["premise"]), set(pilot.validation["premise"])
    assert (len(held), train & held, train | held) == (20, set(), set(sample.train["premise"]))


@pytest.mark.parametrize("name", ["sample-nli", "sample-paraphrase"])
def test_the_samples_are_balanced_and_repeat_no_text(name):
    task = load_task(name)
    firsts = [text for split in task.splits.values() for text in split[task.fields[0]]]
    assert len(set(firsts)) == len(firsts) >= 120
    for split in task.splits.values():
        counts = Counter(split["label"])
        assert (len(counts), len(set(counts.values()))) == (len(task.labels), 1)


@pytest.mark.parametrize(
    ("name", "label_counts"),
    [
        ("cb", [23, 28, 5]),
        ("rte", [146, 131]),
        ("wsc", [66, 38]),
        ("wic", [319, 319]),
        ("copa", [55, 45]),
        ("boolq", [1237, 2033]),
        ("multirc", [2773, 2075]),
        ("mrpc", [129, 279]),
        ("qqp", [25545, 14885]),
        ("qnli", [2702, 2761]),
        ("snli", [3329, 3235, 3278]),
        ("sst2", [428, 444]),
        ("ag_news", [1900] * 4),
    ],
)
def test_the_real_benchmarks(benchmarks, name, label_counts):
    task = load_task(name, benchmarks)
    counts = Counter(task.validation["label"][:])
    assert [counts[i] for i in range(len(task.labels))] == label_counts
    official = {"boolq": 9427, "qqp": 363846, "qnli": 104743, "snli": 549367, "ag_news": 120000}
    complete = len(task.train) == official.get(name, len(task.train))  # the others are never cut
    assert task.name == (name if complete else f"{name}@{len(task.train)}")


@pytest.mark.parametrize("name", HUB)
def test_the_real_downloads_equal_the_hub_layout(benchmarks, name):
    if not (benchmarks / "raw").is_dir():
        pytest.skip("needs the original downloads in $COREGATE_DATA/raw")
    task = load_task(name, benchmarks / "raw")
    columns = [*task.fields, "label"]
    ((split, original),) = task.splits.items()
    if split == "train":  # these two downloads hold LM-BFF's training rows
        path = benchmarks / "lmbff" / name / "16-13" / "train.jsonl.gz"
        with gzip.open(path, "rt") as file:
            expected = datasets.Dataset.from_list(list(map(json.loads, file)))
    else:
        expected = load_task(name, benchmarks).validation
    assert len(original) >= 24
    assert original.select_columns(columns)[:] == expected.select_columns(columns)[: len(original)]
