"""What differs between the two kinds of model: their sequences, their scores and their losses.

A causal model answers with the tokens that follow an example, and a masked one at its mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coregate.classifier.engine.forward import runs_packed
from coregate.classifier.engine.packing import Batch, LossTerm, Output, in_groups, weighted
from coregate.classifier.families import position_count
from coregate.models.contexts import Context, full
from coregate.models.losses import (
    Criterion,
    core_loss,
    cross_entropy,
    fluency_loss,
    masked_loss,
    routes,
)
from coregate.models.sequence import Example, TokenSequence, core_sequence

_ROWS_AT_ONCE = 256  # of logits, each as wide as the vocabulary


@dataclass(frozen=True)
class CausalHead:
    """Builds a causal model's sequences, and turns its output into scores and a loss."""

    backbone: Any
    answers: Sequence[list[int]]  # each label word's tokens
    prefix_length: int
    sequence_size: int
    objective: str = "core"
    context: Context = full
    criterion: Criterion = cross_entropy

    def loss_terms(self, examples: Sequence[Example], progress: float) -> Iterator[LossTerm]:
        """CoRe's loss, once for each backward pass that the objective takes."""

        def loss(output: Output, batch: Batch, prompt: Tensor) -> Tensor:
            logits = output.logits()[batch.read_index]  # (A, V)
            return core_loss(logits, batch.targets, len(examples), weighted(self.criterion, batch))

        def gradient_alone(output: Output, batch: Batch, prompt: Tensor) -> Tensor:
            value = loss(output, batch, prompt)
            return value - value.detach()  # the first route has counted this loss

        sequences = [
            core_sequence(group, self.answers, self.prefix_length, self.context, progress)
            for group in in_groups(examples, self.sequence_size)
        ]
        for sequence in sequences:
            self._check_placements(sequence)
        for number, route in enumerate(routes(self.objective, self.sequence_size)):
            routed = [replace(sequence, route=route) for sequence in sequences]
            yield LossTerm(routed, gradient_alone if number else loss)

    def demonstration_sequence(self, examples: Sequence[Example]) -> TokenSequence:
        """CoRe's sequence to its very last token, which the row that follows will read."""
        sequence = core_sequence(examples, self.answers, self.prefix_length)
        _, last_token = sequence.answers[-1][-1]
        sequence.add([last_token])
        return sequence

    def scoring_sequence(self, example: Example, past: int = 0) -> TokenSequence:
        """One example, then every label word on a branch of its own: the example is read once."""
        sequence = TokenSequence(past=past)
        sequence.add_example(example, self.prefix_length)
        last_token = len(sequence) - 1
        for branch, answer in enumerate(self.answers, 1):
            sequence.add_answer(answer, last_token, branch)
        return sequence

    def scores(self, output: Output, batch: Batch, prompt: Tensor) -> Tensor:
        """The summed log-probability of each answer's tokens: (answers,)."""
        tokens = torch.zeros(len(batch.targets), device=batch.targets.device)  # (A,)
        for start in range(0, len(batch.read), _ROWS_AT_ONCE):
            rows = batch.read_index - start
            among = (rows >= 0) & (rows < _ROWS_AT_ONCE)
            logits = output.logits(slice(start, start + _ROWS_AT_ONCE))
            tokens[among] = logits.log_softmax(-1)[rows[among], batch.targets[among]]
        # Summed on the CPU, where the order of the sum is fixed.
        return torch.zeros(batch.answers).index_add(0, batch.answer_index.cpu(), tokens.cpu())

    def _check_placements(self, sequence: TokenSequence) -> None:
        """Refuse what a user's context asks for, if this backbone cannot do it."""
        config = self.backbone.config
        ordinary = all(placement.is_ordinary_text for placement in sequence.placements)
        if not (ordinary or runs_packed(self.backbone)):
            raise ValueError(
                f"A context that changes positions or attention needs the packed path, and "
                f"{config.model_type} takes the plain one."
            )
        lowest, highest = min(sequence.positions), max(sequence.positions)
        if lowest < 0 or highest >= position_count(config):
            raise ValueError(
                f"The context asks for the positions {lowest} to {highest}, and the model has "
                f"0 to {position_count(config) - 1}."
            )


@dataclass(frozen=True)
class Dart:
    """DART's settings. Its prompt is the template's tokens, followed by the label words."""

    first_label: int  # the first label word's row in the prompt
    mask_token: int
    masking: float
    weight: float


@dataclass(frozen=True)
class MaskedHead:
    """Builds a masked model's sequences, and turns its output into scores and a loss."""

    backbone: Any
    label_tokens: list[int]
    dart: Dart | None = None
    criterion: Criterion = cross_entropy

    def loss_terms(self, examples: Sequence[Example], progress: float) -> Iterator[LossTerm]:
        """The classification loss, then DART's fluency loss unless its weight or masking is 0."""

        def classification(output: Output, batch: Batch, prompt: Tensor) -> Tensor:
            logits = self.scores(output, batch, prompt)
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

    def scores(self, output: Output, batch: Batch, prompt: Tensor) -> Tensor:
        """Each label word's logit at each mask: (B, labels).

        A logit is a log-probability plus a constant of its row, so the softmax is the same.
        """
        vectors = prompt[self.dart.first_label :] if self.dart else None
        return output.logits_of(self.label_tokens, vectors)

    def _fluency(self, examples: Sequence[Example], dart: Dart) -> LossTerm:
        """DART's fluency loss, on a corrupted copy of each example that has any text."""
        sequences = [self._corrupt(e, dart) for e in examples if e.positions("field")]
        masked_tokens = sum(len(sequence.answers[0]) for sequence in sequences)

        def loss(output: Output, batch: Batch, prompt: Tensor) -> Tensor:
            logits = output.logits()[batch.read_index]  # (A, V)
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
