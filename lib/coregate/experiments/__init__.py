"""What every experiment notebook shares: checked parameters, profiles and the cost of a grid."""

from coregate.experiments.experiment import Experiment
from coregate.experiments.fewshot import FewShotExperiment
from coregate.experiments.igate import IGATE_PROFILES, igate_settings
from coregate.experiments.parameters import as_bool, as_list, as_mapping, as_text, not_run
from coregate.experiments.profiles import (
    PAPER_MODELS,
    PROFILES,
    PROMPT_NAMES,
    core_run,
    core_settings,
    paper_model,
    pilot_of,
    with_osgr,
)

__all__ = [
    "IGATE_PROFILES",
    "PAPER_MODELS",
    "PROFILES",
    "PROMPT_NAMES",
    "Experiment",
    "FewShotExperiment",
    "as_bool",
    "as_list",
    "as_mapping",
    "as_text",
    "core_run",
    "core_settings",
    "igate_settings",
    "not_run",
    "paper_model",
    "pilot_of",
    "with_osgr",
]
