"""What every experiment notebook shares: checked parameters, profiles, and the cost of a grid."""

from coregate.experiments.core import PROFILES, core_run, core_settings
from coregate.experiments.experiment import Experiment
from coregate.experiments.grid import Cell
from coregate.experiments.igate import igate_run, igate_settings
