"""A run is one configuration and one seed (jobs.py). The store keeps the record of each
(store.py). A sweep reads the records of a grid, and makes those that are missing (sweep.py).

Reading records loads neither torch nor transformers.
"""

from coregate.data.splits import Draw
from coregate.runs.executor import Executor, SweepError
from coregate.runs.jobs import Curve, Measurement, Osgr, Run, digest
from coregate.runs.record import Record
from coregate.runs.rules import SimpleRules
from coregate.runs.store import RunStore
from coregate.runs.sweep import sweep
