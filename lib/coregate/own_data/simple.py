"""The simple classifiers that a prompt has to beat, with the interface of `PromptClassifier`."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file
from scipy import sparse, special

from coregate.classifier import folder as saved
from coregate.classifier.samplers import MULTILINGUAL, can_read, sentence_encoder
from coregate.data.rows import Rows, as_rows, texts, values
from coregate.utils.checks import one_of
from coregate.utils.files import find
from coregate.utils.regression import logistic_regression, tf_idf, words_and_pairs

ENCODERS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "larger embeddings": "sentence-transformers/all-mpnet-base-v2",
}
KINDS = ("majority class", "TF-IDF", *ENCODERS)
# Anyone can test a guess against a saved model's terms, so it keeps none that fewer rows hold.
FEWEST_ROWS = 5
_MOST_WEIGHTS = 3_000_000  # of a regression, whose solver holds about 30 copies of them
_encoder = cache(sentence_encoder)


class SimpleClassifier:
    """The commonest label, or logistic regression on TF-IDF weights or on sentence embeddings.

    `kind` is "majority class", "TF-IDF", "embeddings" or "larger embeddings". Texts that the
    English encoders cannot read get a multilingual one. Two texts may be a pair to be matched, or
    two parts of one message. So they get their own vectors, their product and their difference.
    """

    def __init__(
        self, kind: str, text_columns: Sequence[str], label_column: str, device: str = "cpu"
    ) -> None:
        self.kind, self.device = one_of("kind", kind, KINDS), device
        self.text_columns, self.label_column = list(text_columns), label_column
        self.encoder_name = ENCODERS.get(kind)
        self._terms: list[str] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._embedded: dict[tuple[str, str], np.ndarray] = {}  # so that folds share the work

    def fit(self, train: Rows) -> Self:
        """Learn from these rows alone."""
        rows = as_rows(train, self.text_columns)
        every_text = [text for column in self.text_columns for text in texts(rows, column)]
        labels, classes, counts = np.unique(
            values(rows, self.label_column, "label_column"), return_inverse=True, return_counts=True
        )
        self.labels = labels.tolist()
        if self.kind == "TF-IDF":
            in_texts = Counter(term for text in every_text for term in set(_terms(text)))
            blocks = 4 if len(self.text_columns) == 2 else len(self.text_columns)
            self._terms = self._common_terms(rows)[: _MOST_WEIGHTS // (len(labels) * blocks)]
            frequencies = np.array([in_texts[term] for term in self._terms])
            self._arrays["idf"] = np.log((1 + len(every_text)) / (1 + frequencies)) + 1
        elif self.kind in ENCODERS:
            english = ENCODERS[self.kind]
            readable = can_read(_encoder(english, self.device).tokenizer, every_text)
            self.encoder_name = english if readable else MULTILINGUAL

        weights, bias = np.zeros((len(labels), 1)), np.log(counts)
        if self.kind != "majority class":
            model = logistic_regression().fit(self._features(rows), classes)
            weights, bias = model.coef_, model.intercept_
            if len(labels) == 2:  # scikit-learn keeps only the second label's log-odds
                weights, bias = np.vstack([0 * weights, weights]), np.append(0, bias)
        self._arrays |= {"weights": np.ascontiguousarray(weights), "bias": bias}
        return self

    def predict_proba(self, rows: Rows) -> pd.DataFrame:
        """Each row's probabilities, with one column for each label."""
        listed, scores = as_rows(rows, self.text_columns), np.zeros((0, len(self.labels)))
        if listed:
            weights = self._arrays["weights"]  # format 3 has none for a pair's own two vectors
            scores = (
                self._features(listed)[:, : weights.shape[1]] @ weights.T + self._arrays["bias"]
            )
        index = rows.index if isinstance(rows, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(special.softmax(scores, axis=1), index, self.labels)

    def predict(self, rows: Rows) -> list[Any]:
        """The likeliest label of each row."""
        return self.predict_proba(rows).idxmax(axis="columns").tolist()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `PromptClassifier.load` and `coregate predict` read."""

        def write_weights(weights: Path) -> None:
            save_file(self._arrays, weights / "regression.safetensors")
            (weights / "terms.json").write_text(json.dumps(self._terms), encoding="utf-8")

        names = ("kind", "text_columns", "label_column", "labels", "encoder_name")
        settings = {name: getattr(self, name) for name in names}
        path = Path(folder).expanduser()
        saved.write(path, write_weights, settings=settings, backbone=None, history=[])

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read what `save` wrote."""
        path = find(folder)
        manifest = saved.read(path)
        settings, weights = manifest.settings, path / manifest.weights
        try:
            self = cls(settings["kind"], settings["text_columns"], settings["label_column"], device)
            self.labels = settings["labels"]
            known = [*ENCODERS.values(), MULTILINGUAL]
            self.encoder_name = settings["encoder_name"] and one_of(
                "encoder", settings["encoder_name"], known
            )
            self._arrays = load_file(weights / "regression.safetensors")
            self._terms = json.loads((weights / "terms.json").read_text(encoding="utf-8"))
        except (ValueError, LookupError, TypeError, OSError) as error:
            raise saved.damaged(path, repr(error)) from error
        return self

    def _common_terms(self, rows: Sequence[Any]) -> list[str]:
        """The terms that enough different rows hold, the commonest first."""
        distinct = set(zip(*(texts(rows, column) for column in self.text_columns), strict=True))
        in_rows = Counter(term for row in distinct for term in set().union(*map(_terms, row)))
        common = {term for term, count in in_rows.items() if count >= FEWEST_ROWS} | {*_terms("")}
        return sorted(common, key=lambda term: (-in_rows[term], term))

    def _features(self, rows: Sequence[Any]) -> Any:
        vectors = [sparse.csr_array(self._vectors(texts(rows, c))) for c in self.text_columns]
        if self.kind == "majority class":
            return vectors[0]
        if len(vectors) == 2:
            first, second = vectors
            vectors = [abs(first - second), first * second, first, second]
        return sparse.hstack(vectors, format="csr")

    def _vectors(self, column: list[str]) -> Any:
        if self.kind == "TF-IDF":
            vectorizer = tf_idf(_terms, self._terms)
            vectorizer.idf_ = self._arrays["idf"]
            return vectorizer.transform(column)
        name = self.encoder_name
        if name is None:
            return np.zeros((len(column), 1))
        new = [text for text in dict.fromkeys(column) if (name, text) not in self._embedded]
        if new:
            vectors = _embed_whole(_encoder(name, self.device), new)
            self._embedded.update(zip(((name, text) for text in new), vectors, strict=True))
        return np.stack([self._embedded[name, text] for text in column])


def _embed_whole(encoder: Any, column: list[str]) -> list[np.ndarray]:
    """Each text's unit vector. One that the encoder would cut gets the mean of its parts'."""
    room = encoder.max_seq_length - 2  # its start and end tokens take the rest
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    parts = []
    for text, tokens in zip(
        column, encoder.tokenizer(column, **options).offset_mapping, strict=True
    ):
        cuts = [start for start, _ in tokens[room::room]]
        parts.append([text[start:end] for start, end in pairwise([0, *cuts, len(text)])])
    every_part = [part for own in parts for part in own]
    vectors = encoder.encode(every_part, normalize_embeddings=True, show_progress_bar=False)
    means = (own.mean(0) for own in np.split(vectors, np.cumsum([len(x) for x in parts])[:-1]))
    return [mean / np.linalg.norm(mean) for mean in means]


def _terms(text: str) -> list[str]:
    """Words and pairs of words, as digests."""
    terms = ["any text", *words_and_pairs(text)]  # so that there is always one
    return [blake2b(term.encode(), digest_size=8).hexdigest() for term in terms]
