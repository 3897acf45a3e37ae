"""The scorecard against the notebooks whose claims it gathers, and with runs added to the store."""

import json
import re
import shutil
from dataclasses import replace

import nbformat
import pandas as pd
import pytest

from coregate.experiments import core_settings
from coregate.runs import Run, RunStore
from coregate.runs.store import read_record
from support import ROOT

GPT2, XL = "openai-community/gpt2", "openai-community/gpt2-xl"
RUNS = ROOT / "figures" / "runs"
CELLS = {cell.id: cell for cell in nbformat.read(ROOT / "notebooks" / "scorecard.ipynb", 4).cells}


def judge_of(runs_dir):
    """The notebook's own code on this store, as a function from a claim's words to its row."""
    namespace = {"__name__": "__main__"}
    exec(CELLS["parameters"].source, namespace)
    namespace["runs_dir"] = runs_dir
    for name in ("setup", "arms", "readings", "claims"):
        exec(CELLS[name].source, namespace)
    claims = {c.words: (paper, c) for paper, listed in namespace["CLAIMS"].items() for c in listed}
    return lambda words: namespace["judge"](*claims[words], namespace["SCALES"])


@pytest.fixture(scope="module")
def first_seed(tmp_path_factory):
    """The same on only the first seed or split of `cpu`, whatever else has been contributed."""
    folder = tmp_path_factory.mktemp("runs")
    for pattern in ("cb-*-seed0-*", "cb-few-shot-*", "mrpc-*-seed13000-*", "qqp-*-seed13000-*"):
        for path in RUNS.glob(pattern):
            if len(read_record(path).history) <= 128:  # no schedule of `paper` is as short
                shutil.copy(path, folder)
    return judge_of(folder)


def first_of(notebook, rows, column):
    """The first seed's value in some rows of a committed table, averaged over those rows."""
    table = pd.read_csv(ROOT / "figures" / "cpu" / f"{notebook}.csv").query(rows)
    assert len(table)
    return table[f"{column}_by_seed"].map(lambda values: json.loads(values)[0]).mean()


SAME_CELLS = [
    ("It helps Prefix on GPT2-XL", "table1_main",
     "task == 'cb' and prompt == 'prefix' and s == 2", "gain"),
    ("Random pairs beat similar ones", "table4_similarity",
     "sampling in ['max', 'max_10pct']", "gain"),
    ("Rotary positions spoil it for Prefix", "beyond_rope_prefix",
     "effect == 'Rotated less unrotated'", "gain"),
    ("IGATE beats DART", "igate_table2_main", "method == 'DART'", "f1_gain"),
    ("IGATE beats LM-BFF", "igate_table2_main",
     "method in ['LM-BFF (man)', 'LM-BFF (auto)']", "f1_gain"),
    ("The gate needs its sigmoid", "igate_table4_ablation", "gate == 'no-sigmoid'", "gain"),
    ("Patterns disagree on many rows (%)", "igate_table1_patterns",
     "paper > 0", "disagreement"),
]  # fmt: skip


@pytest.mark.parametrize(("words", "notebook", "rows", "column"), SAME_CELLS)
def test_an_effect_is_the_mean_of_its_notebook_s_cells(first_seed, words, notebook, rows, column):
    expected = first_of(notebook, rows, column)
    assert first_seed(words)["ours"].mean == pytest.approx(expected, abs=1e-3)


def test_the_claims_with_readings_of_their_own_agree_too(first_seed):
    core, alone = (
        first_of("table3_osgr", f"variant == '{arm}'", "ratio_of_sums")
        for arm in ("core", "baseline")
    )
    found = first_seed("A step generalizes better (OSGR, %)")["ours"].mean
    assert found == pytest.approx(100 * (core - alone), abs=0.02)

    without, shown = (
        first_of("figure3_few_shot", f"per_class {count}", "few_shot_accuracy")
        for count in ("== 0", "> 0")
    )
    found = first_seed("Demonstrations hurt, with CoRe or without")["ours"].mean
    assert found == pytest.approx(without - shown, abs=1e-3)


def test_the_audit_gives_what_was_worked_out_from_the_papers():
    outputs = CELLS["audit-core"].outputs + CELLS["audit-igate"].outputs
    text = "".join(output.data["text/markdown"] for output in outputs)
    for finding in [
        "in 41 of 42 cells, and 24 cells",
        "28 higher, 1 equal and 13 lower, with a mean of +1.36",
        "24 higher, 2 equal and 16 lower, with a mean of +0.96",
        "20.6% (Prefix on cb) and 7.2% (P-tuning on boolq)",
        "0.79 over P-tuning",
        "the mean of +0.01, +0.48, +4.07",
        "-0.72 on average",
    ]:
        assert finding in text


@pytest.mark.parametrize(
    ("added", "scale", "verdict"),
    [
        ({"cb": [0]}, "cpu.* 3 seeds", "inconclusive"),
        ({"cb": [0, 2, 3]}, "cpu.* 3 seeds", "inconclusive"),
        ({"cb": range(3)}, "paper.* 3 seeds; 1 of 7", "supported"),
        ({"cb": range(10), "rte": range(2)}, "paper.* 10 seeds; 1 of 7", "supported"),
        ({"cb": range(4), "rte": range(3)}, "paper.* 3 seeds; 2 of 7", "supported"),
    ],
    ids=["one seed", "a seed left out", "three seeds", "a small cell", "a second cell"],
)
def test_runs_at_the_paper_s_scale_take_over_a_claim(tmp_path, added, scale, verdict):
    store = RunStore(tmp_path)
    for size in (1, 2):
        for seed in range(3):
            ours = Run("cb", core_settings("cpu", GPT2, "cb", "p-tuning", size, seed=seed))
            store.put(ours, record := RunStore(RUNS).get(ours))
        # Made up: CoRe gets every row right, and its baseline few.
        record = replace(record, predictions=record.labels if size == 2 else [2] * 56)
        for task, seeds in added.items():
            for seed in seeds:
                run = Run(task, core_settings("paper", XL, task, "p-tuning", size, seed=seed))
                store.put(run, run.as_asked(record))
    row = judge_of(tmp_path)("It helps P-tuning on GPT2-XL")
    assert re.match(scale, row["scale"]) and row["verdict"] == verdict
