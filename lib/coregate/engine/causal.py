"""A causal model's sequences: it answers with the tokens that follow the example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coregate.data.example import Example
from coregate.engine.forward import runs_packed
from coregate.engine.packing import Batch, LossTerm, TokenSequence, in_groups, weighted
from coregate.models.losses import Criterion, core_loss, cross_entropy, routes

_ROWS_AT_ONCE = 256  # of logits, each as wide as the vocabulary


@dataclass(frozen=True)
class CausalHead:
    """Builds a causal model's sequences, and turns its hidden states into scores and a loss."""

    backbone: Any
    answers: Sequence[list[int]]  # each label word's tokens
    prefix_length: int
    sequence_size: int
    objective: str = "core"
    context: str = "full"
    criterion: Criterion = cross_entropy

    def loss_terms(self, examples: Sequence[Example]) -> Iterator[LossTerm]:
        """CoRe's loss, once for each backward pass that the objective takes."""

        def loss(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            logits = self.logits(hidden)[batch.read_index]  # (A, V)
            return core_loss(logits, batch.targets, len(examples), weighted(self.criterion, batch))

        def gradient_alone(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            value = loss(hidden, batch, prompt)
            return value - value.detach()  # the first route has counted this loss

        groups = in_groups(examples, self.sequence_size)
        sequences = [sequence for group in groups for sequence in self._in_context(group)]
        for number, route in enumerate(routes(self.objective, self.sequence_size)):
            routed = [replace(sequence, route=route) for sequence in sequences]
            yield LossTerm(routed, gradient_alone if number else loss)

    def training_sequence(
        self, examples: Sequence[Example], shown: Sequence[int] | None = None
    ) -> TokenSequence:
        """CoRe Section 3: prompt, example and label word, then the same again for each example.

        `shown` are the labels that later examples see, where those are not the true ones.
        """
        sequence = TokenSequence()
        for number, example in enumerate(examples):
            assert example.label is not None
            answer, is_last = self.answers[example.label], number == len(examples) - 1
            sequence.add_example(example, self.prefix_length)
            last_token = len(sequence) - 1
            if is_last or shown:  # no later example reads this answer
                sequence.add_answer(answer, last_token, branch=0 if is_last else number + 1)
                sequence.add(self.answers[shown[number]] if shown and not is_last else [])
            else:
                sequence.add_answer(answer, last_token)
                sequence.add(answer[-1:])
        return sequence

    def demonstration_sequence(self, examples: Sequence[Example]) -> TokenSequence:
        """The same, to its very last token, which the row that follows will read."""
        sequence = self.training_sequence(examples)
        _, last_token = sequence.answers[-1][-1]
        sequence.add([last_token])
        return sequence

    def scoring_sequence(self, example: Example, past: int = 0) -> TokenSequence:
        """One example, then every label word on a branch of its own: the example is read once."""
        sequence = TokenSequence(past=past, next_position=past)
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

    def _in_context(self, group: Sequence[Example]) -> Iterator[TokenSequence]:
        """One group of examples, as CoRe or as one of its controls packs it."""
        if self.context == "full":
            yield self.training_sequence(group)
        elif self.context == "random-labels":
            shown = torch.randint(len(self.answers), (len(group),)).tolist()
            yield self.training_sequence(group, shown)
        else:  # each alone, at the positions that it would have in the packed sequence
            start = 0
            for example in group:
                alone = self.training_sequence([example])
                yield replace(alone, positions=[start + p for p in alone.positions])
                start += len(alone) + 1  # its answer's last token is scored, but not in `alone`
