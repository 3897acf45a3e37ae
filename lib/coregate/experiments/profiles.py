"""The three scales at which a CoRe notebook runs. They differ in settings alone."""

from dataclasses import dataclass
from typing import Any

from coregate.checks import one_of
from coregate.data.catalog import BENCHMARKS, SAMPLES
from coregate.data.tasks import base_name
from coregate.data.template import placeholder_for
from coregate.report import published
from coregate.settings import DEFAULT_RATES, Settings

# The CoRe paper's models, with the names that they have in its printed tables.
PAPER_MODELS = {"openai-community/gpt2-xl": "gpt2-xl", "EleutherAI/gpt-j-6b": "gpt-j"}
PROMPT_NAMES = {"p-tuning": "P-tuning", "softprompt": "Softprompt", "prefix": "Prefix"}


@dataclass(frozen=True)
class Profile:
    """One scale: its models and its number of seeds."""

    models: tuple[str, ...]
    seeds: int
    note: str
    similarity_model: str = Settings.similarity_model
    rotary_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        rotary_model="EleutherAI/gpt-j-6b",
    ),
}

# Label words by label id. The paper gives none; these are our choice.
_NO_YES = ("no", "yes")
_LABEL_WORDS = {
    "cb": ("yes", "no", "maybe"),
    "rte": ("yes", "no"),
    "wsc": _NO_YES,
    "wic": _NO_YES,
    "copa": ("first", "second"),
    "boolq": _NO_YES,
    "multirc": _NO_YES,
    "sst2": ("negative", "positive"),
    "ag_news": ("world", "sports", "business", "technology"),
    "snli": ("yes", "maybe", "no"),
    "sample-nli": ("yes", "no", "maybe"),
    "sample-paraphrase": _NO_YES,
}

# CoRe Appendix B. BoolQ and MultiRC take as many steps as RTE: 20 epochs of 78 batches.
_PAPER_EPOCHS = {"cb": 30, "wsc": 30, "copa": 30, "rte": 20, "wic": 20}
_PAPER_STEPS = 20 * 78

# Chosen on rows held out of CB's training set; docs/profiles.md lists the pilots.
_CPU_RATES = {"p-tuning": 1.6e-3, "softprompt": 2e-2, "prefix": 2e-4}
_CPU_BATCH_SIZE = 8
_CPU_CB_EPOCHS = 3
_CPU_STEPS = 200  # on the other tasks, where it has not been piloted


def core_settings(
    profile: str, model: str, task: str, prompt: str, sequence_size: int = 1, **overrides: Any
) -> Settings:
    """The settings of one CoRe run. `overrides` are further fields of `Settings`, such as `seed`.

    The layout is the paper's (Section 4): a soft vector before each field and before the answer,
    or a prefix before the example.
    """
    one_of("profile", profile, PROFILES)
    one_of("prompt", prompt, DEFAULT_RATES)
    task = one_of("CoRe task", base_name(task), _LABEL_WORDS)
    fields = map(placeholder_for, SAMPLES[task][0] if task in SAMPLES else BENCHMARKS[task].fields)
    if prompt == "prefix":
        template = " ".join(fields) + "{answer}"
    else:
        template = "".join(f"{{soft}} {field}" for field in fields) + "{soft}{answer}"

    values: dict[str, Any] = {"max_length": 512} if task == "multirc" else {}
    values |= _schedule(profile, model, task, prompt, sequence_size)
    if overrides.keys() & {"epochs", "steps"}:
        values |= {"epochs": None, "steps": None}
    if overrides.get("sampling", "standard") != "standard":
        values["similarity_model"] = PROFILES[profile].similarity_model
    words = dict(enumerate(_LABEL_WORDS[task]))
    return Settings(
        model, template, words, prompt=prompt, sequence_size=sequence_size, **values | overrides
    )


def seed_count(profile: str, model: str, task: str) -> int:
    """How many seeds a profile runs. The paper has fewer for GPT-J and MultiRC (Section 4)."""
    if profile != "paper":
        return PROFILES[profile].seeds
    usual, on_multirc = (5, 3) if PAPER_MODELS.get(model) == "gpt-j" else (10, 5)
    return on_multirc if base_name(task) == "multirc" else usual


def paper_model(model: str) -> str:
    """The paper's model that ours is set beside: itself, or else the smaller of the two."""
    return PAPER_MODELS.get(model, "gpt2-xl")


def _schedule(profile: str, model: str, task: str, prompt: str, size: int) -> dict[str, Any]:
    if profile == "quick":
        return {"steps": 3, "batch_size": 8, "learning_rate": DEFAULT_RATES[prompt]}
    if profile == "cpu":
        length = {"epochs": _CPU_CB_EPOCHS} if task == "cb" else {"steps": _CPU_STEPS}
        return length | {"batch_size": _CPU_BATCH_SIZE, "learning_rate": _CPU_RATES[prompt]}
    rates = published("core_table6").set_index(["model", "method", "variant"])["value"]
    rate = rates[paper_model(model), prompt, "baseline" if size == 1 else "core"]
    length = {"epochs": _PAPER_EPOCHS[task]} if task in _PAPER_EPOCHS else {"steps": _PAPER_STEPS}
    return length | {"learning_rate": float(rate)}
