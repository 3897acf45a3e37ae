"""The scorecard against the notebooks whose claims it gathers, and with runs added to the store."""

import json
import re
import shutil
from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from coregate import report
from coregate.experiments import core_run, study
from coregate.runs import RunStore
from coregate.runs.store import read_record
from support import PUBLISHED, ROOT, code_cells

GPT2, XL = "openai-community/gpt2", "openai-community/gpt2-xl"
RUNS = ROOT / "figures" / "runs"
CELLS = {cell.id: cell for cell in code_cells(ROOT / "notebooks" / "scorecard.ipynb")}


@pytest.fixture(scope="module")
def claims():
    """The notebook's own list, by each claim's words."""
    namespace = {"__name__": "__main__"}
    for name in ("parameters", "setup", "arms", "claims"):
        exec(CELLS[name].source, namespace)
    return {claim.words: claim for listed in namespace["CLAIMS"].values() for claim in listed}


@pytest.fixture(scope="module")
def first_seed(tmp_path_factory, claims):
    """A claim's effect on only the first seed or split of the old tasks, learned or not."""
    folder = tmp_path_factory.mktemp("runs")
    for pattern in ("cb-*-seed0-*", "cb-few-shot-*", "mrpc-*-seed13000-*", "qqp-*-seed13000-*"):
        for path in RUNS.glob(pattern):
            if len(read_record(path).history) <= 128:  # no published schedule is as short
                shutil.copy(path, folder)
    card = report.Scorecard(RunStore(folder), ["cpu"], learned_only=False)
    return lambda words: card.judge(claims[words])["ours"].mean


def first_of(notebook, rows, column):
    """The first seed's value in some rows of a committed table, averaged over those rows."""
    table = pd.read_csv(PUBLISHED / f"{notebook}.csv").query(f"task != 'sst2' and {rows}")
    assert len(table)
    return table[f"{column}_by_seed"].map(lambda values: json.loads(values)[0]).mean()


SAME_CELLS = [
    ("It helps Prefix on SuperGLUE", "table1_main",
     "task == 'cb' and prompt == 'prefix' and s == 2", "gain"),
    ("Random pairs beat similar ones", "table4_similarity",
     "sampling in ['max', 'max_10pct']", "gain"),
    ("Rotary positions spoil it for Prefix", "beyond_rope_prefix",
     "effect == 'Rotated minus unrotated'", "gain"),
    ("IGATE beats DART", "igate_table2_main", "method == 'DART'", "f1_gain"),
    ("IGATE beats LM-BFF", "igate_table2_main",
     "method in ['LM-BFF (man)', 'LM-BFF (auto)']", "f1_gain"),
    ("The gate needs its sigmoid", "igate_table4_ablation", "gate == 'no-sigmoid'", "gain"),
    ("Patterns disagree on many rows (%)", "igate_table1_patterns",
     "paper > 0", "disagreement"),
]  # fmt: skip


@pytest.mark.parametrize(("words", "notebook", "rows", "column"), SAME_CELLS)
def test_an_effect_is_the_mean_of_its_notebook_s_cells(first_seed, words, notebook, rows, column):
    assert first_seed(words) == pytest.approx(first_of(notebook, rows, column), abs=1e-3)


def test_the_claims_with_readings_of_their_own_agree_too(first_seed):
    core, alone = (
        first_of("table3_osgr", f"variant == '{arm}'", "ratio_of_sums")
        for arm in ("core", "baseline")
    )
    found = first_seed("A step generalizes better on CB and RTE (OSGR, %)")
    assert found == pytest.approx(100 * (core - alone), abs=0.02)

    without, shown = (
        first_of("figure3_few_shot", f"per_class {count}", "few_shot_accuracy")
        for count in ("== 0", "> 0")
    )
    found = first_seed("Demonstrations hurt, averaged over both arms")
    assert found == pytest.approx(without - shown, abs=1e-3)


def test_the_primary_claims_lead_and_are_the_planned_ones():
    table = pd.read_csv(PUBLISHED / "scorecard.csv")
    page = (ROOT / "docs" / "study.md").read_text()
    planned = re.findall(r"(?m)^\| \d \|.*\| (\d+)(?: splits)? \| ([\d.]+) \|$", page)
    assert list(table["primary"]) == [True] * 8 + [False] * (len(table) - 8)
    assert table[["planned_seeds", "margin"]][:8].to_numpy().tolist() == [
        [float(seeds), float(margin)] for seeds, margin in planned
    ]
    gain = pd.read_csv(PUBLISHED / "table1_main.csv").query("task == 'sst2' and s == 2")["gain"]
    assert list(table["ours"][1:3]) == pytest.approx(list(gain[:2]), abs=1e-3)


def test_a_primary_claim_rests_on_planned_runs_alone(claims):
    planned = {run.key for runs in study.plan().values() for run in runs}
    for claim in filter(lambda claim: claim.planned_seeds, claims.values()):
        for arm in (arm for cell in claim.cells for _, arm in cell.terms):
            units = zip(arm.runs("cpu"), range(claim.planned_seeds), strict=False)
            assert [run.key in planned for (run,), _ in units] == [True] * claim.planned_seeds


def test_the_audit_gives_what_was_worked_out_from_the_papers():
    outputs = [o for name in ("printed", "audit-core", "audit-igate") for o in CELLS[name].outputs]
    text = "".join(output.data["text/markdown"] for output in outputs)
    for finding in [
        "is +0.96 [-1.10, +3.02]",
        "it is +0.36; on RTE it is +2.71",
        "0.94 of the 2.12 points",
        "+1.05 ± 4.9",
        "+0.53 ± 3.2",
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
        ({"cb": range(3), "wic": range(3)}, "paper.* 3 seeds; 1 of 7", "supported"),
    ],
    ids=["one seed", "a seed left out", "three", "a small cell", "a second cell", "not learned"],
)
def test_runs_at_the_paper_s_scale_take_over_a_claim(claims, tmp_path, added, scale, verdict):
    store = RunStore(tmp_path)
    for size in (1, 2):
        for seed in range(3):
            ours = core_run("cpu", GPT2, "cb", "p-tuning", sequence_size=size, seed=seed)
            store.put(ours, record := RunStore(RUNS).get(ours))
        for task, seeds in added.items():
            # Made up: CoRe gets every row right, and its baseline all but 10, or on WiC few.
            errors = 0 if size == 2 else 56 if task == "wic" else 10
            wrong = [(label + 1) % 3 for label in record.labels[:errors]]
            made_up = replace(record, predictions=wrong + record.labels[errors:])
            for seed in seeds:
                run = core_run("paper", XL, task, "p-tuning", sequence_size=size, seed=seed)
                store.put(run, run.as_asked(made_up))
    card = report.Scorecard(store, ["paper", "cpu"])
    row = card.judge(claims["It helps P-tuning on SuperGLUE"])
    assert re.match(scale, row["scale"]) and row["verdict"] == verdict


@pytest.mark.parametrize(
    ("low", "high", "arrowheads"), [(-68.5, 12.1, ""), (-300, 12, "<"), (-300, 250, "<>")]
)
def test_the_plot_shows_an_interval_whole_or_marks_where_it_is_cut(low, high, arrowheads):
    table = pd.read_csv(PUBLISHED / "scorecard.csv")[:1].assign(on_our_cells=2.5)
    table["ours"] = [report.Estimate((low + high) / 2, low, high, (low, high))]
    (ax,) = (figure := report.claims_plot(table, "One claim")).axes
    plt.close(figure)
    left, right = ax.get_xlim()
    assert "<" * int(low < left) + ">" * int(high > right) == arrowheads
    assert "".join(m for line in ax.lines if (m := line.get_marker()) in ("<", ">")) == arrowheads
