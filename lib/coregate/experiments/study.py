"""The runs that docs/study.md plans, in their order of worth. `make study` trains the missing ones.

The seeds were fixed before any of these runs, and never depend on how the results look.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from coregate.allocation import tune_allocator
from coregate.data.fewshot import SPLIT_SEEDS
from coregate.data.samplers import PARTNERS
from coregate.experiments.igate import IGATE_PROFILES, PAPER_MODEL, igate_run
from coregate.experiments.profiles import AG_NEWS, PROFILES, core_run, pilot_of, with_osgr
from coregate.paths import project_root
from coregate.runs import Executor, Run, RunStore, SimpleRules, sweep

# Table 1's pairs on SST-2. Every other comparison of CoRe takes the first 12 seeds of P-tuning.
PAIRS = {"p-tuning": 24, "softprompt": 24, "prefix": 12}
# The schedule of IGATE's released script for QQP.
PUBLISHED_QQP: dict[str, Any] = {"steps": 200, "eval_every": 20, "precision": "fp32"}


@cache
def plan() -> dict[str, list[Run]]:
    """The planned runs, in named parts."""
    (gpt2,) = PROFILES["cpu"].models

    def core(
        *arms: dict[str, Any], task: str = "sst2", prompt: str = "p-tuning", seeds: int = 12
    ) -> list[Run]:
        return [
            core_run("cpu", gpt2, task, prompt, seed=s, **a) for s in range(seeds) for a in arms
        ]

    def igate(task: str, method: str, splits: Sequence[int], **changes: Any) -> list[Run]:
        return [
            igate_run("cpu", PAPER_MODEL, task, method, split, gate=gate, **changes)
            for split in map(IGATE_PROFILES["cpu"].split, splits)
            for gate in ("none", "trained")
        ]

    alone, pair = {"sequence_size": 1}, {"sequence_size": 2}
    rates = core(*(alone | {"learning_rate": rate} for rate in (2e-4, 4e-4, 8e-4)), seeds=1)
    return {
        "table1": [run for p, n in PAIRS.items() for run in core(alone, pair, prompt=p, seeds=n)],
        "controls": core(pair | {"context": "none"}, pair | {"context": "random-labels"}),
        "table2": core(pair | {"objective": "attuning"}, pair | {"objective": "filtering"}),
        "table4": core(*(pair | {"sampling": sampling} for sampling in PARTNERS)),
        "figure2": core({"sequence_size": 3}, {"sequence_size": 4}),
        "table3": [with_osgr(run, "cpu") for run in core(alone, pair)],
        "igate_table2": igate("qqp", "p-tuning", SPLIT_SEEDS, **PUBLISHED_QQP),
        "igate_table3": [
            *igate("qnli", "p-tuning", SPLIT_SEEDS[3:]),
            *igate("rte", "p-tuning", SPLIT_SEEDS[:1]),
            *igate("qnli", "lm-bff", SPLIT_SEEDS[:1]),
        ],
        "ag_news": core(alone, pair, task=AG_NEWS),
        "table6": rates + [pilot_of(run, "cpu") for run in rates],
    }


def so_far(grid: Sequence[Run], is_recorded: Callable[[Run], bool]) -> list[Run]:
    """`grid` without the planned seeds that are not yet recorded in every arm of their cell.

    A cell ends at its first such seed, so that a comparison never rests on picked ones.
    """
    planned = _planned_keys()
    ends: dict[tuple[Any, ...], int] = {}
    for run in grid:
        if run.key in planned and not is_recorded(run):
            ends[cell_of(run)] = min(_place(run), ends.get(cell_of(run), _place(run)))
    return [run for run in grid if _place(run) < ends.get(cell_of(run), _place(run) + 1)]


def cell_of(run: Run) -> tuple[Any, ...]:
    """What the runs of one comparison share."""
    return run.task_name, run.settings.prompt, run.split and run.settings.steps


def _place(run: Run) -> int:
    if run.split and run.split.seed in SPLIT_SEEDS:
        return SPLIT_SEEDS.index(run.split.seed)
    return run.settings.seed % 100  # a pilot goes with the run whose seed is 100 lower


@cache
def _planned_keys() -> set[str]:
    return {run.key for runs in plan().values() for run in runs}


def main(arguments: Sequence[str] | None = None) -> None:
    """Train what the plan still lacks. It can be stopped at any time, and started again."""
    parser = argparse.ArgumentParser(prog="python -m coregate.experiments")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(plan())}")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs-dir", default=project_root() / "figures" / "runs")
    parser.add_argument("--status", action="store_true", help="only count what is recorded")
    args = parser.parse_args(arguments)
    if unknown := set(args.parts) - plan().keys():
        parser.error(f"Unknown part {min(unknown)!r}. Choose from: {', '.join(plan())}.")
    tune_allocator()
    store = RunStore(args.runs_dir)
    for part in args.parts or plan():
        runs = plan()[part]
        print(f"{part}: {sum(map(store.has, runs))} of {len(runs)} runs are recorded.")
        if not args.status:
            sweep([SimpleRules.beside(run) for run in runs], store)
            sweep(runs, store, executor=Executor("local", args.workers))
