"""A small training set for each seed, drawn from a large one.

With the same rows for every seed, an interval would describe that one training set. With rows of
its own for each seed, it describes training sets of that size.
"""

from dataclasses import dataclass, replace

import numpy as np
from datasets import Dataset

from coregate.checks import whole_number
from coregate.data.tasks import Task


@dataclass(frozen=True)
class Draw:
    """Which training rows to take: `train_rows` in all, and equally many from each class.

    A test set above `test_rows` is cut to one fixed sample, which is the same for every seed.
    `dev_rows` are further training rows, which are set apart for a `Curve`.
    """

    seed: int
    train_rows: int
    test_rows: int | None = None
    dev_rows: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", whole_number("A draw's seed", self.seed, minimum=0))
        object.__setattr__(self, "train_rows", whole_number("train_rows", self.train_rows))
        object.__setattr__(self, "dev_rows", whole_number("dev_rows", self.dev_rows, minimum=0))
        if self.test_rows is not None:
            object.__setattr__(self, "test_rows", whole_number("test_rows", self.test_rows))

    def of(self, task: Task) -> Task:
        """`task` with the drawn rows in place of its own."""
        each, left_over = divmod(self.train_rows, len(task.labels))
        if left_over or not each:
            raise ValueError(
                f"train_rows={self.train_rows} cannot be shared equally among the "
                f"{len(task.labels)} classes of {task.name}. Give a multiple of {len(task.labels)}."
            )
        labels = task.train.with_format("numpy")["label"][:]
        # The second number keeps this stream apart from the one that orders the batches.
        order = np.random.default_rng([self.seed, 1]).permutation(len(labels))
        chosen, dev, with_dev = [], [], each + self.dev_rows // len(task.labels)
        for label, name in enumerate(task.labels):
            of_class = order[labels[order] == label]
            if len(of_class) < with_dev:
                raise ValueError(
                    f"The class {name!r} of {task.name} has {len(of_class)} training rows, and "
                    f"train_rows={self.train_rows} needs {with_dev}. Lower train_rows, or add rows."
                )
            chosen += of_class[:each].tolist()
            dev += of_class[each:with_dev].tolist()
        splits = {"train": task.train.select(sorted(chosen))}
        splits["validation"] = fixed_sample(task.validation, self.test_rows)
        if dev:
            splits["dev"] = task.train.select(sorted(dev))
        return replace(task, splits=splits)


def fixed_sample(rows: Dataset, size: int | None) -> Dataset:
    """At most `size` of `rows`, in their order, and the same ones every time."""
    if size is None or len(rows) <= size:
        return rows
    return rows.select(np.sort(np.random.default_rng(0).choice(len(rows), size, replace=False)))
