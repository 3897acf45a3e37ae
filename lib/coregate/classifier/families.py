"""What a model's config says about how it must be run, and which methods it can do."""

from typing import Any

import transformers

from coregate.classifier.registry import lookup
from coregate.models.contexts import Turn
from coregate.models.losses import routes
from coregate.models.prompts import is_masked
from coregate.utils.devices import seeded

# These take the packed path, and the tests hold each to plain transformers. Any other model
# takes the plain path, since it may bypass the attention interface or scale its logits.
CAUSAL = (
    *("gpt2", "gptj", "gpt_neox", "llama", "mistral", "olmo2", "phi3"),
    *("qwen2", "qwen3", "gemma2", "gemma3_text"),
)
MASKED = ("roberta", "xlm-roberta", "bert", "distilbert", "modernbert")
# Those in which a prefix's keys can be rotated.
ROTARY = ("gptj", "llama", "mistral", "olmo2", "qwen2", "qwen3", "gemma2")

# RoBERTa and its descendants number their positions from just above the padding id.
_AFTER_PADDING = (
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet", "xmod"),
)
_NO_LIMIT = 1_000_000


def is_packed(config: Any) -> bool:
    """Whether the model takes the packed path."""
    if config.model_type not in (MASKED if is_masked(config) else CAUSAL):
        return False
    if getattr(config, "use_bidirectional_attention", False):
        return False
    # GPT-J has had the attention interface only since late in transformers 5.
    return config.model_type != "gptj" or transformers.GPTJModel.is_backend_compatible()


def first_position(config: Any) -> int:
    """The position id of a text's first token."""
    return config.pad_token_id + 1 if config.model_type in _AFTER_PADDING else 0


def position_count(config: Any) -> int:
    """The longest sequence that the model holds: for RoBERTa 512, though its config says 514."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # a longer row would change the others' rotations
        return rope["original_max_position_embeddings"]
    limit = getattr(text, "max_position_embeddings", None) or getattr(
        text, "max_seq_len", _NO_LIMIT
    )
    return limit - first_position(config)


def check_method(settings: Any, config: Any) -> None:
    """Refuse what this model cannot do, before any weights are loaded."""
    kind, other = ("masked", "causal") if is_masked(config) else ("causal", "masked")
    model = settings.model
    if kind == "masked" and settings.sequence_size > 1:
        raise ValueError(
            f"CoRe (sequence_size={settings.sequence_size}) needs a causal model, and {model!r} is "
            "a masked model: each example would see the answers after it. Use sequence_size=1, or "
            "a model such as GPT-2."
        )
    if settings.prompt_trait("needs") == other:
        raise ValueError(
            f"prompt={settings.prompt!r} needs a {other} model, and {model!r} is a {kind} model. "
            'Use another model, or prompt="p-tuning".'
        )
    setting = None if is_packed(config) else _needing_the_packed_path(settings)
    if setting:
        raise ValueError(
            f"{setting}={getattr(settings, setting)!r} needs the packed path, and {model!r} "
            f"({config.model_type}) takes the plain one. Leave {setting} at its default, or take "
            "one of the packed families in docs/python.md."
        )
    if settings.rotate_prefix and config.model_type not in ROTARY:
        raise ValueError(
            f"rotate_prefix=True needs rotary positions ({', '.join(ROTARY)}), and "
            f"{model!r} is none of those. Use a model such as SmolLM2."
        )


def _needing_the_packed_path(settings: Any) -> str | None:
    if settings.prompt_fills in ("prefix", "words"):
        return "prompt"
    if not all(r.earlier_examples for r in routes(settings.objective, settings.sequence_size)):
        return "objective"
    with seeded(0):
        second = lookup("context", settings.context)(Turn(1, 0, len(settings.label_words), 0.0))
    return None if second.is_ordinary_text else "context"
