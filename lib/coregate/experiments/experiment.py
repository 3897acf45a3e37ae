"""One execution of a notebook: its checked parameters, its sweep and its output files."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
import torch
from matplotlib.figure import Figure

from coregate.checks import one_of
from coregate.experiments import parameters
from coregate.experiments.cost import cost_estimate
from coregate.experiments.plan import show_plan
from coregate.experiments.profiles import (
    PAPER_MODELS,
    PROFILES,
    Profile,
    core_settings,
    seed_count,
)
from coregate.paths import project_root, shipped
from coregate.report import save_figure, use_style
from coregate.runs import Executor, Record, Run, RunStore, sweep
from coregate.runs.jobs import Job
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

    @classmethod
    def start(cls, name: str, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> Self:
        """Read a notebook's parameters from its `globals()`. `own` names those it adds itself."""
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
        device = "auto" if given["device"] is None else given["device"]
        use_style()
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

    def core_runs(
        self,
        model: str,
        task: str,
        prompt: str,
        sequence_size: int,
        sampling: str = "standard",
        **changes: Any,
    ) -> list[Run]:
        """One CoRe configuration at this profile's settings: a run for each seed.

        The notebook's `overrides` apply first, so that `changes` can vary the same settings.
        """
        seeds = self.seeds or range(seed_count(self.profile, model, task))
        arm, values = (
            (self.profile, model, task, prompt, sequence_size),
            self._with_overrides(changes),
        )
        return [
            Run(task, core_settings(*arm, sampling=sampling, seed=seed, **values)) for seed in seeds
        ]

    @property
    def store(self) -> RunStore:
        """The records that this execution reads, and where it writes new ones."""
        return RunStore(self.runs_dir, self.shipped_runs)

    def stop_if_dry_run(self, jobs: Sequence[Job] = ()) -> None:
        """With `dry_run`, list the jobs and their cost, and end the notebook as a success."""
        if self.dry_run:
            listing = self.figures_dir / self.profile / f"{self.name}_plan.csv"
            show_plan(jobs, self.store, self.retrain, listing)
            warnings.filterwarnings("ignore", "To exit: use")  # IPython's advice on SystemExit
            raise SystemExit(0)

    def sweep(self, jobs: Sequence[Job]) -> list[Record]:
        """The jobs' records, made first where they are missing. `paper` states its cost first."""
        self.stop_if_dry_run(jobs)
        if self.profile == "paper":
            runs = [job for job in jobs if isinstance(job, Run)]
            if runs := [run for run in runs if self.retrain or not self.store.get(run)]:
                print(cost_estimate(runs))
        records = sweep(
            jobs,
            self.store,
            data_dir=self.data_dir,
            retrain=self.retrain,
            device=self.worker_device or self.device,
            executor=self.executor,
        )
        made_in = Counter(r.provenance["precision"] for r in records if r.kind == "run")
        if len(made_in) > 1:
            counts = " and ".join(f"{n} in {name}" for name, n in sorted(made_in.items()))
            print(f"These runs differ in precision, which adds to their differences: {counts}.")
        return records

    def as_published(self, model: str, task: str = "") -> bool:
        """Whether runs of `model` have the paper's own model and schedule, and all of `task`."""
        whole = "@" not in task
        return self.profile == "paper" and model in PAPER_MODELS and whole and not self.overrides

    def save(self, figure: Figure, table: pd.DataFrame, suffix: str = "") -> None:
        """Write `<figures_dir>/<profile>/<name><suffix>` as PDF, PNG and CSV."""
        save_figure(figure, table, self.figures_dir / self.profile / f"{self.name}{suffix}")

    def _with_overrides(self, changes: dict[str, Any]) -> dict[str, Any]:
        """`overrides`, then `changes`. A length among those replaces one in either unit."""
        if changes.keys() & {"epochs", "steps"}:
            changes = {"epochs": None, "steps": None} | changes
        return self.overrides | changes
