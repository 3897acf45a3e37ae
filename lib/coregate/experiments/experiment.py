"""One execution of a notebook: its checked parameters, its sweep and its output files."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import matplotlib.pyplot as plt
import pandas as pd
import torch
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from coregate import registry, report
from coregate.allocation import tune_allocator
from coregate.checks import one_of
from coregate.data.tasks import Task, base_name, task_name, task_title
from coregate.experiments import parameters, study
from coregate.experiments.cost import cost_estimate
from coregate.experiments.plan import show_plan, stop_calmly
from coregate.experiments.profiles import (
    DRAWN,
    PAPER_MODELS,
    PROFILES,
    PROMPT_NAMES,
    Profile,
    core_run,
    paper_model,
    seed_count,
)
from coregate.experiments.sizes import trained_parameters
from coregate.paths import project_root, shipped
from coregate.report.tables import Arms
from coregate.runs import Executor, Record, Run, RunStore, SimpleRules, sweep
from coregate.runs.jobs import Job
from coregate.runs.rules import with_rules
from coregate.runs.sweep import device_here

COMMON = (
    "profile",
    "seeds",
    "model",
    "overrides",
    "data_dir",
    "runs_dir",
    "figures_dir",
    "retrain",
    "device",
)
# A notebook that lacks one of these gets its default.
EXECUTION = {"executor": "inline", "workers": None, "slurm": None, "dry_run": False}
OVERRIDABLE = ("epochs", "steps", "batch_size", "learning_rate", "max_length", "precision")


@dataclass(frozen=True)
class Experiment:
    """The parameters that every experiment notebook takes, resolved against its profile."""

    profiles: ClassVar[Mapping[str, Profile]] = PROFILES
    overridable: ClassVar[Sequence[str]] = OVERRIDABLE

    name: str
    profile: str
    seeds: list[int] | None
    models: list[str]
    overrides: dict[str, Any]
    data_dir: Path | None
    runs_dir: Path
    figures_dir: Path
    retrain: bool
    device: torch.device
    shipped_runs: Path | None = field(default=None, kw_only=True)  # read too, if no folder is named
    executor: Executor = field(default_factory=Executor, kw_only=True)
    worker_device: str | None = field(default=None, kw_only=True)  # as asked for, unless inline
    dry_run: bool = field(default=False, kw_only=True)
    # The parameters that the notebook's user has set, with their values.
    given: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    # For the conclusion: by parameter, the values that are run here and those of the paper.
    chosen: dict[str, tuple[Collection[Any], Collection[Any]]] = field(
        default_factory=dict, kw_only=True
    )
    notes: list[str] = field(default_factory=list, kw_only=True)  # on planned runs that are missing

    @classmethod
    def start(cls, name: str, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> Self:
        """Read a notebook's parameters from its `globals()`. `own` names those it adds itself."""
        tune_allocator()
        parameters.reject_unknown(namespace.get("In", ()), [*COMMON, *EXECUTION, *own])
        given = {parameter: namespace[parameter] for parameter in COMMON}
        profile = one_of("profile", given["profile"], PROFILES)
        folders = {d: parameters.as_folder(d, given[d]) for d in COMMON if d.endswith("_dir")}
        how = EXECUTION | {
            parameter: namespace[parameter]
            for parameter in EXECUTION.keys() - set(own)
            if namespace.get(parameter) is not None
        }
        executor = parameters.as_executor(how["executor"], how["workers"], how["slurm"])
        if "tasks" in own:
            for task in parameters.as_list("tasks", namespace.get("tasks")) or ():
                if isinstance(task, str):
                    base_name(task)  # which refuses a mistyped one
        device = "auto" if given["device"] is None else given["device"]
        report.use_style()
        return cls(
            name=name,
            profile=profile,
            seeds=parameters.as_seeds(given["seeds"]),
            models=parameters.as_list("model", given["model"])
            or list(cls.profiles[profile].models),
            overrides=parameters.as_settings("overrides", given["overrides"], cls.overridable),
            data_dir=folders["data_dir"],
            runs_dir=folders["runs_dir"] or project_root() / "figures" / "runs",
            figures_dir=folders["figures_dir"] or project_root() / "figures",
            retrain=parameters.as_bool("retrain", given["retrain"]),
            device=device_here(device, executor),
            shipped_runs=None if folders["runs_dir"] else shipped() / "figures" / "runs",
            executor=executor,
            worker_device=None if executor.inline else str(device),
            dry_run=parameters.as_bool("dry_run", how["dry_run"]),
            given={n: namespace[n] for n in (*COMMON, *own) if namespace.get(n) is not None},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A measurement may take its notebook's experiment to a worker, with another device."""
        vars(self).update(state)
        if self.worker_device:
            vars(self)["device"] = device_here(self.worker_device, self.executor)

    def __str__(self) -> str:
        changed = f" Changed settings: {self.overrides}." if self.overrides else ""
        seeds = f" {parameters.named('Seed', self.seeds)}." if self.seeds else ""
        return f"Profile {self.profile}. {self.profiles[self.profile].note}{changed}{seeds}"

    def with_default_seeds(self, **counts: int) -> Self:
        """The same with another count of seeds in the named profiles, unless `seeds` is set."""
        if self.seeds or self.profile not in counts:
            return self
        return replace(self, seeds=list(range(counts[self.profile])))

    @property
    def main_models(self) -> list[str]:
        """Those that `model` names, or else the profile's first: most tables have only one."""
        return self.models if "model" in self.given else self.models[:1]

    def choose(
        self, name: str, among: Collection[str] | type = str, **defaults: Sequence[Any]
    ) -> list[Any]:
        """The list parameter `name`, or else this profile's among `defaults`.

        A profile that has no default of its own takes that of `paper`.
        """
        given = parameters.as_list(name, self.given.get(name), among)
        values = given or list(defaults.get(self.profile, defaults["paper"]))
        names = [task_name(value) if name == "tasks" else value for value in values]
        self.chosen[name] = names, defaults["paper"]
        return values

    def cells(
        self, *, every_model: bool = False, **defaults: Mapping[str, Collection[str]]
    ) -> list[tuple[str, str | Task, str]]:
        """Each (model, task, prompt) of a CoRe notebook, from its parameters of those names.

        `defaults` gives each profile's tasks, and the prompts on each. Unless `model` is set, only
        the profile's first model is taken, or with `every_model` all of them.
        """
        usual = defaults[self.profile]
        tasks = self.choose("tasks", **{profile: list(on) for profile, on in defaults.items()})
        own = [name for kind, name in registry.user_entries() if kind == "prompt"]
        asked = parameters.as_list("prompts", self.given.get("prompts"), [*PROMPT_NAMES, *own])
        if "tasks" in self.given:
            most = max(usual.values(), key=len)
            planned = {name: on for task, on in usual.items() if (name := base_name(task)) in DRAWN}
            pairs = [
                (t, p)
                for t in tasks
                for p in asked or planned.get(task_name(t).partition("@")[0], most)
            ]
        else:
            pairs = [(t, p) for t in tasks for p in usual[t] if not asked or p in asked]
            pairs += [
                (tasks[0], p) for p in asked or () if all(p not in on for on in usual.values())
            ]
        self.chosen["prompts"] = [p for _, p in pairs], max(defaults["paper"].values(), key=len)
        models = self.models if every_model else self.main_models
        return [(model, task, prompt) for model in models for task, prompt in pairs]

    def core_runs(
        self,
        model: str,
        task: str | Task,
        prompt: str,
        sequence_size: int,
        sampling: str = "standard",
        **changes: Any,
    ) -> list[Run]:
        """One CoRe configuration at this profile's settings: a run for each seed.

        The notebook's `overrides` apply first, so that `changes` can vary the same settings.
        """
        seeds = self.seeds or range(seed_count(self.profile, model, task))
        values = self._with_overrides(changes) | {
            "sequence_size": sequence_size,
            "sampling": sampling,
        }
        return [core_run(self.profile, model, task, prompt, seed=seed, **values) for seed in seeds]

    @property
    def store(self) -> RunStore:
        """The records that this execution reads, and where it writes new ones."""
        return RunStore(self.runs_dir, self.shipped_runs)

    def stop_if_dry_run(self, jobs: Sequence[Job] = ()) -> None:
        """With `dry_run`, list the jobs and their cost, and end the notebook as a success."""
        if self.dry_run:
            listing = self.figures_dir / self.profile / f"{self.name}_plan.csv"
            show_plan(jobs, self.store, self.retrain, listing)
            stop_calmly()

    def so_far(self, grid: Sequence[Run], needs: Callable[[Run], Job] | None = None) -> list[Run]:
        """`grid` without the study's planned runs that are not recorded yet, so that the default
        execution trains nothing. Setting `seeds` or `splits` asks for them all, and so does
        naming a task in `tasks` that has none of them yet.

        `needs` gives a further job for each run, which must be recorded too.
        """
        if self.given.keys() & {"seeds", "splits"}:
            return list(grid)
        stores = RunStore(self.runs_dir), RunStore(shipped() / "figures" / "runs")

        def is_recorded(run: Run) -> bool:
            jobs = [run, needs(run)] if needs else [run]
            return all(any(store.has(job) for store in stores) for job in jobs)

        kept = study.so_far(grid, is_recorded)
        if "tasks" in self.given or not kept:
            started = {run.task_name for run in kept}
            kept += [run for run in grid if run.task_name not in started]
        shown = {run.key for run in kept}
        waiting = {run.key: run for run in grid if run.key not in shown}.values()
        if missing := Counter(run.task_name for run in waiting if not is_recorded(run)):
            self.notes.append(
                "- **Not complete yet.** [The study](../docs/study.md) plans "
                + "more runs for this notebook: "
                + " and ".join(f"{n} on {task_title(t)}" for t, n in missing.items())
                + ". Until they are in, a verdict there may still change."
            )
        return kept

    def sweep(self, jobs: Sequence[Job]) -> list[Record]:
        """The jobs' records, made first where they are missing. `paper` states its cost first."""
        self.stop_if_dry_run(jobs)
        if self.profile == "paper":
            runs = [job for job in jobs if isinstance(job, Run)]
            if runs := [run for run in runs if self.retrain or not self.store.get(run)]:
                print(cost_estimate(runs))
                self.check_device()
        records = sweep(
            jobs,
            self.store,
            data_dir=self.data_dir,
            retrain=self.retrain,
            device=self.worker_device or self.device,
            executor=self.executor,
        )
        made_in = {(r.data["name"], r.provenance["precision"]) for r in records if r.kind == "run"}
        if mixed := sorted(t for t, n in Counter(task for task, _ in made_in).items() if n > 1):
            on = ", ".join(map(task_title, mixed))
            print(f"The runs on {on} mix bf16 and fp32, which adds to their differences.")
        return records

    def check_device(self) -> None:
        """Say where the `paper` profile will train, and refuse a CPU that nobody asked for."""
        if self.profile != "paper" or self.executor.kind == "slurm":
            return
        if self.device.type == "cpu" and self.given.get("device", "auto") == "auto":
            raise ValueError(
                "The paper profile needs a GPU, and torch finds none. Install torch for your "
                'driver, take the profile "cpu", or set device="cpu" to train here for weeks.'
            )
        print(f"Training on {self.device}.")

    def results(self, grid: Sequence[Run], arms: Arms | None = None) -> pd.DataFrame:
        """Sweep the part of `grid` that `so_far` keeps, and return `report.results` of it.

        Each record comes with the simple rules on its rows, and the table with what `compare` needs
        to know of the paper: `paper_model` and `as_published`.
        """
        grid = self.so_far(grid)
        records = self.sweep(grid)
        with_simple_rules = list(map(with_rules, records, self._simple_rules(grid)))
        return report.results(with_simple_rules, arms).assign(
            job=grid,
            trained_parameters=[trained_parameters(record) for record in records],
            paper_model=[paper_model(record.settings.model) for record in records],
            as_published=[self._ran_as_published(record) for record in records],
        )

    def present(
        self, comparison: report.Comparison, title: str, table: pd.DataFrame | None = None
    ) -> None:
        """Show a comparison's verdicts and its figure. Save that, with its table or `table`."""
        self.say(*report.findings(comparison))
        figure = report.comparison_plot(comparison, f"{title}, profile {self.profile}")
        self.save(figure, comparison.table if table is None else table)
        plt.show()

    def say(self, *lines: str) -> None:
        """Show these lines of Markdown, and after them which planned runs are still missing."""
        display(Markdown("\n".join([*lines, *dict.fromkeys(self.notes)])))

    def conclusion(self, *lines: str) -> Markdown:
        """The scale of this execution, `lines`, and what the paper has that was not run here."""
        return Markdown("\n".join([str(self), "", *lines, *parameters.not_run(**self.chosen)]))

    def as_published(self, model: str, task: str = "") -> bool:
        """Whether runs of `model` have the paper's own model and schedule, and all of `task`."""
        whole = "@" not in task
        return self.profile == "paper" and model in PAPER_MODELS and whole and not self.overrides

    def save(self, figure: Figure, table: pd.DataFrame, suffix: str = "") -> None:
        """Write `<figures_dir>/<profile>/<name><suffix>` as PDF, PNG, CSV and LaTeX."""
        report.save_figure(figure, table, self.figures_dir / self.profile / f"{self.name}{suffix}")

    def _ran_as_published(self, run: Record) -> bool:
        return self.as_published(run.settings.model, run.data["name"])

    def _simple_rules(self, grid: Sequence[Run]) -> list[Record | None]:
        """They take seconds, so missing ones are made here, whatever the executor."""
        jobs = [SimpleRules.beside(run) for run in grid]
        store = RunStore(self.runs_dir, shipped() / "figures" / "runs")
        if missing := [job for job in jobs if not store.has(job)]:
            try:
                print("Simple rules, for comparison:", end=" ")
                sweep(missing, store, data_dir=self.data_dir, device="cpu", progress=False)
            except ValueError as error:  # someone who has only records can still read them
                print(f"only the majority class, where the others are not recorded. {error}")
        return [store.get(job) for job in jobs]

    def _with_overrides(self, changes: dict[str, Any]) -> dict[str, Any]:
        """`overrides`, then `changes`. A length among those replaces one in either unit."""
        if changes.keys() & {"epochs", "steps"}:
            changes = {"epochs": None, "steps": None} | changes
        return self.overrides | changes
