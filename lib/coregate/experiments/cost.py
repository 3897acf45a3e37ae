"""A rough cost of a grid of runs, from their settings alone: no data and no weights are read."""

from collections.abc import Sequence

from coregate.data.catalog import BENCHMARKS
from coregate.data.tasks import base_name, load_task
from coregate.models.backbone import inspect_model
from coregate.runs import Run

ASSUMED_FLOPS = 100e12  # sustained, on one data-centre GPU in bf16

# Mean GPT-2 tokens in a training example, after trimming. A test holds them to the real data.
MEAN_TOKENS = {"cb": 81, "rte": 70, "wsc": 34, "wic": 23, "copa": 26, "boolq": 137, "multirc": 349}
_SAMPLE_TOKENS = 20

# Layers and width, so that the paper's grid is priced before anything is downloaded.
_SHAPES = {"openai-community/gpt2-xl": (48, 1600), "EleutherAI/gpt-j-6b": (28, 4096)}


def cost_estimate(runs: Sequence[Run]) -> str:
    """The run count, tokens and GPU hours of training `runs`, as a sentence."""
    weights = {model: _block_weights(model) for model in {run.settings.model for run in runs}}
    tokens = [_tokens(run) for run in runs]
    # Each frozen weight costs two operations a token on the way forward, and two on the way back.
    flops = sum(4 * weights[run.settings.model] * n for run, n in zip(runs, tokens, strict=True))
    return (
        f"{len(runs):,} runs to train, about {sum(tokens) / 1e6:,.0f} million tokens: roughly "
        f"{flops / ASSUMED_FLOPS / 3600:,.1f} GPU hours at an assumed "
        f"{ASSUMED_FLOPS / 1e12:.0f} TFLOP/s."
    )


def _tokens(run: Run) -> float:
    task, settings = base_name(run.task_name), run.settings
    rows = BENCHMARKS[task].rows[0] if task in BENCHMARKS else len(load_task(task).train)
    mean_batch = rows / -(-rows // settings.batch_size)
    return settings.steps_for(rows) * mean_batch * MEAN_TOKENS.get(task, _SAMPLE_TOKENS)


def _block_weights(model: str) -> int:
    if model in _SHAPES:
        layers, width = _SHAPES[model]
    else:
        config, _ = inspect_model(model)
        layers, width = config.num_hidden_layers, config.hidden_size
    return 12 * layers * width**2
