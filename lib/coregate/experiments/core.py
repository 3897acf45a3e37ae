"""The settings of CoRe's runs at each of the three scales, which differ in settings alone."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from coregate import registry
from coregate.data.catalog import BENCHMARKS
from coregate.data.tasks import Task, built_in_name
from coregate.data.tokens import suited_to
from coregate.models.template import placeholder_for
from coregate.report.tables import PROMPT_NAMES, published
from coregate.runs import Draw, Osgr, Run
from coregate.settings import Settings
from coregate.utils.checks import one_of

# The CoRe paper's models, with the names that they have in its printed tables.
PAPER_MODELS = {"openai-community/gpt2-xl": "gpt2-xl", "EleutherAI/gpt-j-6b": "gpt-j"}
AG_NEWS = "ag_news@10429"  # the part that "cpu" draws from


@dataclass(frozen=True)
class Profile:
    """One scale: its models and its number of seeds."""

    models: tuple[str, ...]
    seeds: int
    note: str
    similarity_model: str = Settings.similarity_model


PROFILES = {
    "quick": Profile(
        ("distilbert/distilgpt2",),
        seeds=2,
        note="A few steps on a bundled sample. It shows that the code runs; the scores mean "
        "nothing more.",
    ),
    "cpu": Profile(
        ("openai-community/gpt2",),
        seeds=3,
        note="The real benchmarks, with a smaller model and a shorter schedule than the paper's.",
    ),
    "paper": Profile(
        tuple(PAPER_MODELS),
        seeds=10,
        note="The published models and settings, for GPUs.",
        similarity_model="sentence-transformers/stsb-roberta-large",
    ),
}

# Their tokenizers add no start token, and have one token for each built-in label word.
_PLAIN_TOKENIZERS = {
    *(model for profile in PROFILES.values() for model in profile.models),
    *("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
# A small model learns inference only when it is asked in words.
_ASKED = "{soft} {premise} Does this mean that{soft} {hypothesis}?{soft} Answer:{answer}"

# CoRe Appendix B. BoolQ and MultiRC take as many steps as RTE: 20 epochs of 78 batches.
_PAPER_EPOCHS = {"cb": 30, "wsc": 30, "copa": 30, "rte": 20, "wic": 20}
_PAPER_STEPS = 20 * 78

# Chosen on rows held out of CB's training set; docs/study.md lists the pilots.
_CPU_RATES = {"p-tuning": 1.6e-3, "softprompt": 2e-2, "prefix": 2e-4}
_CPU_BATCH_SIZE = 8
_CPU_CB_EPOCHS = 3
_CPU_STEPS = 200  # on the other tasks, where it has not been piloted


@dataclass(frozen=True)
class Drawn:
    """A task on which each seed draws its own training rows, and `cpu`'s schedule for it."""

    train_rows: int
    test_rows: int | None
    epochs: int
    batch_size: int
    max_length: int = Settings.max_length
    rate: float = 2e-4  # of P-tuning


# The tasks that the paper's introduction names and its tables lack. docs/study.md has the pilots.
DRAWN = {
    "sst2": Drawn(256, None, epochs=10, batch_size=16),
    "ag_news": Drawn(64, 1000, epochs=20, batch_size=8, max_length=44),
    "snli-binary": Drawn(128, 1000, epochs=20, batch_size=8, rate=8e-4),
    "snli": Drawn(3000, 1000, epochs=1, batch_size=8),
}
_DRAWN_RATES = {"softprompt": 5e-2, "prefix": 2e-4}
_DRAWN_SEEDS = 12
_QUICK_TEST_ROWS = 32

# The steps whose OSGR is measured, and a schedule that reaches past them.
OSGR_WINDOWS = {"quick": Osgr(2, after_epochs=1), "cpu": Osgr(16), "paper": Osgr(100)}
_OSGR_TEST_ROWS = 100  # of a drawn task, since they are scored again at every measured step


def core_settings(
    profile: str,
    model: str,
    task: str | Task,
    prompt: str,
    sequence_size: int = 1,
    **overrides: Any,
) -> Settings:
    """The settings of one CoRe run. `overrides` are further fields of `Settings`, such as `seed`.

    The layout is the paper's (Section 4): a soft vector before each field and before the answer,
    or a prefix before the example. A `Task` of your own has its labels as its label words.
    """
    one_of("profile", profile, PROFILES)
    is_ours = prompt in PROMPT_NAMES  # and then torch need not be loaded to ask
    fills = "prefix" if prompt == "prefix" else "slots"
    fills = fills if is_ours else getattr(registry.lookup("prompt", prompt), "fills", "slots")
    if fills not in ("slots", "prefix"):
        raise ValueError(f"CoRe trains soft slots or a prefix, and {prompt!r} has neither.")
    name = built_in_name(task)
    about: Any = BENCHMARKS[name] if name else task
    words = about.words if name else about.labels
    if not words:
        raise ValueError(f"{name or about.name} has no classes. For generation, use CoReTrainer.")
    texts = [placeholder_for(field) for field in about.fields]
    template = "".join(f"{{soft}} {text}" for text in texts) + "{soft}{answer}"
    template = _ASKED if name == "snli-binary" else template
    if fills == "prefix":
        template = template.replace("{soft}", "").lstrip()

    values: dict[str, Any] = {"template": template, "label_words": dict(enumerate(words))}
    values |= {"max_length": 512} if name == "multirc" else {}
    values |= _schedule(profile, model, name, prompt, sequence_size)
    if overrides.keys() & {"epochs", "steps"}:
        values |= {"epochs": None, "steps": None}
    if overrides.get("sampling", "standard") != "standard":
        values["similarity_model"] = PROFILES[profile].similarity_model
    if not name or str(model) not in _PLAIN_TOKENIZERS or "label_words" in overrides:
        asked = Settings(
            model, **{key: (values | overrides)[key] for key in ("template", "label_words")}
        )
        with suppress(ValueError):  # its records can be read even if the model is out of reach
            values |= suited_to(_tokenizer(asked.model), asked.template, asked.label_words)
    return Settings(model, prompt=prompt, sequence_size=sequence_size, **values | overrides)


def core_run(profile: str, model: str, task: str | Task, prompt: str, **changes: Any) -> Run:
    """One run at `core_settings`. On a task in DRAWN, its seed also draws its training rows."""
    settings, draw = core_settings(profile, model, task, prompt, **changes), None
    if drawn := DRAWN.get(built_in_name(task)):
        task = AG_NEWS if task == "ag_news" and profile != "paper" else task
        draw = Draw(settings.seed, drawn.train_rows, drawn.test_rows if profile == "cpu" else None)
        if profile == "quick":
            draw = replace(draw, train_rows=24, test_rows=_QUICK_TEST_ROWS)
    return Run(task, settings, draw=draw)


def with_osgr(run: Run, profile: str, window: Osgr | None = None, *, lengthen: bool = True) -> Run:
    """`run`, measuring its OSGR. With `lengthen`, its schedule is set to reach past the window."""
    lengths = {"quick": {"steps": 14, "epochs": None}, "cpu": {"epochs": 4, "steps": None}}
    changes: dict[str, Any] = lengths.get(profile, {}) if lengthen else {}
    draw = run.draw
    if draw and profile == "cpu":
        draw = replace(draw, test_rows=_OSGR_TEST_ROWS)
        if lengthen:  # on few rows, the measured steps take more than the last epoch
            usual, per_epoch = OSGR_WINDOWS[profile], run.settings.steps_per_epoch(draw.train_rows)
            changes["epochs"] = usual.after_epochs + math.ceil(usual.steps / per_epoch)
    settings = replace(run.settings, **changes)
    return replace(run, settings=settings, draw=draw, osgr=window or OSGR_WINDOWS[profile])


def pilot_of(run: Run, profile: str) -> Run:
    """`run`, scored on rows held out of training. It takes a seed of its own, so that a lucky start
    cannot flatter both the choice and the run that is chosen."""
    seed = 100 + run.settings.seed
    held_out = 24 if profile == "quick" else 400 if run.draw else 50
    draw = run.draw and replace(run.draw, seed=seed, test_rows=None)
    return replace(run, holdout=held_out, draw=draw, settings=replace(run.settings, seed=seed))


def seed_count(profile: str, model: str, task: str | Task) -> int:
    """How many seeds a profile runs. The paper has fewer for GPT-J and MultiRC (Section 4)."""
    name = built_in_name(task)
    if profile != "paper":
        return _DRAWN_SEEDS if profile == "cpu" and name in DRAWN else PROFILES[profile].seeds
    usual, on_multirc = (5, 3) if PAPER_MODELS.get(model) == "gpt-j" else (10, 5)
    return on_multirc if name == "multirc" else usual


def paper_model(model: str) -> str:
    """The paper's model that ours is set beside: itself, or else the smaller of the two."""
    return PAPER_MODELS.get(model, "gpt2-xl")


@cache
def _tokenizer(model: str) -> Any:
    from coregate.engine.loading import inspect_model  # it loads torch

    return inspect_model(model)[1]


@cache
def _paper_rate(model: str, prompt: str, size: int) -> float | None:
    rates = published("core_table6").set_index(["model", "method", "variant"])["value"]
    return rates.get((paper_model(model), prompt, "baseline" if size == 1 else "core"))


def _schedule(profile: str, model: str, task: str, prompt: str, size: int) -> dict[str, Any]:
    """A user's prompt is in none of the tables of rates, and so takes its own default."""
    if profile == "quick":
        return {"steps": 3, "batch_size": 8, "learning_rate": _paper_rate("", prompt, 1)}
    if profile == "cpu" and (drawn := DRAWN.get(task)):
        sizes = {name: getattr(drawn, name) for name in ("epochs", "batch_size", "max_length")}
        rate = drawn.rate if prompt == "p-tuning" else _DRAWN_RATES.get(prompt)
        return sizes | {"learning_rate": rate, "precision": "fp32"}
    if profile == "cpu":
        length = {"epochs": _CPU_CB_EPOCHS} if task == "cb" else {"steps": _CPU_STEPS}
        return length | {"batch_size": _CPU_BATCH_SIZE, "learning_rate": _CPU_RATES.get(prompt)}
    rate = _paper_rate(model, prompt, size)
    epochs = _PAPER_EPOCHS.get(task, 30 * (task in DRAWN))
    return ({"epochs": epochs} if epochs else {"steps": _PAPER_STEPS}) | {"learning_rate": rate}
