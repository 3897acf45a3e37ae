"""From a notebook's cells and arms to its runs, as far as its parameters choose them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from coregate.classifier.settings import layered
from coregate.data.catalog import base_name
from coregate.data.tasks import Task, built_in_name, task_name
from coregate.experiments import core, igate
from coregate.experiments.parameters import Parameters
from coregate.report.tables import Arms
from coregate.runs import Curve, Draw, Run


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


class Grid(Parameters):
    """The runs that these parameters ask for."""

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
                profile=self.profile,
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
        at_scale, grid = Grid({"profile": "paper"}), []
        for cell in cells:
            by_arm = [at_scale.grid([cell], {name: arm}) for name, arm in arms.items()]
            complete = [runs for runs in by_arm if runs and all(map(self.store.has, runs))]
            if len(complete) > 1 and complete[0] is by_arm[0]:
                grid += [
                    replace(run, setup="the paper's settings") for runs in complete for run in runs
                ]
        return grid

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
        at_scale = run.profile == "paper"
        theirs = run.settings.model in (*core.PAPER_MODELS, igate.PAPER_MODEL)
        return at_scale and theirs and not self.overrides and "@" not in run.task_name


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
