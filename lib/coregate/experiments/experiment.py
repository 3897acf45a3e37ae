"""One execution of a notebook: its checked parameters, its grid, and its output files."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from coregate import report
from coregate.allocation import tune_allocator
from coregate.classifier.settings import layered
from coregate.data.catalog import base_name
from coregate.data.tasks import Task, built_in_name, task_name
from coregate.experiments import core, igate, notebook, plan
from coregate.experiments.parameters import (
    as_bool,
    as_folder,
    as_list,
    as_mapping,
    as_seeds,
    as_settings,
    reject_unknown,
)
from coregate.report.tables import Arms
from coregate.runs import Curve, Draw, Executor, Record, Run, RunStore, SimpleRules, sweep
from coregate.runs.jobs import Job
from coregate.runs.rules import with_rules
from coregate.utils.checks import one_of
from coregate.utils.files import check_writable, project_root, replacing, shipped

# Every notebook takes these. The first ones change its grid, and the others how that is reached.
GRID_PARAMETERS = ("seeds", "model", "overrides")
COMMON = (
    *GRID_PARAMETERS,
    *("profile", "data_dir", "runs_dir", "figures_dir", "retrain"),
    *("device", "executor", "workers", "slurm", "dry_run"),
)
OVERRIDABLE = ("epochs", "steps", "batch_size", "learning_rate", "max_length", "precision")


@dataclass(frozen=True)
class Cell:
    """One place where a notebook compares its arms. What it leaves open is the profile's."""

    task: str | Task
    prompt: str = "p-tuning"  # on few-shot splits, the method of `igate_settings`
    seeds: Sequence[int] = ()  # on few-shot splits, the repeats on each
    splits: Sequence[int] = ()  # LM-BFF's few-shot splits, which make it one of IGATE's
    model: str | None = None
    setup: str = ""  # the name of `settings`, in tables and figures
    settings: Mapping[str, Any] = field(default_factory=dict)
    curve: int | None = None  # the steps between two points of a held-out curve
    train_rows: int = 0  # for each seed to draw, in place of the profile's choice
    dev_rows: int = 0  # further training rows, by which early stopping would choose
    without: Collection[str] = ()  # the arms that it lacks


class Experiment:
    """A notebook's parameters, read from its `globals()`. `own` names those beyond `COMMON`."""

    def __init__(self, name: str, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> None:
        self._errors = notebook.ShortErrors()
        notebook.show_figures()
        tune_allocator()
        report.use_style()
        reject_unknown(namespace.get("In", ()), [*COMMON, *own])
        given = {key: namespace[key] for key in (*COMMON, *own) if namespace.get(key) is not None}
        self._name, self._history, self.given = name, namespace.get("In", ()), given
        self.profile = one_of("profile", given.get("profile", "cpu"), core.PROFILES)
        self.seeds = as_seeds(given.get("seeds"))
        self.models = as_list("model", given.get("model"))
        on_splits = ("backbone_learning_rate", "eval_every") if "splits" in own else ()
        self.overrides = as_settings("overrides", given.get("overrides"), OVERRIDABLE + on_splits)
        self.retrain: bool | list[str]  # or the names of the arms to retrain
        try:
            self.retrain = as_bool("retrain", given.get("retrain", False))
        except ValueError:
            self.retrain = as_list("retrain", given["retrain"]) or []
        self.dry_run = as_bool("dry_run", given.get("dry_run", False))
        self.device = given.get("device", "auto")
        slurm = as_mapping("slurm", given.get("slurm")) or {}
        (workers,) = as_list("workers", given.get("workers"), int) or [None]
        self.executor = Executor(given.get("executor", "inline"), workers, slurm)

        self.data_dir, runs_dir, figures_dir = (
            as_folder(key, given.get(key)) for key in ("data_dir", "runs_dir", "figures_dir")
        )
        self.figures_dir = figures_dir or project_root() / "figures"
        check_writable(self.figures_dir / self.profile, "figures", "figures_dir")
        ours = None if runs_dir else shipped() / "figures" / "runs"
        self.store = RunStore(runs_dir or project_root() / "figures" / "runs", ours)
        # Only the notebook's own grid tests the study's claims.
        self.is_default = not (self.retrain or any(map(given.get, (*GRID_PARAMETERS, *own))))
        self._answer: list[str] = []
        self._arms: dict[str, None] = {}  # the names of all that have been swept

    @property
    def name(self) -> str:
        """What its files are called. An edited copy of our notebook never writes under our name."""
        return (
            f"{self._name}_edited" if notebook.is_edited(self._name, self._history) else self._name
        )

    def values(self, name: str, default: Iterable[Any], among: Any = str) -> list[Any]:
        """A list parameter, or else `default`. `among` is its items' type, or its choices."""
        return as_list(name, self.given.get(name), among) or list(default)

    @property
    def first_seed(self) -> int:
        """The seed for a notebook that trains just once."""
        return self.seeds[0] if isinstance(self.seeds, list) else 0

    def cells(self, prompts: Sequence[str] = (), **by_profile: Sequence[Cell]) -> list[Cell]:
        """This profile's cells, as far as the parameters choose them.

        A value that some cell has keeps only those cells, so it never asks for more training.
        Any other value gets cells of its own.
        """
        cells = [self._completed(cell) for cell in by_profile[self.profile]]
        by_task = [cells]
        tasks = self.values("tasks", ())
        if tasks:
            model = cells[0].model if len({cell.model for cell in cells}) == 1 else None
            like_first = Cell("", cells[0].prompt, splits=cells[0].splits, model=model)
            by_task = [
                [cell for cell in cells if _is_task(cell, task)]
                or [self._completed(replace(like_first, task=task))]
                for task in tasks
            ]
        chosen = []
        for group in by_task:
            group = _narrowed(group, "prompt", self.values("prompts", prompts))
            group = _narrowed(group, "model", self.models or [])
            group = _narrowed_within(group, "splits", self.values("splits", (), int))
            count = self.seeds
            if isinstance(count, int):
                group = [replace(c, seeds=range(c.seeds[0], c.seeds[0] + count)) for c in group]
            else:
                group = _narrowed_within(group, "seeds", count or [])
            chosen += group
        return chosen

    def grid(self, cells: Sequence[Cell], arms: Arms) -> list[Run]:
        """Every run of every arm in these cells. An arm's settings come before all others."""
        return [
            replace(run, arm=name)
            for cell in cells
            for name, arm in arms.items()
            if name not in cell.without
            for run in self.runs(cell, **arm)
        ]

    def runs(self, cell: Cell, **arm: Any) -> list[Run]:
        """One arm's runs in a cell: one for each seed, or for each split and repeat."""
        settings = layered(cell.settings, self.overrides, arm)
        cell = self._completed(cell)
        model, method = str(cell.model), settings.pop("method", cell.prompt)
        if cell.splits:
            runs = [
                igate.igate_run(self.profile, model, cell.task, method, split, repeat, **settings)
                for split in cell.splits
                for repeat in cell.seeds
            ]
        else:
            runs = [
                core.core_run(self.profile, model, cell.task, method, seed=seed, **settings)
                for seed in cell.seeds
            ]
        return [
            replace(
                run,
                setup=cell.setup,
                curve=Curve(cell.curve) if cell.curve else None,
                draw=_draw(run, cell),
            )
            for run in runs
        ]

    def contributed(self, cells: Sequence[Cell], arms: Arms) -> list[Run]:
        """Of the `paper` profile's `cells`, the arms that are recorded on all their seeds.

        A cell counts once its first arm, the baseline, and one more are complete.
        """
        if self.profile != "cpu" or not self.is_default:
            return []
        at_scale, grid = (
            Experiment(self._name, {"profile": "paper", "figures_dir": self.figures_dir}),
            [],
        )
        for cell in cells:
            by_arm = [at_scale.grid([cell], {name: arm}) for name, arm in arms.items()]
            complete = [runs for runs in by_arm if runs and all(map(self.store.has, runs))]
            if len(complete) > 1 and complete[0] is by_arm[0]:
                grid += [
                    replace(run, setup="the paper's settings") for runs in complete for run in runs
                ]
        return grid

    def sweep(self, jobs: Sequence[Job]) -> list[Record]:
        """The jobs' records, made first where they are missing. A dry run stops here."""
        self.stop_if_dry_run(jobs)
        if self._missing(jobs):
            self.check_device()
        options = {
            "retrain": self._retrained(jobs),
            "device": self.device,
            "executor": self.executor,
        }
        # If a hub model moves on, our study stays readable. Records of the user's own do not.
        options["any_commit"] = not self.models
        return sweep(jobs, self.store, data_dir=self.data_dir, **options)

    def stop_if_dry_run(self, jobs: Sequence[Job] = ()) -> None:
        """With `dry_run`, show what the jobs would cost, and end the notebook as a success."""
        if self.dry_run:
            listing = self.figures_dir / self.profile / f"{self.name}_plan.csv"
            plan.show(jobs, self._missing(jobs), self.device, self.executor, listing)
            notebook.stop("This was a dry run. Set dry_run = False to run the cells below.")

    def check_device(self) -> None:
        """Refuse to train the `paper` profile on a CPU that nobody asked for."""
        if self.profile == "paper":
            plan.check_device(self.device, self.executor)

    def results(self, grid: Sequence[Run], arms: Arms | None = None) -> pd.DataFrame:
        """Sweep `grid`, and return `report.results` of it, with the simple rules beside it.

        The table also has each `job`, its `setup`, and what `compare` needs to know of the paper.
        """
        records = list(map(with_rules, self.sweep(grid), self._simple_rules(grid)))
        return report.results(records, arms).assign(
            job=grid,
            setup=[run.setup for run in grid],
            paper_model=[core.paper_model(run.settings.model) for run in grid],
            as_published=list(map(self._is_as_published, grid)),
        )

    def answer(self, *findings: report.Claim | str) -> None:
        """State the result in claims and lines of Markdown. The scorecard reads the claims."""
        if not self.is_default or self.profile != "cpu" or self.name != self._name:
            findings = tuple(
                f if isinstance(f, str) else replace(f, primary=None) for f in findings
            )
        lines = [f if isinstance(f, str) else f"- {f}" for f in findings]
        self._answer = lines or ["- These runs hold none of this notebook's comparisons."]
        display(Markdown("\n".join(self._answer)))
        if self.is_default:
            claims = [asdict(f) for f in findings if isinstance(f, report.Claim)]
            text = json.dumps(_rounded(claims), indent=1)
            with replacing(self.figures_dir / self.profile / f"{self.name}_claims.json") as file:
                file.write_text(f"{text}\n", encoding="utf-8")

    def save(self, figure: Figure, table: Any, suffix: str = "", for_print: Any = None) -> None:
        """Show a figure, and write it as PDF and PNG, with its table as CSV and LaTeX.

        `table` is a DataFrame or a `Comparison`. `for_print` is a shorter one for the LaTeX.
        """
        if isinstance(table, report.Comparison):
            table, for_print = table.table, table.paper_table()
        stem = self.figures_dir / self.profile / f"{self.name}{suffix}"
        report.save_figure(figure, table, stem, for_print)
        plt.show()
        self._errors.has_result = True
        if self.name != self._name:
            print(f"This notebook differs from ours, so its files are called {stem.name}.")

    def present(self, comparison: report.Comparison, title: str) -> Figure:
        """State all of a comparison's verdicts, then draw and save its figure, and return that."""
        self.answer(*report.findings(comparison))
        figure = report.comparison_plot(comparison, title)
        self.save(figure, comparison)
        return figure

    def conclusion(self) -> Markdown:
        """The answer once more, for the last cell, which is in view after Run All Cells."""
        changed = f" Changed settings: {self.overrides}." if self.overrides else ""
        scale = f"Profile `{self.profile}`. {core.PROFILES[self.profile].note}{changed}"
        return Markdown("\n".join([*self._answer, "", scale]))

    def _missing(self, jobs: Sequence[Job]) -> list[Job]:
        again = {job.key for job in self._retrained(jobs)}
        return [job for job in jobs if not self.store.has(job) or job.key in again]

    def _retrained(self, jobs: Sequence[Job]) -> Sequence[Job]:
        if isinstance(self.retrain, bool):
            return jobs if self.retrain else []
        runs = [job for job in jobs if isinstance(job, Run)]
        self._arms |= dict.fromkeys(run.arm for run in runs if run.arm)
        if not set(self.retrain) <= set(self._arms):
            raise ValueError(
                f"retrain must be True or False, or some of the arms {list(self._arms)}, "
                f"not {self.given['retrain']!r}."
            )
        return [run for run in runs if run.arm in self.retrain]

    def _completed(self, cell: Cell) -> Cell:
        """`cell` with the profile's model and seeds, where it has none of its own."""
        built_in_name(cell.task)  # which refuses a mistyped one
        if cell.splits:
            model, *_, count = igate.SCALES[self.profile]
            model = cell.model or model
        else:
            model = cell.model or core.PROFILES[self.profile].models[0]
            count = core.seed_count(self.profile, model, cell.task)
        return replace(cell, model=model, seeds=cell.seeds or range(count))

    def _is_as_published(self, run: Run) -> bool:
        """Whether a run has the paper's own model and schedule, and all of its task."""
        if run.split and igate.has_published_schedule(run.settings, run.task_name):
            return True
        at_scale = self.profile == "paper" or run.setup == "the paper's settings"
        theirs = run.settings.model in (*core.PAPER_MODELS, igate.PAPER_MODEL)
        return at_scale and theirs and not self.overrides and "@" not in run.task_name

    def _simple_rules(self, grid: Sequence[Run]) -> list[Record | None]:
        """They take seconds, so missing ones are made here, whatever the executor."""
        jobs = [SimpleRules.beside(run) for run in grid]
        store = RunStore(self.store.folder, shipped() / "figures" / "runs")
        missing = [job for job in jobs if not store.has(job)]
        if missing:
            try:
                print("Simple rules, for comparison:", end=" ")
                sweep(missing, store, data_dir=self.data_dir, device="cpu", progress=False)
            except ValueError as error:  # someone who has only records can still read them
                print(f"only the majority class, where the others are not recorded. {error}")
        return [store.get(job) for job in jobs]


def _draw(run: Run, cell: Cell) -> Draw | None:
    rows = cell.train_rows or (run.draw and run.draw.train_rows)
    test_rows = run.draw.test_rows if run.draw else None
    return Draw(run.settings.seed, rows, test_rows, cell.dev_rows) if rows else None


def _is_task(cell: Cell, task: str | Task) -> bool:
    """A benchmark's name also stands for the partial copy that a cell is recorded on."""
    return task in (cell.task, base_name(task_name(cell.task)))


def _narrowed(cells: list[Cell], name: str, values: Sequence[Any]) -> list[Cell]:
    """For each value, the cells that have it, or else copies of the cells with it."""
    if not values:
        return cells
    # Cells that differ in nothing else would give the same copy.
    distinct = {
        (task_name(c.task), c.setup, c.model if name == "prompt" else c.prompt): c
        for c in cells[::-1]
    }
    return [
        cell
        for value in values
        for cell in [c for c in cells if getattr(c, name) == value]
        or [replace(c, **{name: value}) for c in reversed(distinct.values())]
    ]


def _narrowed_within(cells: list[Cell], name: str, values: Sequence[int]) -> list[Cell]:
    """Each cell with those of `values` that it has, and with those that no cell has."""
    if not values:
        return cells
    new = set(values).difference(*(getattr(cell, name) for cell in cells))
    kept = [[x for x in values if x in new or x in getattr(cell, name)] for cell in cells]
    return [replace(cell, **{name: own}) for cell, own in zip(cells, kept, strict=True) if own]  # type: ignore[arg-type]


def _rounded(value: Any) -> Any:
    """JSON that is the same on every processor."""
    if isinstance(value, dict):
        return {name: _rounded(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 4)
    return value
