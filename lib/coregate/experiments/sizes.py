"""How many parameters a run trained, for records that do not say."""

import math
from dataclasses import replace
from functools import cache
from json import dumps, loads

import torch
import transformers

from coregate.data.encoding import Encoder
from coregate.models.backbone import inspect_model
from coregate.models.families import embedding_width, is_masked
from coregate.models.gate import build_gate
from coregate.models.prompts import build_prompt
from coregate.runs import Record
from coregate.settings import Settings

_inspect = cache(inspect_model)


def trained_parameters(run: Record) -> float:
    """The stored count, or else one from the model's config. NaN if that is out of reach."""
    if "trained_parameters" in run.metrics:
        return run.metrics["trained_parameters"]
    try:
        return _count(dumps(replace(run.settings, seed=0).to_json()))
    except ValueError:
        return math.nan


@cache
def _count(as_json: str) -> int:
    settings, meta = Settings.from_json(loads(as_json)), torch.device("meta")
    config, tokenizer = _inspect(settings.model)
    encoder = Encoder(settings, tokenizer, config)
    kind = "AutoModelForMaskedLM" if is_masked(config) else "AutoModelForCausalLM"
    with meta:  # shapes without weights
        backbone = getattr(transformers, kind).from_config(config)
        slots = encoder.prefix_length or encoder.slots
        prompt = build_prompt(settings.prompt, slots, encoder.copied, backbone, seed=0)
        gate = build_gate(settings.gate, embedding_width(backbone), encoder.gated, 0, meta)
    modules = [prompt, gate, backbone.requires_grad_(settings.train_backbone)]
    return sum(
        p.numel() for m in modules if m is not None for p in m.parameters() if p.requires_grad
    )
