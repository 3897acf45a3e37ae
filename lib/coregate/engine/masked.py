"""A masked model's sequences: it answers with a label word at the mask.

The loss is among the label words, so only their rows of the output layer are used. DART trains
copies of those rows, and corrupts each example once more for its fluency loss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from coregate.engine.forward import runs_packed
from coregate.engine.packing import Batch, LossTerm, weighted
from coregate.models.losses import Criterion, cross_entropy, fluency_loss, masked_loss
from coregate.models.sequence import Example, TokenSequence


@dataclass(frozen=True)
class Dart:
    """DART's settings. Its prompt is the template's tokens, followed by the label words."""

    first_label: int  # the first label word's row in the prompt
    mask_token: int
    masking: float
    weight: float


@dataclass(frozen=True)
class MaskedHead:
    """Builds a masked model's sequences, and turns its hidden states into scores and a loss."""

    backbone: Any
    label_tokens: list[int]
    dart: Dart | None = None
    criterion: Criterion = cross_entropy

    def loss_terms(self, examples: Sequence[Example], progress: float) -> Iterator[LossTerm]:
        """The classification loss, then DART's fluency loss unless its weight or masking is 0."""

        def classification(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            logits = self.scores(hidden, batch, prompt)
            return masked_loss(
                logits, _labels(batch), len(examples), weighted(self.criterion, batch)
            )

        yield LossTerm([self.scoring_sequence(example) for example in examples], classification)
        if self.dart and self.dart.weight and self.dart.masking:
            yield self._fluency(examples, self.dart)

    def scoring_sequence(self, example: Example) -> TokenSequence:
        """The example, read at its mask."""
        sequence = TokenSequence(causal=False)
        sequence.add_example(example)
        (mask,) = example.positions("answer")
        sequence.answers.append([(mask, example.ids[mask])])
        return sequence

    def scores(self, hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
        """Each label word's logit at each mask: (B, labels).

        A logit is a log-probability plus a constant of its row, so the softmax is the same.
        """
        if not runs_packed(self.backbone):
            return hidden[:, self.label_tokens]
        output = self.backbone.get_output_embeddings()
        bias = None if output.bias is None else output.bias[self.label_tokens]
        rows = prompt[self.dart.first_label :] if self.dart else output.weight[self.label_tokens]
        return F.linear(self.features(hidden), rows, bias)

    def features(self, hidden: Tensor) -> Tensor:
        """The LM head up to its output layer: (R, D)."""
        model = self.backbone
        match model.config.model_type:
            case "bert":
                return model.cls.predictions.transform(hidden)
            case "distilbert":
                return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))
            case "modernbert":
                return model.head(hidden)
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))

    def _fluency(self, examples: Sequence[Example], dart: Dart) -> LossTerm:
        """DART's fluency loss, on a corrupted copy of each example that has any text."""
        sequences = [self._corrupt(e, dart) for e in examples if e.positions("field")]
        masked_tokens = sum(len(sequence.answers[0]) for sequence in sequences)

        def loss(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            output = self.backbone.get_output_embeddings()
            logits = output(self.features(hidden))[batch.read_index]  # (A, V)
            correct = _labels(batch)[batch.answer_index].float()
            return dart.weight * fluency_loss(logits, batch.targets, correct, masked_tokens)

        return LossTerm(sequences, loss)

    def _corrupt(self, example: Example, dart: Dart) -> TokenSequence:
        """The example with a random answer, now labelled by whether that answer is right."""
        text = example.positions("field")
        guess = int(torch.randint(len(self.label_tokens), ()))
        chosen = torch.randperm(len(text))[: max(1, round(dart.masking * len(text)))]
        masked = [text[i] for i in chosen.tolist()]

        ids = [dart.mask_token if i in masked else token for i, token in enumerate(example.ids)]
        ids[example.positions("answer")[0]] = ~(dart.first_label + guess)
        sequence = TokenSequence(causal=False)
        sequence.add_example(replace(example, ids=ids, label=int(guess == example.label)))
        sequence.answers.append([(position, example.ids[position]) for position in masked])
        return sequence


def _labels(batch: Batch) -> Tensor:
    return torch.tensor([example.label for _, example in batch.examples], device=batch.ids.device)
