"""A template and label words for someone's columns and labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from coregate.classifier.engine.loading import inspect_model
from coregate.classifier.prompt_classifier import PromptClassifier
from coregate.classifier.registry import lookup
from coregate.classifier.template import core_template, placeholder_for
from coregate.classifier.tokens import PieceTokenizer
from coregate.models.prompts import is_masked
from coregate.own_data.columns import Labelled
from coregate.utils.checks import normalized, words_of

_NO_YES = [("0", "1"), ("-1", "1"), ("false", "true"), ("n", "y")]


def propose_template(columns: Sequence[str], model: str, prompt: str = "p-tuning") -> str:
    """CoRe's layout for a causal model, and IGATE's for a masked one. A prompt that fills no soft
    slots gets a few plain words in their place."""
    columns = list(map(str, columns))
    braced = [column for column in columns if re.search("[{}]", column)]
    if braced:
        raise ValueError(f"A template cannot name the column {braced[0]!r}; remove its braces.")
    first, *others = (f" {placeholder_for(column)}" for column in columns)
    has_slots = getattr(lookup("prompt", prompt), "fills", "slots") == "slots"
    config, _ = inspect_model(model)
    if not is_masked(config):
        if not has_slots:
            return "\n".join([first, *others, "Answer:{answer}"])
        return core_template(columns)
    slots = "{soft}" * 3 * has_slots
    if others:
        return first + " ?{answer}" + (slots or " ,") + "{sep}".join(others)
    return first + (slots or " It was") + "{answer} ."


def propose_label_words(labels: Sequence[str], model: str) -> dict[str, str]:
    """For each label, a word of one token: from its own name where it can, or else a letter.

    One token each lets any model score them, and gives no label a head start.
    """
    _, tokenizer = inspect_model(model)
    pieces = PieceTokenizer(tokenizer)
    words: dict[str, str] = {}
    taken = {tokenizer.unk_token_id}

    def give(label: str, candidates: Iterator[str]) -> None:
        for word in candidates:
            tokens = pieces.word(word)
            if len(tokens) == 1 and tokens[0] not in taken:
                words[label] = word
                taken.add(tokens[0])
                return

    if tuple(sorted(map(normalized, labels))) in _NO_YES:
        for label, word in zip(sorted(labels, key=normalized), ("no", "yes"), strict=True):
            give(label, iter([word, word.capitalize()]))
        if len(words) == 2:
            return {label: words[label] for label in labels}
        words, taken = {}, {tokenizer.unk_token_id}
    for label in sorted(labels, key=len):  # "entailment" chooses before "not_entailment"
        name = [label, *words_of(label.replace("_", " "))]
        give(label, (spelling for word in name for spelling in (word.lower(), word)))
    spare = iter([*ascii_uppercase, *map(str, range(200)), *ascii_lowercase])
    for label in labels:
        if label not in words:
            give(label, spare)
    if len(words) < len(labels):
        raise ValueError(f"{model!r} has too few words of one token to propose; give label_words.")
    return {label: words[label] for label in labels}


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
            return tuple(pieces.word(word))

        def usable(words: dict[str, str]) -> bool:
            distinct = len(set(map(tokens, words.values()))) == len(words)
            return distinct and all(map(pieces.is_one_token, words.values()))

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
    negative = data.negative_label
    if is_pair and negative:
        # The untrained model is too weak on pairs to overrule what the labels' names say.
        yield {label: "No" if label == negative else "Yes" for label in labels}
    elif is_pair and len(labels) <= 3:
        orders = list(permutations(["No", "Yes", "Maybe"][: len(labels)]))
    elif len(labels) <= 3:
        orders = list(permutations(["terrible", "great", "okay"][: len(labels)]))
    yield from (dict(zip(labels, words, strict=True)) for words in orders)
    yield propose_label_words(labels, model)
