"""From someone's table to a task, and to the classifier that does best on it."""

from coregate.own_data.columns import Labelled, labelled
from coregate.own_data.holdout import Fold, cross_validation, hold_out
from coregate.own_data.labelling import label_table
from coregate.own_data.proposal import propose_label_words, propose_template
from coregate.own_data.recipes import lines_for_simple, lines_for_untrained
from coregate.own_data.simple import SimpleClassifier
from coregate.own_data.trial import Trial, seconds_per_step
from coregate.own_data.wording import Wording, Wordings

__all__ = [
    "Fold",
    "Labelled",
    "SimpleClassifier",
    "Trial",
    "Wording",
    "Wordings",
    "cross_validation",
    "hold_out",
    "label_table",
    "labelled",
    "lines_for_simple",
    "lines_for_untrained",
    "propose_label_words",
    "propose_template",
    "seconds_per_step",
]
