"""One execution of an IGATE notebook: an experiment whose runs are repeated on few-shot splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from IPython.display import Markdown

from coregate.data.fewshot import SPLIT_SEEDS, Split
from coregate.data.tasks import Task
from coregate.experiments.experiment import OVERRIDABLE, Experiment
from coregate.experiments.igate import (
    IGATE_PROFILES,
    PAPER_MODEL,
    FewShotProfile,
    has_published_schedule,
    igate_run,
)
from coregate.experiments.parameters import as_list, named
from coregate.runs import Record, Run


@dataclass(frozen=True)
class FewShotExperiment(Experiment):
    """Adds the parameter `splits`. `seeds` are the repeats on each split."""

    profiles: ClassVar[Mapping[str, FewShotProfile]] = IGATE_PROFILES
    overridable: ClassVar[Sequence[str]] = (*OVERRIDABLE, "backbone_learning_rate", "eval_every")

    splits: tuple[Split, ...] = ()
    splits_given: bool = False

    @classmethod
    def start(cls, name: str, namespace: Mapping[str, Any], own: Sequence[str] = ()) -> Self:
        experiment = super().start(name, namespace, ["splits", *own])
        if len(experiment.models) > 1:
            raise ValueError(f"This notebook takes one model at a time, not {experiment.models}.")
        profile = cls.profiles[experiment.profile]
        given = as_list("splits", namespace["splits"], int)
        splits = tuple(map(profile.split, given or profile.splits))
        return replace(experiment, splits=splits, splits_given=bool(given))

    def with_default_splits(self, **counts: int) -> Self:
        """The same with another count of splits in the named profiles, unless `splits` is set."""
        if self.splits_given or self.profile not in counts:
            return self
        seeds = SPLIT_SEEDS[: counts[self.profile]]
        return replace(self, splits=tuple(map(self.profiles[self.profile].split, seeds)))

    @property
    def model(self) -> str:
        """The backbone's name."""
        return self.models[0]

    @property
    def repeats(self) -> list[int]:
        """The repeats on each split."""
        return self.seeds or list(range(self.profiles[self.profile].seeds))

    @property
    def split_seeds(self) -> tuple[list[int], Sequence[int]]:
        """Those of this execution and the paper's, as `not_run` takes them."""
        return [split.seed for split in self.splits], SPLIT_SEEDS

    def __str__(self) -> str:
        return f"{super().__str__()} {named('Split', [split.seed for split in self.splits])}."

    def runs(
        self, task: str | Task, method: str, split: Split | None = None, **changes: Any
    ) -> list[Run]:
        """One configuration of `igate_settings`: a run for each repeat, on `split` or on all.

        The notebook's `overrides` apply first, so that `changes` can vary the same settings.
        """
        arm, values = (self.profile, self.model, task, method), self._with_overrides(changes)
        return [
            igate_run(*arm, each, repeat, **values)
            for each in ([split] if split else self.splits)
            for repeat in self.repeats
        ]

    def as_published(self, model: str, task: str = "") -> bool:
        whole = "@" not in task
        return self.profile == "paper" and model == PAPER_MODEL and whole and not self.overrides

    def conclusion(self, *lines: str) -> Markdown:
        self.chosen["splits"] = self.split_seeds
        return super().conclusion(*lines)

    def _ran_as_published(self, run: Record) -> bool:
        on_schedule = has_published_schedule(run.settings, run.data["name"])
        return on_schedule or super()._ran_as_published(run)
