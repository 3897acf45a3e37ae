"""A rough cost of a grid of runs, from their settings alone: no data and no weights are read."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from coregate.data.catalog import BENCHMARKS
from coregate.data.tasks import Task, base_name, load_task
from coregate.models.backbone import inspect_model
from coregate.models.losses import routes
from coregate.runs import Run

ASSUMED_FLOPS = 100e12  # sustained, on one data-centre GPU in bf16
TWO_CORE_FLOPS = 0.1e12  # about what the recorded runs sustained, in fp32

# Mean GPT-2 tokens in a training example, after trimming. A test holds them to the real data.
MEAN_TOKENS = {"cb": 81, "rte": 70, "wsc": 34, "wic": 23, "copa": 26, "boolq": 137, "multirc": 349}
MEAN_TOKENS |= {"sst2": 14, "ag_news": 54, "snli": 27}
# The same for RoBERTa in IGATE's templates, on the test rows.
MASKED_MEAN_TOKENS = {"mrpc": 60, "qqp": 33, "rte": 72, "snli": 30, "qnli": 53}
_SAMPLE_TOKENS = 20

# Layers and width, so that the paper's grid is priced before anything is downloaded.
_SHAPES = {
    "openai-community/gpt2": (12, 768),
    "openai-community/gpt2-xl": (48, 1600),
    "EleutherAI/gpt-j-6b": (28, 4096),
    "FacebookAI/roberta-large": (24, 1024),
}


class Cost(NamedTuple):
    """The tokens that a run reads, and the floating-point operations that this takes."""

    tokens: float
    operations: float


def cost_of(run: Run) -> Cost:
    """A weight costs two operations a token forward, two back, and two for its own gradient."""
    trained, scored = _tokens(run)
    per_weight = (6 if run.settings.train_backbone else 4) * trained + 2 * scored
    return Cost(trained + scored, _block_weights(run.settings.model) * per_weight)


def cost_estimate(runs: Sequence[Run]) -> str:
    """The run count, tokens and GPU hours of `runs`, as a sentence."""
    costs = list(map(cost_of, runs))
    tokens, operations = sum(c.tokens for c in costs), sum(c.operations for c in costs)
    return (
        f"{len(runs):,} runs to train, about {tokens / 1e6:,.0f} million tokens: roughly "
        f"{operations / ASSUMED_FLOPS / 3600:,.1f} GPU hours at an assumed "
        f"{ASSUMED_FLOPS / 1e12:.0f} TFLOP/s."
    )


def _tokens(run: Run) -> tuple[float, float]:
    """Tokens trained on and tokens scored."""
    name, settings = run.task_name.partition("@")[0], run.settings
    rows, test_rows, classes = _sizes(run.task)
    length = MEAN_TOKENS.get(name, _SAMPLE_TOKENS)
    if run.holdout:
        rows, test_rows = max(1, rows - run.holdout), run.holdout
    if run.draw:
        rows, test_rows = run.draw.train_rows, min(test_rows, run.draw.test_rows or test_rows)
        length = min(length, settings.max_length)
    if run.split:
        rows, length = run.split.shots * classes, MASKED_MEAN_TOKENS.get(name, length)
        test_rows = min(test_rows, run.split.test_rows or test_rows)
    steps, per_epoch = settings.steps_for(rows) * settings.trains, settings.steps_per_epoch(rows)
    batch = rows / per_epoch

    passes = len(routes(settings.objective, settings.sequence_size))
    if settings.prompt == "dart" and settings.fluency_weight and settings.fluency_masking:
        passes = 2
    probes = 0 if settings.gate in ("none", "constant") else 2
    scored: float = test_rows * (1 + probes)
    if run.split:
        scored += rows * -(-steps // (settings.eval_every or per_epoch))  # dev is as large as train
    if run.osgr:
        scored += run.osgr.steps * (test_rows + 2 * batch)
    return passes * steps * batch * length, scored * length


@cache
def _sizes(task: str | Task) -> tuple[int, int, int]:
    """Training rows, test rows and classes."""
    if isinstance(task, Task):
        return len(task.train), len(task.validation), len(task.labels)
    if (name := base_name(task)) not in BENCHMARKS:
        return _sizes(load_task(name))
    rows, test_rows = BENCHMARKS[name].rows
    return rows, test_rows, len(BENCHMARKS[name].labels)


@cache
def _block_weights(model: str) -> int:
    if model in _SHAPES:
        layers, width = _SHAPES[model]
    else:
        config, _ = inspect_model(model)
        layers, width = config.num_hidden_layers, config.hidden_size
    return 12 * layers * width**2
