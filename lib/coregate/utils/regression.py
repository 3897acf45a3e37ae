"""What the simple rules and the simple classifiers share: TF-IDF and logistic regression.

scikit-learn is slow to import, and reading records needs none of it.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from coregate.utils.checks import words_of


def words_and_pairs(text: str) -> list[str]:
    """A text's terms: its words, and its pairs of neighbouring words."""
    words = words_of(text.lower())
    return [*words, *map(" ".join, pairwise(words))]


def tf_idf(terms: Callable[[Any], list[str]], vocabulary: list[str] | None = None) -> Any:
    """A vectorizer over these terms."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=terms, vocabulary=vocabulary, sublinear_tf=True)


def logistic_regression() -> Any:
    """A new, lightly regularized model."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=10, max_iter=1000)
