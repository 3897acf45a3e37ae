"""From someone's table to the classifier that does best on it."""

from coregate.own_data.columns import Labelled, labelled
from coregate.own_data.holdout import Fold, cross_validation, hold_out
from coregate.own_data.simple import SimpleClassifier
from coregate.own_data.trial import Trial
from coregate.own_data.wording import Wordings, propose_label_words, propose_template
from coregate.tables.writing import label_table
