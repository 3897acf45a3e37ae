"""The simple classifiers that a prompt has to beat, with the interface of `PromptClassifier`."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from coregate.checks import one_of
from coregate.data.rows import Rows, as_rows, texts
from coregate.data.samplers import sentence_encoder

ENCODERS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "larger embeddings": "sentence-transformers/all-mpnet-base-v2",
}
KINDS = ("majority class", "TF-IDF", *ENCODERS)


class SimpleClassifier:
    """The commonest label, or logistic regression on TF-IDF weights or on sentence embeddings.

    `kind` is "majority class", "TF-IDF", "embeddings" or "larger embeddings". A pair of texts is
    described by how its two vectors agree: their product, and their absolute difference.
    """

    def __init__(
        self, kind: str, text_columns: Sequence[str], label_column: str, device: str = "cpu"
    ) -> None:
        self.kind = one_of("kind", kind, KINDS)
        self.text_columns, self.label_column = list(text_columns), label_column
        self._encoder = sentence_encoder(ENCODERS[kind], device) if kind in ENCODERS else None
        self._embedded: dict[str, np.ndarray] = {}  # so that every fold does not embed them again

    def fit(self, train: Rows) -> Self:
        """Learn from these rows alone."""
        from sklearn.dummy import DummyClassifier  # slow to import, and not needed to label a table
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression

        rows = as_rows(train, self.text_columns)
        columns = [texts(rows, column) for column in self.text_columns]
        if self.kind == "TF-IDF":
            every = [text for column in columns for text in column]
            self._tf_idf = TfidfVectorizer(analyzer=_terms, sublinear_tf=True).fit(every)
        majority = self.kind == "majority class"
        self._model = DummyClassifier() if majority else LogisticRegression(C=10, max_iter=1000)
        self._model.fit(self._features(columns), [row[self.label_column] for row in rows])
        return self

    def predict_proba(self, rows: Rows) -> pd.DataFrame:
        """Each row's probabilities, with one column for each label."""
        listed = as_rows(rows, self.text_columns)
        features = self._features([texts(listed, column) for column in self.text_columns])
        index = rows.index if isinstance(rows, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(
            self._model.predict_proba(features), index, self._model.classes_.tolist()
        )

    def predict(self, rows: Rows) -> list[Any]:
        """The likeliest label of each row."""
        return self.predict_proba(rows).idxmax(axis="columns").tolist()

    def _features(self, columns: list[list[str]]) -> Any:
        from scipy import sparse

        if self.kind == "majority class":
            return np.zeros((len(columns[0]), 1))
        vectors = [sparse.csr_array(self._vectors(column)) for column in columns]
        if len(vectors) == 2:
            first, second = vectors
            vectors = [abs(first - second), first * second]
        return sparse.hstack(vectors, format="csr")

    def _vectors(self, column: list[str]) -> Any:
        if self._encoder is None:
            return self._tf_idf.transform(column)
        if new := [text for text in dict.fromkeys(column) if text not in self._embedded]:
            self._embedded.update(zip(new, self._encoder(new), strict=True))
        return np.stack([self._embedded[text] for text in column])


def _terms(text: str) -> list[str]:
    """Words and pairs of words. In a script without spaces, each character counts as a word."""
    words = re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|\w+", text.lower())
    return ["any text", *words, *map(" ".join, pairwise(words))]  # so that there is always a term
