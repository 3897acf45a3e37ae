"""The settings of CoRe's runs at each of the three scales, which differ in settings alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from coregate.classifier import registry
from coregate.classifier.settings import Settings, layered
from coregate.classifier.template import core_template
from coregate.classifier.tokens import suited_to
from coregate.data.catalog import BENCHMARKS
from coregate.data.tasks import Task, built_in_name
from coregate.report.tables import PROMPT_NAMES, published
from coregate.runs import Draw, Run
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


_QUICK = "A few steps on a bundled sample show that the code runs; the scores mean nothing more."
_CPU = "The real benchmarks, at the scale that two processor cores allow."
PROFILES = {
    "quick": Profile(("distilbert/distilgpt2",), 2, _QUICK),
    "cpu": Profile(("openai-community/gpt2",), 3, _CPU),
    "paper": Profile(tuple(PAPER_MODELS), 10, "The published models and settings, for GPUs."),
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
    fills = "prefix" if prompt == "prefix" else "slots"
    if prompt not in PROMPT_NAMES:  # for those, torch need not be loaded to ask
        fills = getattr(registry.lookup("prompt", prompt), "fills", "slots")
    if fills not in ("slots", "prefix"):
        raise ValueError(f"CoRe trains soft slots or a prefix, and {prompt!r} has neither.")
    name = built_in_name(task)
    about: Any = BENCHMARKS[name] if name else task
    words = about.words if name else about.labels
    if not words:
        raise ValueError(f"{name or about.name} has no classes. For generation, use CoReTrainer.")
    template = _ASKED if name == "snli-binary" else core_template(about.fields)
    if fills == "prefix":
        template = template.replace("{soft}", "").lstrip()

    values: dict[str, Any] = {"template": template, "label_words": dict(enumerate(words))}
    if name == "multirc":
        values["max_length"] = 512
    values |= _schedule(profile, model, name, prompt, sequence_size)
    if profile == "paper" and overrides.get("sampling", "standard") != "standard":
        values["similarity_model"] = "sentence-transformers/stsb-roberta-large"
    if not name or str(model) not in _PLAIN_TOKENIZERS or "label_words" in overrides:
        given = values | overrides
        asked = Settings(model, given["template"], given["label_words"])
        with suppress(ValueError):  # its records can be read even if the model is out of reach
            values |= suited_to(_tokenizer(asked.model), asked.template, asked.label_words)
    return Settings(model, prompt=prompt, sequence_size=sequence_size, **layered(values, overrides))


def core_run(profile: str, model: str, task: str | Task, prompt: str, **changes: Any) -> Run:
    """One run at `core_settings`. On a task in DRAWN, its seed also draws its training rows."""
    settings, draw = core_settings(profile, model, task, prompt, **changes), None
    drawn = DRAWN.get(built_in_name(task))
    if drawn:
        task = AG_NEWS if task == "ag_news" and profile != "paper" else task
        draw = Draw(settings.seed, drawn.train_rows, drawn.test_rows if profile == "cpu" else None)
        if profile == "quick":
            draw = replace(draw, train_rows=24, test_rows=32)
    return Run(task, settings, draw=draw)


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
    from coregate.classifier.engine.loading import inspect_model  # it loads torch

    return inspect_model(model)[1]


@cache
def _paper_rate(model: str, prompt: str, size: int) -> float | None:
    rates = published("core_table6").set_index(["model", "method", "variant"])["value"]
    return rates.get((paper_model(model), prompt, "baseline" if size == 1 else "core"))


def _schedule(profile: str, model: str, task: str, prompt: str, size: int) -> dict[str, Any]:
    """A user's prompt is in none of the tables of rates, and so takes its own default."""
    if profile == "quick":
        return {"steps": 3, "batch_size": 8, "learning_rate": _paper_rate("", prompt, 1)}
    drawn = DRAWN.get(task)
    if profile == "cpu" and drawn:
        sizes = {name: getattr(drawn, name) for name in ("epochs", "batch_size", "max_length")}
        rate = drawn.rate if prompt == "p-tuning" else _DRAWN_RATES.get(prompt)
        return sizes | {"learning_rate": rate, "precision": "fp32"}
    if profile == "cpu":
        length = {"epochs": 3} if task == "cb" else {"steps": 200}  # only CB's was piloted
        return length | {"batch_size": 8, "learning_rate": _CPU_RATES.get(prompt)}
    rate = _paper_rate(model, prompt, size)
    epochs = 30 if drawn else _PAPER_EPOCHS.get(task)
    return ({"epochs": epochs} if epochs else {"steps": _PAPER_STEPS}) | {"learning_rate": rate}
