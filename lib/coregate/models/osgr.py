"""CoRe Section 5.4: the one-step generalization ratio, OSGR.

It is what a step takes off the validation loss, over what it takes off the loss of its own batch.
The paper does not say how many steps become one number. We divide the sums, since a single step
may hardly move its batch. Report both drops too: the ratio also rises if a step only fits less.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pandas as pd


class OsgrMeter:
    """Measures the steps that are taken within `with meter.step(...)`.

    Each function is called before and after the step, and returns a loss as a float. It should
    read every row alone, and have dropout off.
    """

    def __init__(self, validation_loss: Callable[[], float]) -> None:
        self.validation_loss = validation_loss
        self._drops: list[tuple[float, float]] = []

    @contextmanager
    def step(self, batch_loss: Callable[[], float]) -> Iterator[None]:
        """Measure what the block does to both losses. A block that fails is not counted."""
        batch, validation = float(batch_loss()), float(self.validation_loss())
        yield
        self._drops.append(
            (batch - float(batch_loss()), validation - float(self.validation_loss()))
        )

    @property
    def drops(self) -> pd.DataFrame:
        """A row for each step, with its `batch_drop` and its `validation_drop`."""
        return pd.DataFrame(self._drops, columns=["batch_drop", "validation_drop"])

    @property
    def ratio(self) -> float:
        """The OSGR of all steps so far."""
        return ratio_of_sums(self.drops["validation_drop"], self.drops["batch_drop"])


def ratio_of_sums(validation_drops: Iterable[float], batch_drops: Iterable[float]) -> float:
    """The OSGR of these steps, or NaN if they took nothing off their batches."""
    on_batches = math.fsum(batch_drops)
    return math.fsum(validation_drops) / on_batches if on_batches else math.nan
