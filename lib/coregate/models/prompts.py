"""The prompt methods of both papers. Each module takes no input and returns P vectors."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

VOCABULARY_SAMPLE = 5000
PREFIX_HIDDEN = 512


class Prompt(nn.Module):
    """What the rest of the library needs to know of a prompt. A subclass states what differs."""

    # Where its vectors go: into the template's {soft} slots, before the example as keys and values,
    # in place of the template's own words and the label words, or nowhere.
    fills: ClassVar[Literal["slots", "prefix", "words", "nothing"]] = "slots"
    # The one kind of language model that it works with, if it does not work with both.
    needs: ClassVar[Literal["causal", "masked"] | None] = None
    # Its default learning rate beside a frozen model. Ours are from CoRe's Table 6, for GPT2-XL.
    learning_rate: ClassVar[float | None] = None

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        """A new prompt of `slots` vectors. `words` are the tokens that it replaces, if any."""
        return cls(slots, embedding_width(backbone))


class Softprompt(Prompt):
    """Lester et al. (2021): free vectors, which start as the embeddings of sampled common words."""

    learning_rate = 2e-2

    def __init__(self, slots: int, embeddings: Tensor) -> None:
        super().__init__()
        common = embeddings[:VOCABULARY_SAMPLE].detach()
        chosen = torch.multinomial(torch.ones(len(common)), slots, replacement=slots > len(common))
        self.vectors = nn.Parameter(common[chosen].float())

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        table = backbone.get_input_embeddings()  # called, since Gemma's scales what it looks up
        common = torch.arange(min(VOCABULARY_SAMPLE, len(table.weight)), device=table.weight.device)
        return cls(slots, table(common))

    def forward(self) -> Tensor:
        return self.vectors  # (P, D)


class PTuning(Prompt):
    """Liu et al. (2021): a table of vectors, encoded by a two-layer BiLSTM and an MLP."""

    learning_rate = 4e-4

    def __init__(self, slots: int, width: int, hidden: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(slots, width))
        self.lstm = nn.LSTM(width, hidden, num_layers=2, bidirectional=True)
        self.mlp = nn.Sequential(nn.Linear(2 * hidden, width), nn.ReLU(), nn.Linear(width, width))

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        """Each direction of the LSTM has half the width beside a GPT, and all of it in IGATE."""
        width = embedding_width(backbone)
        return cls(slots, width, hidden=width if is_masked(backbone.config) else width // 2)

    def forward(self) -> Tensor:
        self.lstm.train()  # it has no dropout, and in evaluation mode cuDNN refuses a backward pass
        # A second, shorter sequence keeps torch from giving the LSTM to oneDNN, which would reorder
        # its weights at every step.
        with torch.device("cpu"):  # where the sequences' lengths must be
            packed = pack_sequence([self.table, self.table[:1]])
        encoded = self.lstm(packed)[0].data  # the second sequence's one step is row 1
        return self.mlp(torch.cat([encoded[:1], encoded[2:]]))  # (P, D)


class Prefix(Prompt):
    """Li and Liang (2021): a key and a value for every layer, from a table and an MLP.

    In a rotary model the keys are not rotated, like keys in a cache, unless `rotate_prefix` is set.
    """

    fills, needs, learning_rate = "prefix", "causal", 2e-4

    def __init__(self, slots: int, config: Any) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or width // heads
        heads = getattr(config, "num_key_value_heads", heads)
        self.shape = torch.Size((config.num_hidden_layers, 2, heads, head_width))
        self.table = nn.Parameter(torch.randn(slots, width))
        self.mlp = nn.Sequential(
            nn.Linear(width, PREFIX_HIDDEN), nn.Tanh(), nn.Linear(PREFIX_HIDDEN, self.shape.numel())
        )

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        return cls(slots, backbone.config)

    def forward(self) -> Tensor:
        return self.mlp(self.table).unflatten(1, self.shape)  # (P, layers, 2, heads, head width)


class CopiedWords(Prompt):
    """DART (Zhang et al., 2021): a trainable copy of each template token, then of each label word.

    The copies stand in for rows of the vocabulary, so they learn at the backbone's rate.
    """

    fills, needs = "words", "masked"

    def __init__(self, tokens: Sequence[int], embeddings: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(embeddings.detach()[list(tokens)].float())

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        return cls(words, backbone.get_input_embeddings().weight)

    def forward(self) -> Tensor:
        return self.vectors  # (P, D)


class NoPrompt(Prompt):
    """A template of text alone, as in LM-BFF."""

    fills = "nothing"

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vectors = nn.Buffer(torch.zeros(0, width), persistent=False)

    @classmethod
    def build(cls, slots: int, backbone: Any, words: Sequence[int]) -> nn.Module:
        return cls(embedding_width(backbone))

    def forward(self) -> Tensor:
        return self.vectors  # (0, D)


def is_masked(config: Any) -> bool:
    """Whether the model fills a mask, as against continuing a text."""
    set_up_as_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not set_up_as_decoder


def embedding_width(backbone: Any) -> int:
    """D, the width of a word's embedding. In ALBERT, for one, the blocks are wider."""
    return backbone.get_input_embeddings().weight.shape[1]
