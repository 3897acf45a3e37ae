"""A causal model's sequences: it answers with the tokens that follow the example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coregate.engine.forward import runs_packed
from coregate.engine.packing import Batch, LossTerm, in_groups, weighted
from coregate.models.contexts import Context, full
from coregate.models.families import position_count
from coregate.models.losses import Criterion, core_loss, cross_entropy, routes
from coregate.models.sequence import Example, TokenSequence, core_sequence

_ROWS_AT_ONCE = 256  # of logits, each as wide as the vocabulary


@dataclass(frozen=True)
class CausalHead:
    """Builds a causal model's sequences, and turns its hidden states into scores and a loss."""

    backbone: Any
    answers: Sequence[list[int]]  # each label word's tokens
    prefix_length: int
    sequence_size: int
    objective: str = "core"
    context: Context = full
    criterion: Criterion = cross_entropy

    def loss_terms(self, examples: Sequence[Example], progress: float) -> Iterator[LossTerm]:
        """CoRe's loss, once for each backward pass that the objective takes."""

        def loss(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            logits = self.logits(hidden)[batch.read_index]  # (A, V)
            return core_loss(logits, batch.targets, len(examples), weighted(self.criterion, batch))

        def gradient_alone(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            value = loss(hidden, batch, prompt)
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

    def scores(self, hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
        """The summed log-probability of each answer's tokens: (answers,)."""
        tokens = hidden.new_zeros(len(batch.targets))  # (A,)
        for number, some in enumerate(hidden.split(_ROWS_AT_ONCE)):
            among = batch.read_index // _ROWS_AT_ONCE == number
            rows = batch.read_index[among] % _ROWS_AT_ONCE
            tokens[among] = self.logits(some).log_softmax(-1)[rows, batch.targets[among]]
        # Summed on the CPU, where the order of the sum is fixed.
        return torch.zeros(batch.answers).index_add(0, batch.answer_index.cpu(), tokens.cpu())

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's output layer, with Gemma's soft cap: (R, V)."""
        if not runs_packed(self.backbone):
            return hidden
        logits = self.backbone.get_output_embeddings()(hidden)
        cap = getattr(self.backbone.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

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
