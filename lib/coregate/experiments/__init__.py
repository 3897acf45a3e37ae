"""What every experiment notebook shares: checked parameters, profiles and the cost of a grid."""

from coregate.experiments.experiment import Experiment
from coregate.experiments.parameters import as_list
from coregate.experiments.profiles import PAPER_MODELS, PROFILES, core_settings, paper_model

__all__ = ["PAPER_MODELS", "PROFILES", "Experiment", "as_list", "core_settings", "paper_model"]
