"""The prompt methods of both papers. Each module takes no input and returns P vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from coregate.models.backbone import is_masked
from coregate.seeding import seeded

VOCABULARY_SAMPLE = 5000
PREFIX_HIDDEN = 512


class Softprompt(nn.Module):
    """Lester et al. (2021): free vectors, which start as the embeddings of sampled common words."""

    def __init__(self, slots: int, embeddings: Tensor) -> None:
        super().__init__()
        common = embeddings[:VOCABULARY_SAMPLE].detach()
        chosen = torch.multinomial(torch.ones(len(common)), slots, replacement=slots > len(common))
        self.vectors = nn.Parameter(common[chosen].float().cpu())

    def forward(self) -> Tensor:
        return self.vectors  # (P, D)


class PTuning(nn.Module):
    """Liu et al. (2021): table, two-layer BiLSTM, two-layer perceptron.

    Each direction has `hidden` units: half the width beside a GPT, and all of it in IGATE.
    """

    def __init__(self, slots: int, width: int, hidden: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(slots, width))
        self.lstm = nn.LSTM(width, hidden, num_layers=2, bidirectional=True)
        self.mlp = nn.Sequential(nn.Linear(2 * hidden, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self) -> Tensor:
        # oneDNN would reorder the weights at each call, which takes longer than a few slots do.
        with torch.backends.mkldnn.flags(False, None, None, None):
            return self.mlp(self.lstm(self.table)[0])  # (P, D)


class Prefix(nn.Module):
    """Li and Liang (2021): a key and a value for every layer, from a table and a perceptron.

    In a rotary model the keys are like those handed over in a cache, unless rotary.py turns them.
    """

    def __init__(self, slots: int, config: Any) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.shape = torch.Size(
            (
                config.num_hidden_layers,
                2,
                getattr(config, "num_key_value_heads", heads),
                getattr(config, "head_dim", width // heads),
            )
        )
        self.table = nn.Parameter(torch.randn(slots, width))
        self.mlp = nn.Sequential(
            nn.Linear(width, PREFIX_HIDDEN), nn.Tanh(), nn.Linear(PREFIX_HIDDEN, self.shape.numel())
        )

    def forward(self) -> Tensor:
        return self.mlp(self.table).unflatten(1, self.shape)  # (P, layers, 2, heads, head width)


class CopiedWords(nn.Module):
    """DART's prompt: a trainable copy of each template token, then of each label word."""

    def __init__(self, tokens: Sequence[int], embeddings: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(embeddings.detach()[list(tokens)].float().cpu())

    def forward(self) -> Tensor:
        return self.vectors  # (P, D)


class NoPrompt(nn.Module):
    """A template of text alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vectors = nn.Buffer(torch.zeros(0, width), persistent=False)

    def forward(self) -> Tensor:
        return self.vectors  # (0, D)


def build_prompt(
    method: str, slots: int, copied: Sequence[int], backbone: Any, seed: int
) -> nn.Module:
    """A new fp32 prompt, the same on every device. `copied` lists the tokens that DART copies."""
    width, embeddings = backbone.config.hidden_size, backbone.get_input_embeddings().weight
    prompt: nn.Module
    with seeded(seed):
        match method:
            case "softprompt":
                prompt = Softprompt(slots, embeddings)
            case "p-tuning":
                prompt = PTuning(slots, width, width if is_masked(backbone.config) else width // 2)
            case "prefix":
                prompt = Prefix(slots, backbone.config)
            case "dart":
                prompt = CopiedWords(copied, embeddings)
            case _:
                prompt = NoPrompt(width)
    return prompt.to(backbone.device)
