"""Arms side by side: the join with the baseline and the paper, the sentences, and the files."""

import re
import shutil
import subprocess
from dataclasses import asdict, replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from coregate import Split, report
from coregate.report.plots import COLOURS
from support import record

LABELS = [0, 1] * 100
ARMS = {"baseline": {"sequence_size": 1}, "CoRe": {"sequence_size": 2}}
HOSTILE = r"$\oops$ 50% <b>&_#{x}~^ [*a*|"


def run(seed, errors, task="cb", **settings):
    predictions = [1 - label for label in LABELS[:errors]] + LABELS[errors:]
    found = record(seed, predictions, task, LABELS, task, **settings)
    probes = {"order": seed, "probabilities": (0.1 + 0.8 * np.eye(2)[predictions]).tolist()}
    return replace(found, probes=probes, metrics=found.metrics | {"log_loss": 0.5})


def pairs(task, baseline, core):
    return [
        run(seed, errors + seed, task, sequence_size=size)
        for size, errors in ((1, baseline), (2, core))
        for seed in range(3)
    ]


def compare(records, **options):
    runs = report.results(records, ARMS).assign(paper_model="gpt2-xl")
    printed = report.printed_arms(ARMS, "core_table7", "core_table8", "core_table9")
    return report.compare(runs, ["task", "prompt"], "baseline", printed=printed, **options)


def test_each_cell_gets_its_gain_its_paper_s_and_its_verdict():
    comparison = compare([*pairs("cb", 60, 20), *pairs("sst2", 20, 60), *pairs("rte", 98, 10)])
    effects = comparison.effect_table
    assert [gain.mean for gain in effects["gain"]] == [20, -20, 44]
    assert list(effects["paper_gain"]) == pytest.approx([5, np.nan, 3.29], nan_ok=True)
    assert list(effects["verdict"]) == ["supported", "harm", "not learned"]
    assert list(comparison.table["paper"][:2]) == [76.79, 81.79]
    on_cb, on_sst2 = map(str, comparison.claims("Does it help?", "CoRe over baseline"))
    assert on_cb.startswith(
        "**Does it help? Yes.** With model on CB, P-tuning, the effect is +20.0"
    )
    assert on_cb.endswith("over 3 seeds; the paper has +5.0.")
    assert "No, the opposite" in on_sst2 and "the paper" not in on_sst2  # which lacks SST-2
    assert comparison.caveats()[0].startswith("- **No verdict on RTE.**")


def test_two_arms_disagreements_are_listed_the_commonest_first():
    rows = compare(pairs("cb", 3, 1)).disagreements("CoRe", "baseline")
    # Under seed n, the baseline is wrong on the first 3 + n rows and CoRe on the first 1 + n.
    assert list(rows["row"]) == [2, 3, 1, 4]
    assert list(3 * rows["differ"]) == [2, 2, 1, 1]
    assert list(3 * rows["CoRe"]) == [2, 3, 1, 3]


def test_the_paper_s_table_has_all_its_numbers_and_ours_beside_them():
    table = compare([*pairs("sst2", 20, 60), *pairs("cb", 60, 20)]).paper_table()
    core = table.loc["gpt2-xl", "P-tuning", "CoRe"]
    assert list(core["CB"].index) == ["paper", "ours"] and core["CB", "paper"] == "81.79"
    assert re.fullmatch(r"89\.5 \[\S+, \S+\], n=3", core["CB", "ours"])
    assert list(core["RTE"]) == ["72.13", "–"]
    assert table.loc["gpt-j", "P-tuning", "CoRe"]["CB"].tolist() == ["96.43", "–"]
    # A task that the paper lacks comes last, and borrows none of its numbers.
    assert table.columns[-1] == ("SST-2", "ours") and ("SST-2", "paper") not in table
    assert table.iloc[-1]["CB", "ours"] == "50.0, majority class"


def test_a_printed_standard_deviation_stays_with_its_mean():
    printed = report.printed_arms({"P-tuning": "baseline"}, "igate_table2", column="method")
    runs = report.results(pairs("mrpc", 60, 20), ARMS)
    comparison = report.compare(runs, ["task"], "baseline", printed=printed, metric="f1")
    assert comparison.arms[0].paper == 80.35
    column = comparison.paper_table("RoBERTa-large")["MRPC", "paper: RoBERTa-large"]
    assert list(column) == ["80.35 ± 1.04", "–", "–"]


def test_the_latex_is_the_table_on_screen():
    comparison = compare(pairs("cb", 60, 20))
    latex = report.to_latex(comparison.paper_table())
    assert "variant & CB & CB & RTE & RTE" in latex and "& paper & ours & paper & ours" in latex
    assert re.search(r"CoRe & 81.79 & 89.5 \S+ \S+ n=3 & 72.13 & -- &", latex)
    assert "& baseline &" in report.to_latex(comparison.scores())


def test_the_figure_needs_no_call_before_it_to_fit_its_labels():
    with plt.style.context("default"):
        figure = report.comparison_plot(compare(pairs("cb", 60, 20)), "Title")
        figure.canvas.draw()
    assert figure.get_tightbbox().x0 >= 0
    plt.close(figure)


def test_a_favoured_arm_is_compared_with_each_other_on_the_seeds_that_they_share():
    (effect,) = compare(pairs("cb", 60, 20)[1:], favoured="baseline").effect_table.itertuples()
    assert (effect.effect, effect.gain.by_seed) == ("baseline over CoRe", (-20, -20))


def test_an_arm_with_fewer_repeats_is_compared_on_those_repeats_alone():
    def on_split(split, repeat, errors, size):
        made = run(1000 * split + repeat, errors, sequence_size=size)
        return replace(made, config=made.config | {"split": asdict(Split(split))})

    plan = [(0, 30, 1), (1, 10, 1), (0, 20, 2)]  # the repeat, its errors, and its sequence size
    (gain,) = compare([on_split(split, *x) for split in (13, 21) for x in plan]).effect_table[
        "gain"
    ]
    assert gain.by_seed == (5, 5)


@pytest.mark.parametrize(("by_seed", "needed"), [((-6, 0, 6), 38), ((-3, -3, 0, 3, 3), 12)])
def test_the_seeds_that_a_narrower_interval_takes_follow_student_s_t(by_seed, needed):
    # At a deviation of 6, 37 seeds give ±2.0005 and 38 give ±1.97. At 3, 11 give ±2.02.
    claim = report.Claim("Does it help?", "gpt2 on CB", report.over_seeds(by_seed), "inconclusive")
    assert str(claim).endswith(f"An interval of ±2 would take at least {needed} seeds.")


def test_one_more_configuration_becomes_an_arm_of_its_own():
    more = [run(seed, 10, sequence_size=2, gate="trained") for seed in range(3)]
    comparison = compare(pairs("cb", 60, 20) + more)
    assert list(comparison.arm_table["arm"]) == ["baseline", "CoRe", "CoRe, gate=trained"]
    assert list(comparison.effect_table["paper_gain"].isna()) == [False, True]
    table = report.summary(report.results(pairs("cb", 60, 20) + more), ["sequence_size"])
    assert list(table["gate"]) == ["none", "none", "trained"]


def test_an_arm_that_is_added_later_stands_with_its_cell():
    runs = report.results(pairs("rte", 60, 20) + pairs("cb", 60, 20), ARMS)
    again = report.rescored(runs, "baseline", "again", lambda record: record)
    arms = report.compare(again, ["task"], "baseline").arm_table
    assert list(arms["task"]) == ["rte"] * 3 + ["cb"] * 3
    assert list(arms["arm"]) == ["baseline", "CoRe", "again"] * 2


def test_the_checks_notice_arms_that_saw_other_batches():
    records = pairs("cb", 60, 20)
    compare(records).check()
    records[0].probes["order"] = "another"
    with pytest.raises(AssertionError):
        compare(records).check()


def test_a_new_method_s_name_gets_a_colour():
    _, ax = plt.subplots()
    report.interval_plot(ax, ["a"], [report.over_seeds([1, 2])], ["mine"], [np.nan], 0)
    assert ax.lines[1].get_color() not in COLOURS.values()
    plt.close()


@pytest.fixture
def saved(tmp_path):
    comparison = compare(pairs(HOSTILE, 60, 20))
    with plt.rc_context():
        report.use_style()
        figure = report.comparison_plot(comparison, HOSTILE)
        report.save_figure(figure, comparison.table, tmp_path / "table")
    plt.close(figure)
    return comparison


def test_a_user_s_text_stays_text_and_fonts_are_truetype(saved, tmp_path):
    assert r"50% &lt;b>&amp;\_#{x}\~^ \[\*a\*\|" in report.findings(saved)[0]
    escaped = r"\$\textbackslash{}oops\$ 50\% \textless{}b\textgreater{}\&\_\#\{x\}"
    assert escaped in (tmp_path / "table.tex").read_text()
    assert pd.read_csv(tmp_path / "table.csv")["task"][0] == HOSTILE
    pdf = (tmp_path / "table.pdf").read_bytes()
    assert b"/Type3" not in pdf and b"/FontFile2" in pdf


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_compiles(saved, tmp_path, request):
    tables = [tmp_path / "table.tex", *request.config.rootpath.glob("figures/published/*.tex")]
    body = "\n\\clearpage\n".join(path.read_text() for path in tables)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}")
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "all.tex"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0, (tmp_path / "all.log").read_text()


def test_arms_that_were_trained_in_two_precisions_are_said_to_be():
    records = [replace(run, provenance={"precision": "fp32"}) for run in pairs("cb", 60, 20)]
    assert not [line for line in compare(records).caveats() if "bf16" in line]
    records[0].provenance["precision"] = "bf16"
    assert "On CB, P-tuning, some arms were trained in bf16" in compare(records).caveats()[-1]


def test_a_table_that_mixes_numbers_of_seeds_gives_each():
    uneven = [*pairs("cb", 60, 20), *pairs("rte", 60, 20)[::3]]
    baseline = compare(uneven).paper_table().iloc[0]
    assert baseline["CB", "ours"].endswith("n=3") and baseline["RTE", "ours"] == "70.0, n=1"
