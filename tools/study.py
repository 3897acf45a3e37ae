"""Train the runs of docs/study.md that no notebook shows yet, in the order of their worth.

A notebook's default grid must be fully recorded, or reading it would start a training. So a
question's runs wait here until all are in, and then move into their notebook. Stop this at any
time: finished runs are kept, and the arms of a pair are trained one after the other.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from coregate import report
from coregate.data.splits import SPLIT_SEEDS
from coregate.experiments import core_run, igate_run
from coregate.runs import Curve, Executor, Run, RunStore, SimpleRules, sweep

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-large"
GATES = ["none", "trained"]


def rates() -> Iterator[Run]:
    """CoRe's Tables 5 and 6: the paper's three rates for P-tuning, in both arms."""
    for seed, rate, size in product(range(36, 44), [2e-4, 4e-4, 8e-4], [1, 2]):
        arm = {"sequence_size": size, "learning_rate": rate}
        run = core_run("cpu", GPT2, "sst2", "p-tuning", seed=seed, **arm)
        yield replace(run, draw=replace(run.draw, dev_rows=128), curve=Curve(160))


def inference() -> Iterator[Run]:
    """IGATE's Table 3: every cell on all five splits."""
    methods, tasks = ["p-tuning", "lm-bff"], ["snli", "rte", "qnli"]
    for method, task, split, gate in product(methods, tasks, SPLIT_SEEDS, GATES):
        yield igate_run("cpu", ROBERTA, task, method, split, gate=gate)


def other_methods() -> Iterator[Run]:
    """IGATE's Table 2: LM-BFF with its manual and its searched templates, and DART."""
    searched = report.published("lmbff_templates").set_index(["task", "split"])["template"]
    for task, split in product(["qqp", "mrpc"], SPLIT_SEEDS):
        yield igate_run("cpu", ROBERTA, task, "lm-bff", split)
        yield igate_run("cpu", ROBERTA, task, "lm-bff", split, template=searched[task, split])
        yield igate_run("cpu", ROBERTA, task, "dart", split)


def ablations() -> Iterator[Run]:
    """IGATE's Table 4: the paper's own ablations on MRPC."""
    for split, gate in product(SPLIT_SEEDS, [*GATES, "no-cnn", "no-sigmoid", "no-dense"]):
        yield igate_run("cpu", ROBERTA, "mrpc", "p-tuning", split, gate=gate)


def lengths() -> Iterator[Run]:
    """IGATE's Figure 4: the paper's grid on one split of MRPC."""
    for rate, length in product([5e-5, 1e-4, 1e-5], range(1, 11)):
        setting = {"gate": "trained", "prompt_length": length, "learning_rate": rate}
        yield igate_run("cpu", ROBERTA, "mrpc", "p-tuning", SPLIT_SEEDS[0], **setting)


def patterns() -> Iterator[Run]:
    """IGATE's Table 1: the four patterns on MRPC, and a second seed of the first."""
    templates = list(report.published("igate_patterns")["template"])
    for split in SPLIT_SEEDS[:4]:
        for template in templates:
            yield igate_run("cpu", ROBERTA, "mrpc", "lm-bff", split, template=template)
        yield igate_run("cpu", ROBERTA, "mrpc", "lm-bff", split, 1, template=templates[0])


QUESTIONS = {
    grid.__name__: grid for grid in (rates, inference, other_methods, ablations, lengths, patterns)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help=f"some of {', '.join(QUESTIONS)}")
    parser.add_argument("--runs-dir", default=Path(__file__).parents[1] / "figures" / "runs")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--status", action="store_true", help="only count what is recorded")
    args = parser.parse_args()
    store = RunStore(args.runs_dir)
    for name in args.questions or QUESTIONS:
        runs = list(QUESTIONS[name]())
        print(f"{name}: {sum(map(store.has, runs))} of {len(runs)} are recorded.", flush=True)
        if not args.status:
            sweep(runs, store, executor=Executor("local", args.workers), progress=False)
            sweep([SimpleRules.beside(run) for run in runs], store, progress=False)


if __name__ == "__main__":
    main()
