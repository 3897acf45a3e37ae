"""A rough cost of a grid of runs, from their settings alone: no data and no weights are read."""

from collections.abc import Sequence

from coregate.data.catalog import BENCHMARKS
from coregate.data.tasks import base_name, load_task
from coregate.models.backbone import inspect_model
from coregate.runs import Run

ASSUMED_FLOPS = 100e12  # sustained, on one data-centre GPU in bf16

# Mean GPT-2 tokens in a training example, after trimming. A test holds them to the real data.
MEAN_TOKENS = {"cb": 81, "rte": 70, "wsc": 34, "wic": 23, "copa": 26, "boolq": 137, "multirc": 349}
# The same for RoBERTa in IGATE's templates, on the test rows.
MASKED_MEAN_TOKENS = {"mrpc": 60, "qqp": 33, "rte": 72, "snli": 30, "qnli": 53}
_SAMPLE_TOKENS = 20

# Layers and width, so that the paper's grid is priced before anything is downloaded.
_SHAPES = {
    "openai-community/gpt2-xl": (48, 1600),
    "EleutherAI/gpt-j-6b": (28, 4096),
    "FacebookAI/roberta-large": (24, 1024),
}


def cost_estimate(runs: Sequence[Run]) -> str:
    """The run count, tokens and GPU hours of `runs`, as a sentence."""
    weights = {model: _block_weights(model) for model in {run.settings.model for run in runs}}
    tokens = flops = 0.0
    for run in runs:
        trained, scored = _tokens(run)
        # A weight costs two operations a token forward, two back, and two for its own gradient.
        per_weight = (6 if run.settings.train_backbone else 4) * trained + 2 * scored
        tokens += trained + scored
        flops += weights[run.settings.model] * per_weight
    return (
        f"{len(runs):,} runs to train, about {tokens / 1e6:,.0f} million tokens: roughly "
        f"{flops / ASSUMED_FLOPS / 3600:,.1f} GPU hours at an assumed "
        f"{ASSUMED_FLOPS / 1e12:.0f} TFLOP/s."
    )


def _tokens(run: Run) -> tuple[float, float]:
    """Tokens trained on and tokens scored. Scoring counts only beside a few-shot training set."""
    name, settings = base_name(run.task_name), run.settings
    if name in BENCHMARKS:
        (rows, test_rows), classes = BENCHMARKS[name].rows, len(BENCHMARKS[name].labels)
    else:
        task = load_task(name)
        rows, test_rows, classes = len(task.train), len(task.validation), len(task.labels)
    scored, length = 0, MEAN_TOKENS.get(name, _SAMPLE_TOKENS)
    if run.split:
        rows, length = run.split.shots * classes, MASKED_MEAN_TOKENS.get(name, length)
        passes = 1 if settings.gate in ("none", "constant") else 3  # the gate's probes take two
        scored = passes * min(test_rows, run.split.test_rows or test_rows)
    mean_batch = rows / -(-rows // settings.batch_size)
    return settings.steps_for(rows) * mean_batch * length, scored * length


def _block_weights(model: str) -> int:
    if model in _SHAPES:
        layers, width = _SHAPES[model]
    else:
        config, _ = inspect_model(model)
        layers, width = config.num_hidden_layers, config.hidden_size
    return 12 * layers * width**2
