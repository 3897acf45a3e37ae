"""`PromptClassifier` as a scikit-learn classifier."""

import multiprocessing
import os
import pickle
from collections.abc import Mapping
from typing import Any, Self

import cloudpickle
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from coregate.classifier import registry
from coregate.classifier.prompt_classifier import PromptClassifier
from coregate.classifier.template import Template
from coregate.data.rows import checked_weights, class_indices
from coregate.own_data.wording import propose_label_words, propose_template
from coregate.utils.checks import alike


class PromptEstimator(ClassifierMixin, BaseEstimator):
    """Classifies texts with a tuned prompt, wherever scikit-learn takes a classifier.

    `X` is texts, pairs of texts, or a DataFrame of text columns. A template calls a single text
    `{text}`, several `{text1}`, `{text2}` and so on, and a DataFrame's columns by their names.

    Args:
        template: By default one is proposed for the columns of `X`, the model and the prompt.
        label_words: Each class's word. By default they are proposed from the classes' names.
        class_weight: None, "balanced" or a weight for each class, by which its rows' losses count.
        options: Any further arguments of `PromptClassifier`, which describes the others too.

    After `fit`, `classifier_` is the trained `PromptClassifier`, and `classes_` the sorted classes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "openai-community/gpt2",
        *,
        template: str | None = None,
        label_words: Mapping[Any, str] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        prompt: str = "p-tuning",
        sequence_size: int = 1,
        gate: str = "none",
        train_backbone: bool = False,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int = 8,
        learning_rate: float | None = None,
        max_length: int | None = None,
        seed: int = 0,
        precision: str = "auto",
        device: str = "auto",
        progress: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        arguments = locals()  # which scikit-learn wants stored as they are, under their own names
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def fit(
        self, X: ArrayLike | pd.DataFrame, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train a new classifier on these texts and their classes."""
        table, y = _as_table(X), column_or_1d(y, warn=True)
        check_consistent_length(table, y)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"A classifier needs at least two classes, and y has {len(classes)}.")

        arguments = self.get_params(deep=False)
        template, given = arguments.pop("template"), arguments.pop("label_words")
        weights = compute_sample_weight(arguments.pop("class_weight"), y)
        if sample_weight is not None:
            weights = weights * checked_weights(sample_weight, len(table))
        options = arguments.pop("options") or {}
        twice = sorted(options.keys() & self.get_params(deep=False).keys())
        if twice:
            raise ValueError(f"{twice} are arguments of the estimator itself, and not options.")
        arguments |= options
        model, labels = os.fspath(arguments["model"]), classes.tolist()
        template = template or propose_template(list(table), model, arguments["prompt"])
        if given is None:
            words = list(propose_label_words(list(map(str, labels)), model).values())
        else:
            positions = class_indices([{"class": label} for label in labels], "class", list(given))
            words = [list(given.values())[index] for index in positions]
        column = "label"
        while alike(column, [*table, *Template.parse(template).columns]):
            column += "_"

        classifier = PromptClassifier(
            template=template,
            label_words=dict(zip(labels, words, strict=True)),
            label_column=column,
            **arguments,
        )
        if classifier.settings.trains:
            rows = table.assign(**{column: pd.Series(labels, dtype=object)[indices].to_numpy()})
            classifier.fit(rows, weights=weights)
        self.classifier_, self.classes_, self.columns_ = classifier, classes, list(table)
        self.__dict__.pop("feature_names_in_", None)
        if _has_names(X):
            self.feature_names_in_ = np.array(self.columns_, dtype=object)
        return self

    def predict_proba(self, X: ArrayLike | pd.DataFrame) -> np.ndarray:
        """Each row's probability of each class, in the order of `classes_`."""
        check_is_fitted(self)
        table = _as_table(X)
        if _has_names(X) and hasattr(self, "feature_names_in_"):
            missing = [c for c in self.classifier_.encoder.template.columns if c not in table]
            if missing:
                raise ValueError(
                    f"The feature names should match those that were passed during fit: X has "
                    f"{list(table)}, and lacks {missing}."
                )
        elif not (_has_names(X) and set(self.columns_) <= set(table)):
            if len(table) and table.shape[1] != len(self.columns_):
                raise ValueError(
                    f"X has {table.shape[1]} texts in each row, but this estimator was fitted on "
                    f"{len(self.columns_)}."
                )
            table = table.set_axis(self.columns_[: table.shape[1]], axis="columns")
        return self.classifier_.predict_proba(table).to_numpy(copy=True)

    def predict(self, X: ArrayLike | pd.DataFrame) -> np.ndarray:
        """Each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def __getstate__(self) -> dict[str, Any]:
        """A search sends the estimator to other processes, which need a user's entries too."""
        return super().__getstate__() | {"_entries": cloudpickle.dumps(registry.for_sending())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        entries = state.pop("_entries", None)
        if entries and multiprocessing.parent_process():  # only in a worker
            registry.restore(pickle.loads(entries))
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False  # which to scikit-learn means an array of numbers
        return tags


def _has_names(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns)


def _as_table(X: Any) -> pd.DataFrame:
    if _has_names(X):
        return X.reset_index(drop=True)
    if isinstance(X, str | bytes | Mapping) or not np.iterable(X):
        raise ValueError(
            f"X must be a list of texts, a list of pairs or a DataFrame, not {type(X).__name__}."
        )
    rows = X.to_numpy() if isinstance(X, pd.DataFrame) else X
    table = pd.DataFrame([row if np.ndim(row) else [row] for row in rows], dtype=object)
    if table.shape[1] == 1:
        return table.set_axis(["text"], axis="columns")
    return table.rename(columns=lambda index: f"text{index + 1}")
