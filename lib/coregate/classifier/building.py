"""A new prompt and a new gate, from the names that the settings give them."""

from inspect import signature
from typing import Any

from torch import nn

from coregate.classifier.encoding import Encoder
from coregate.classifier.registry import lookup
from coregate.models.prompts import Prompt, embedding_width
from coregate.utils.devices import seeded, stream


def build_modules(encoder: Encoder, backbone: Any) -> tuple[nn.Module, nn.Module | None]:
    """Both in fp32, untrained and with dropout off. They are the same on every device."""
    settings, width = encoder.settings, embedding_width(backbone)
    slots = encoder.prefix_length or encoder.slots
    build_prompt, build_gate = lookup("prompt", settings.prompt), lookup("gate", settings.gate)
    with seeded(settings.seed):
        if isinstance(build_prompt, type) and issubclass(build_prompt, Prompt):
            prompt = build_prompt.build(slots, backbone, encoder.copied)
        else:
            prompt = build_prompt(slots, width)
    prompt.to(backbone.device).eval()
    if encoder.fills == "slots" and prompt().shape != (slots, width):
        raise ValueError(
            f"The prompt {settings.prompt!r} must return one vector for each soft slot, "
            f"{(slots, width)}, not {tuple(prompt().shape)}."
        )
    with seeded(stream(settings.seed, 0)):
        takes_slots = "slots" in signature(build_gate).parameters
        gate = build_gate(width, slots=encoder.gated) if takes_slots else build_gate(width)
    return prompt, None if gate is None else gate.to(backbone.device).eval()
