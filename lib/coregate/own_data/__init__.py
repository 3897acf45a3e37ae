"""From someone's table to a task: its columns, its held-out rows, a template and label words."""

from coregate.own_data.columns import Labelled, labelled
from coregate.own_data.holdout import hold_out
from coregate.own_data.labelling import label_table
from coregate.own_data.proposal import propose_label_words, propose_template

__all__ = [
    "Labelled",
    "hold_out",
    "label_table",
    "labelled",
    "propose_label_words",
    "propose_template",
]
