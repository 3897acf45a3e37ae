"""The plain words in which a masked model is best asked about someone's labels."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from coregate.classifier import PromptClassifier
from coregate.data.template import placeholder_for
from coregate.data.tokens import PieceTokenizer
from coregate.models.backbone import inspect_model
from coregate.models.families import is_masked
from coregate.own_data.columns import Labelled
from coregate.own_data.proposal import propose_label_words, propose_template

_MOST_ROWS = 300  # more would seldom change the choice


class Wording(NamedTuple):
    """A template, and a word for each label."""

    template: str
    label_words: dict[str, str]


class Wordings:
    """A few templates and sets of label words, all scored once by the untrained model.

    A `template` or `label_words` that is given is the only one tried. `options` are further
    arguments of `PromptClassifier`.
    """

    def __init__(
        self,
        data: Labelled,
        model: str,
        template: str | None = None,
        label_words: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        config, tokenizer = inspect_model(model)
        pieces = PieceTokenizer(tokenizer)

        def tokens(word: str) -> tuple[int, ...]:
            return tuple(pieces.after("text", [f" {word}"])[0])

        def usable(words: dict[str, str]) -> bool:
            found = set(map(tokens, words.values()))
            whole = all(len(ids) == 1 and ids[0] != tokenizer.unk_token_id for ids in found)
            return whole and len(found) == len(words)

        templates = [template or propose_template(data.text_columns, model, "none")]
        if not template and is_masked(config) and len(data.text_columns) == 1:
            templates.append(f"Topic:{{answer}} . {placeholder_for(data.text_columns[0])}")
        sets = [dict(label_words)] if label_words else list(filter(usable, _word_sets(data, model)))
        self.candidates = [Wording(text, words) for text in templates for words in sets]
        self._truth = data.rows[data.label_column].map(data.labels.index)
        self._scores: list[pd.DataFrame] = []

        # One pass for each template scores the words of every set.
        every = {tokens(word): word for words in sets for word in words.values()}
        rows = data.rows.sample(min(len(data.rows), _MOST_ROWS), random_state=0)
        for text in templates if len(self.candidates) > 1 else ():
            reader = PromptClassifier(
                model,
                text,
                {word: word for word in every.values()},
                prompt="none",
                label_column=data.label_column,
                **options,
            )
            scores = reader.label_scores(rows)
            self._scores += [scores[[every[tokens(w[y])] for y in data.labels]] for w in sets]

    def best_on(self, rows: pd.DataFrame) -> Wording:
        """The candidate with the least log-loss on these rows, whose labels alone are looked at.

        Each word's mean score is taken off first, since training soon corrects such a bias.
        """

        def loss(scores: pd.DataFrame) -> float:
            own = scores[scores.index.isin(rows.index)]
            log_p = log_softmax((own - own.mean()).to_numpy(), axis=1)
            return -log_p[np.arange(len(own)), self._truth[own.index]].mean()

        return self.candidates[np.argmin(list(map(loss, self._scores))) if self._scores else 0]


def _word_sets(data: Labelled, model: str) -> Iterator[dict[str, str]]:
    """The labels' own names, and the usual words for sentiment, matching and inference."""
    labels, is_pair = data.labels, len(data.text_columns) > 1
    orders: Sequence[Sequence[str]] = ()
    if is_pair and (negative := data.negative_label):
        # The untrained model is too weak on pairs to overrule what the labels' names say.
        yield {label: "No" if label == negative else "Yes" for label in labels}
    elif is_pair and len(labels) <= 3:
        orders = list(permutations(["No", "Yes", "Maybe"][: len(labels)]))
    elif len(labels) <= 3:
        orders = list(permutations(["terrible", "great", "okay"][: len(labels)]))
    yield from (dict(zip(labels, words, strict=True)) for words in orders)
    yield propose_label_words(labels, model)
