"""What every experiment notebook shares: checked parameters, profiles, and the cost of a grid."""

from coregate.experiments.core import PROFILES, core_run, core_settings, pilot_of, with_osgr
from coregate.experiments.experiment import Cell, Experiment
from coregate.experiments.igate import igate_run, igate_settings

__all__ = [
    "PROFILES",
    "Cell",
    "Experiment",
    "core_run",
    "core_settings",
    "igate_run",
    "igate_settings",
    "pilot_of",
    "with_osgr",
]
