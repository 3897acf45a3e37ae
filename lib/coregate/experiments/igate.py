"""The settings of IGATE and its baselines at each of the three scales.

docs/igate.md gives the source of every template, label word and rate.
"""

import re
from dataclasses import dataclass
from typing import Any

from coregate.checks import one_of, whole_number
from coregate.data.catalog import BENCHMARKS, SAMPLES
from coregate.data.fewshot import SPLIT_SEEDS, Split
from coregate.data.tasks import Task, base_name, task_name
from coregate.data.template import placeholder_for
from coregate.experiments.profiles import PROFILES, Profile
from coregate.runs import Run
from coregate.settings import IGATE_RATE, MASKED_DEFAULTS, Settings

PAPER_MODEL = "FacebookAI/roberta-large"
METHODS = ("lm-bff", "p-tuning", "dart")


@dataclass(frozen=True)
class FewShotProfile(Profile):
    """One scale. Its `seeds` are the repeats on each split."""

    splits: tuple[int, ...] = SPLIT_SEEDS
    shots: int = 16
    test_rows: int | None = None

    def split(self, seed: int) -> Split:
        """This scale's split for one seed."""
        return Split(seed, self.shots, self.test_rows)


IGATE_PROFILES = {
    "quick": FewShotProfile(
        ("distilbert/distilroberta-base",),
        seeds=1,
        note=PROFILES["quick"].note,
        splits=SPLIT_SEEDS[:1],
        shots=4,
        test_rows=16,
    ),
    "cpu": FewShotProfile(
        (PAPER_MODEL,),
        seeds=1,
        note="The paper's model, with fewer steps and at most 1,000 test rows.",
        splits=SPLIT_SEEDS[:1],
        test_rows=1000,
    ),
    "paper": FewShotProfile((PAPER_MODEL,), seeds=3, note=PROFILES["paper"].note),
}


@dataclass(frozen=True)
class Cloze:
    """One task's templates and label words. A and B are its two texts, and S the soft slots."""

    soft: str
    slots: int
    soft_words: tuple[str, ...]  # by label id
    manual: str
    manual_words: tuple[str, ...]
    metric: str
    dart: str = "{A}{sep} ?{answer} , {B}"


_MATCHING = ("{A}{answer}, {B_lowered}", ("No", "Yes"), "f1")
_INFERENCE = "{A_shortened}?{answer}, {B_lowered}"
_NLI = " {A}{answer}{S} {B}"

# fmt: off
CLOZES = {
    "mrpc": Cloze(" {A} .{answer}{S} {B}", 6, ("Thus", "At"), *_MATCHING),
    "qqp": Cloze(" {A} ?{answer}{S} {B}", 3, ("No", "Yes"), *_MATCHING),
    "rte": Cloze(_NLI, 3, ("Yes", "No"), _INFERENCE, ("Yes", "No"), "accuracy"),
    "snli": Cloze(_NLI, 3, ("YES", "This", "But"), _INFERENCE, ("Yes", "Maybe", "No"), "accuracy"),
    "qnli": Cloze(
        " {A}{soft}{answer}{soft} but {B}{soft}", 3, ("Recently", "Fortunately"),
        _INFERENCE, ("Yes", "No"), "accuracy"),
    "sample-paraphrase": Cloze(" {A} .{answer}{S} {B}", 6, ("Thus", "At"), *_MATCHING),
    "sample-nli": Cloze(
        _NLI, 3, ("YES", "But", "This"), _INFERENCE, ("Yes", "No", "Maybe"), "accuracy"),
}
# fmt: on


def cloze(task: str | Task) -> Cloze:
    """The templates, label words and metric of `task`.

    A `Task` of your own, with one text or two, has its labels as its label words.
    """
    if isinstance(task, str):
        return CLOZES[one_of("IGATE task", base_name(task), CLOZES)]
    name, words = task.name.partition("@")[0], tuple(task.labels)
    if name in CLOZES and _fields(name) == task.fields:
        return CLOZES[name]
    if len(task.fields) > 2:
        raise ValueError(f"IGATE's templates hold one text or two, and {name} has {task.fields}.")
    if len(task.fields) == 2:
        return Cloze(_NLI, 3, words, _MATCHING[0], words, "accuracy")
    plain = "{A} It was{answer}."
    return Cloze(" {A}{S}{answer} .", 3, words, plain, words, "accuracy", dart=plain)


def with_fields(pattern: str, task: str | Task) -> str:
    """A template for `task` from one that calls its texts A and B, as in "{A_shortened}"."""
    fields = dict(zip("AB", _fields(task), strict=False))

    def placeholder(match: re.Match[str]) -> str:
        letter, variant = match.groups("")
        return placeholder_for(fields[letter] + variant) if letter in fields else match.group()

    return re.sub(r"\{([AB])(_shortened|_lowered)?\}", placeholder, pattern)


def _fields(task: str | Task) -> tuple[str, ...]:
    if isinstance(task, Task):
        return task.fields
    name = base_name(task)
    return SAMPLES[name][0] if name in SAMPLES else BENCHMARKS[name].fields


def igate_settings(
    profile: str,
    model: str,
    task: str | Task,
    method: str,
    *,
    prompt_length: int | None = None,
    **overrides: Any,
) -> Settings:
    """The settings of one run of `method`: "lm-bff", "p-tuning" or "dart".

    `overrides` are further fields of `Settings`. IGATE is "p-tuning" with gate="trained". A
    `template` among them may call the texts A and B.
    """
    one_of("profile", profile, IGATE_PROFILES)
    one_of("method", method, METHODS)
    found, name = cloze(task), task_name(task).partition("@")[0]
    if prompt_length is not None and (method != "p-tuning" or "{S}" not in found.soft):
        raise ValueError(f"{method}'s template on {name} has no prompt length to vary.")

    values: dict[str, Any] = {"train_backbone": True, **MASKED_DEFAULTS}
    if name == "rte" or (name == "snli" and method == "lm-bff"):
        values["max_length"] = 256
    if method == "p-tuning":
        slots = found.slots if prompt_length is None else prompt_length
        soft = "{soft}" * whole_number("prompt_length", slots)
        template, words = found.soft.replace("{S}", soft), found.soft_words
    else:
        template, words = found.dart if method == "dart" else found.manual, found.manual_words
        values |= {"prompt": "dart" if method == "dart" else "none", "dev_metric": found.metric}
    values |= {"template": template, "label_words": dict(enumerate(words))}
    values |= _schedule(profile, name, method)
    if overrides.keys() & {"epochs", "steps"}:
        values |= {"epochs": None, "steps": None}
    values |= overrides
    if method == "p-tuning" and values.get("learning_rate") == IGATE_RATE:
        del values["learning_rate"]  # the default by its name, so that grids share that run
    values["template"] = with_fields(values["template"], task)
    return Settings(model, **values)


def igate_run(
    profile: str,
    model: str,
    task: str | Task,
    method: str,
    split: Split,
    repeat: int = 0,
    **changes: Any,
) -> Run:
    """One run at `igate_settings`. Its seed is 1000 times its split's plus its repeat: were the
    splits to share their initial weights, an interval over them would miss that variation."""
    seed = 1000 * split.seed + repeat
    return Run(
        task, igate_settings(profile, model, task, method, seed=seed, **changes), split=split
    )


def has_published_schedule(settings: Settings, task: str) -> bool:
    """Whether P-tuning or IGATE had the paper's model, number of steps, batch and rates."""
    if settings.model != PAPER_MODEL or settings.prompt != "p-tuning" or task not in CLOZES:
        return False
    theirs = igate_settings("paper", PAPER_MODEL, task, "p-tuning")
    same = ("template", "steps", "eval_every", "batch_size", "peak_rate", "backbone_learning_rate")
    return all(getattr(settings, name) == getattr(theirs, name) for name in same)


def _schedule(profile: str, task: str, method: str) -> dict[str, Any]:
    if profile == "quick":
        return {"steps": 2, "batch_size": 4}
    if profile == "cpu":
        return {"steps": 60, "eval_every": 20}
    if method == "dart":
        return {"epochs": 20}
    if method == "lm-bff":
        return {"steps": 1000, "eval_every": 100}
    steps = 200 if task == "qqp" else 1000
    return {"steps": steps, "eval_every": steps // 10, "patience": 10}
