"""One execution of a notebook: it gets its grid's records, and states and saves its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from coregate import report
from coregate.allocation import tune_allocator
from coregate.experiments import core, notebook, plan, study
from coregate.experiments.grid import Grid
from coregate.report.tables import Arms
from coregate.runs import Record, Run, RunStore, SimpleRules, sweep
from coregate.runs.jobs import Job
from coregate.runs.rules import with_rules
from coregate.utils.files import check_writable, shipped

Finding = report.Claim | str  # a claim, or a line of Markdown


class Experiment(Grid):
    """A notebook's parameters, read from its `globals()`. `own` names those that are its own."""

    def __init__(self, name: str, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> None:
        self._errors = notebook.ShortErrors()
        notebook.show_figures()
        tune_allocator()
        report.use_style()
        super().__init__(namespace, own)
        check_writable(self.figures_dir / self.profile, "figures", "figures_dir")
        self._name, self._history = name, namespace.get("In", ())
        self._answer: list[str] = []
        self._arms: dict[str, None] = {}  # the names of all that have been swept

    @property
    def name(self) -> str:
        """What its files are called. An edited copy of our notebook never writes under our name."""
        is_edited = notebook.is_edited(self._name, self._history)
        return f"{self._name}_edited" if is_edited else self._name

    def sweep(self, jobs: Sequence[Job]) -> list[Record]:
        """The jobs' records, made first where they are missing. A dry run stops here."""
        self.stop_if_dry_run(jobs)
        if self._missing(jobs):
            self.check_device()
        return sweep(
            jobs,
            self.store,
            data_dir=self.data_dir,
            retrain=self._retrained(jobs),
            device=self.device,
            executor=self.executor,
            any_commit=not self.models,  # a notebook's own grid stays readable if a model moves on
        )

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
            profile=[run.profile for run in grid],
            paper_model=[core.paper_model(run.settings.model) for run in grid],
            as_published=list(map(self._is_as_published, grid)),
        )

    def answer(self, *findings: Finding | list[Finding]) -> None:
        """State the result. Runs at the paper's scale come first, and then the study's claims.

        A list is a claim with the lines that belong under it. The scorecard reads the claims.
        """
        groups = [own if isinstance(own, list) else [own] for own in findings]
        listed = [finding for group in sorted(groups, key=self._rank) for finding in group]
        lines = [own if isinstance(own, str) else f"- {own}" for own in listed]
        self._answer = lines or ["- These runs hold none of this notebook's comparisons."]
        display(Markdown("\n".join(self._answer)))
        if self.is_default:
            name, claims = self.name, [own for own in listed if isinstance(own, report.Claim)]
            if self.profile == "cpu":
                claims = [replace(own, primary=study.number_of(own, name)) for own in claims]
            study.write_claims(claims, self.figures_dir / self.profile / f"{name}_claims.json")

    def save(self, figure: Figure, table: Any, suffix: str = "", for_print: Any = None) -> None:
        """Show a figure, and write it as PDF and PNG, with its table as CSV and LaTeX.

        `table` is a DataFrame or a `Comparison`. `for_print` is a shorter one for the LaTeX.
        """
        if isinstance(table, report.Comparison):
            for_print = table.paper_table() if for_print is None else for_print
            table = table.table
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

    def _rank(self, group: list[Finding]) -> float:
        first = group[0]
        if isinstance(first, str):
            return math.inf
        if first.about.get("profile") == "paper":
            return 0
        return study.number_of(first, self._name) or math.inf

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
