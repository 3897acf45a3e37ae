"""Runs and measurements, their records, and the sweep that fills in the missing ones."""

from coregate.data.draw import Draw
from coregate.executors import Executor
from coregate.runs.jobs import Measurement, digest
from coregate.runs.osgr import Osgr
from coregate.runs.record import Record
from coregate.runs.run import RECIPE, Run
from coregate.runs.store import RunStore
from coregate.runs.sweep import sweep
from coregate.runs.workers import SweepError

__all__ = [
    "RECIPE",
    "Draw",
    "Executor",
    "Measurement",
    "Osgr",
    "Record",
    "Run",
    "RunStore",
    "SweepError",
    "digest",
    "sweep",
]
