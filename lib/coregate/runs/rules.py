"""Simple rules that use no language model. A model that cannot beat them has not learned its task.

The majority class is one too, but it follows from a record's labels and so needs no record.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from coregate.data.catalog import base_name
from coregate.data.tasks import Task
from coregate.runs.jobs import Measurement, Run
from coregate.runs.record import Record
from coregate.utils.regression import logistic_regression, tf_idf, words_and_pairs


class SimpleRules(Measurement):
    """Each rule's predictions for a run's test rows, after fitting on its training rows."""

    @classmethod
    def beside(cls, run: Run) -> Self:
        """The rules on the very rows that `run` has."""
        rows: dict[str, Any] = {"split": run.split, "draw": run.draw, "holdout": run.holdout}
        return cls(run.task, "simple-rules", predictions, {"holdout": run.holdout}, **rows)


def with_rules(run: Record, rules: Record | None) -> Record:
    """`run` with the rules' predictions in `probes["rules"]`, if they were made on its rows."""
    if rules is None or rules.data["fingerprint"] != run.data["fingerprint"]:
        return run
    return replace(run, probes=run.probes | {"rules": rules.metrics})


def predictions(task: Task, **_: int) -> dict[str, list[int]]:
    """By rule, a class index for each test row."""
    by_rule = {"TF-IDF": _tf_idf(task, task.fields)}
    name = base_name(task.name)
    if name == "qnli" or "hypothesis" in task.fields:  # inference, where one text gives much away
        hypothesis = "sentence" if name == "qnli" else "hypothesis"
        by_rule["hypothesis alone"] = _tf_idf(task, [hypothesis])
    if name == "cb":  # contradiction if the premise is a dialogue, and else entailment
        by_rule["dialogue rule"] = [
            int(bool(re.search(r"\b[AB]:", premise))) for premise in task.validation["premise"]
        ]
    return by_rule


def _tf_idf(task: Task, fields: Sequence[str]) -> list[int]:
    """Logistic regression on the TF-IDF weights of each field's words and pairs of words."""
    from sklearn.dummy import DummyClassifier  # slow to import, and not needed to read records
    from sklearn.pipeline import make_pipeline

    def terms(row: dict[str, Any]) -> list[str]:
        by_field = [f"{field} {term}" for field in fields for term in words_and_pairs(row[field])]
        return ["any row", *by_field]  # so that the vocabulary is never empty

    labels = list(task.train["label"])
    classifier = logistic_regression() if len(set(labels)) > 1 else DummyClassifier()
    pipeline = make_pipeline(tf_idf(terms), classifier)
    return pipeline.fit(task.train.to_list(), labels).predict(task.validation.to_list()).tolist()
