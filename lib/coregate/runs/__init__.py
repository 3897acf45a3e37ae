"""Three ideas. A run is one configuration and one seed (run.py). The store keeps the record of each
(store.py). A sweep reads the records of a grid, and makes those that are missing (sweep.py).
"""

from coregate.data.draw import Draw
from coregate.executors import Executor, SweepError
from coregate.runs.curve import Curve
from coregate.runs.jobs import Measurement, digest
from coregate.runs.osgr import Osgr
from coregate.runs.record import Record
from coregate.runs.rules import SimpleRules
from coregate.runs.run import RECIPE, Run
from coregate.runs.store import RunStore
from coregate.runs.sweep import sweep

__all__ = [
    "RECIPE",
    "Curve",
    "Draw",
    "Executor",
    "Measurement",
    "Osgr",
    "Record",
    "Run",
    "RunStore",
    "SimpleRules",
    "SweepError",
    "digest",
    "sweep",
]
