"""Runs and measurements, their records, and the sweep that fills in the missing ones."""

from coregate.runs.jobs import Measurement, digest
from coregate.runs.osgr import Osgr
from coregate.runs.record import Record
from coregate.runs.run import RECIPE, Run
from coregate.runs.store import RunStore
from coregate.runs.sweep import sweep

__all__ = ["RECIPE", "Measurement", "Osgr", "Record", "Run", "RunStore", "digest", "sweep"]
