"""The settings of IGATE and its baselines at each of the three scales.

docs/methods.md gives the source of every template, label word and rate.
"""

import re
from dataclasses import dataclass
from typing import Any

from coregate.classifier.settings import IGATE_RATE, MASKED_DEFAULTS, Settings, layered
from coregate.classifier.template import placeholder_for
from coregate.data.catalog import BENCHMARKS
from coregate.data.splits import Split
from coregate.data.tasks import Task, built_in_name
from coregate.experiments.core import PROFILES
from coregate.runs import Run
from coregate.utils.checks import one_of, whole_number

PAPER_MODEL = "FacebookAI/roberta-large"
METHODS = ("lm-bff", "p-tuning", "dart")
# By profile: the model, the shots of each class, the most test rows, and the repeats on a split.
SCALES = {
    "quick": ("distilbert/distilroberta-base", 4, 16, 1),
    "cpu": (PAPER_MODEL, 16, 1000, 1),
    "paper": (PAPER_MODEL, 16, None, 3),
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
    name = built_in_name(task)
    if isinstance(task, str) or name in CLOZES:
        return CLOZES[one_of("IGATE task", name, CLOZES)]
    name, words = task.name, tuple(task.labels)
    if len(task.fields) > 2:
        raise ValueError(f"IGATE's templates hold one text or two, and {name} has {task.fields}.")
    if len(task.fields) == 2:
        return Cloze(_NLI, 3, words, _MATCHING[0], words, "accuracy")
    plain = "{A} It was{answer}."
    return Cloze(" {A}{S}{answer} .", 3, words, plain, words, "accuracy", dart=plain)


def with_fields(pattern: str, task: str | Task) -> str:
    """A template for `task` from one that calls its texts A and B, as in "{A_shortened}"."""
    about: Any = task if isinstance(task, Task) else BENCHMARKS[built_in_name(task)]
    fields = dict(zip("AB", about.fields, strict=False))

    def placeholder(match: re.Match[str]) -> str:
        letter, variant = match.groups("")
        return placeholder_for(fields[letter] + variant) if letter in fields else match.group()

    return re.sub(r"\{([AB])(_shortened|_lowered)?\}", placeholder, pattern)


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
    one_of("profile", profile, PROFILES)
    one_of("method", method, METHODS)
    wording, name = cloze(task), built_in_name(task)
    if prompt_length is not None and (method != "p-tuning" or "{S}" not in wording.soft):
        raise ValueError(f"{method}'s template on {name} has no prompt length to vary.")

    values: dict[str, Any] = {"train_backbone": True, **MASKED_DEFAULTS}
    if name == "rte" or (name == "snli" and method == "lm-bff"):
        values["max_length"] = 256
    if method == "p-tuning":
        slots = wording.slots if prompt_length is None else prompt_length
        soft = "{soft}" * whole_number("prompt_length", slots)
        template, words = wording.soft.replace("{S}", soft), wording.soft_words
    else:
        template, words = wording.dart if method == "dart" else wording.manual, wording.manual_words
        values |= {"prompt": "dart" if method == "dart" else "none", "dev_metric": wording.metric}
    values |= {"template": template, "label_words": dict(enumerate(words))}
    values |= _schedule(profile, name, method)
    values = layered(values, overrides)
    if method == "p-tuning" and values.get("learning_rate") == IGATE_RATE:
        del values["learning_rate"]  # the default by its name, so that grids share that run
    values["template"] = with_fields(values["template"], task)
    return Settings(model, **values)


def igate_run(
    profile: str,
    model: str,
    task: str | Task,
    method: str,
    split: Split | int,
    repeat: int = 0,
    **changes: Any,
) -> Run:
    """One run at `igate_settings`. Its seed is 1000 times its split's plus its repeat: were the
    splits to share their initial weights, an interval over them would miss that variation."""
    _, shots, test_rows, _ = SCALES[profile]
    split = split if isinstance(split, Split) else Split(split, shots, test_rows)
    seed = 1000 * split.seed + repeat
    settings = igate_settings(profile, model, task, method, seed=seed, **changes)
    return Run(task, settings, split=split)


def has_published_schedule(settings: Settings, task: str) -> bool:
    """Whether P-tuning or IGATE had the paper's model, number of steps, batch and rates."""
    if settings.model != PAPER_MODEL or settings.prompt != "p-tuning" or task not in CLOZES:
        return False
    theirs = igate_settings("paper", PAPER_MODEL, task, "p-tuning")
    same = ["template", "steps", "eval_every", "batch_size", "train_backbone"]
    same += ["learning_rate", "backbone_learning_rate"]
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
