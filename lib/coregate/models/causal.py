"""How a causal model answers: with the tokens that follow the example.

Training minimizes minus the mean score of the true answers. With several examples in a sequence,
an ordinary backward pass is CoRe's practical objective; objectives.py has the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from coregate.models.objectives import routes
from coregate.models.packing import Batch, Example, LossTerm, TokenSequence, in_groups


@dataclass(frozen=True)
class CausalHead:
    """Builds a causal model's sequences, and turns its hidden states into scores and a loss."""

    backbone: Any
    answers: Sequence[list[int]]  # each label word's tokens
    prefix_length: int
    sequence_size: int
    objective: str = "core"

    def loss_terms(self, examples: Sequence[Example]) -> Iterator[LossTerm]:
        """Cross-entropy over the whole vocabulary, at every answer's tokens."""

        def loss(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            return -self.scores(hidden, batch, prompt).sum() / len(examples)

        def gradient_alone(hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
            value = loss(hidden, batch, prompt)
            return value - value.detach()  # the first route has counted this loss

        sequences = list(map(self.training_sequence, in_groups(examples, self.sequence_size)))
        for number, route in enumerate(routes(self.objective, self.sequence_size)):
            routed = [replace(sequence, route=route) for sequence in sequences]
            yield LossTerm(routed, gradient_alone if number else loss)

    def training_sequence(self, examples: Sequence[Example]) -> TokenSequence:
        """CoRe Section 3: prompt, example and label word, then the same again for each example."""
        sequence = TokenSequence()
        for number, example in enumerate(examples, 1):
            assert example.label is not None
            answer = self.answers[example.label]
            sequence.add_example(example, self.prefix_length)
            sequence.answers.append(list(enumerate(answer, len(sequence) - 1)))
            # The sequence's very last token is scored, but nothing reads it.
            sequence.add(answer if number < len(examples) else answer[:-1], len(sequence))
        return sequence

    def demonstration_sequence(self, examples: Sequence[Example]) -> TokenSequence:
        """The same, to its very last token, which the row that follows will read."""
        sequence = self.training_sequence(examples)
        _, last_token = sequence.answers[-1][-1]
        sequence.add([last_token], len(sequence))
        return sequence

    def scoring_sequence(self, example: Example, past: int = 0) -> TokenSequence:
        """One example, then every label word on a branch of its own: the example is read once."""
        sequence = TokenSequence(past=past)
        sequence.add_example(example, self.prefix_length)
        end = len(sequence)
        for branch, answer in enumerate(self.answers, 1):
            later = enumerate(answer[1:], len(sequence))
            sequence.answers.append([(end - 1, answer[0]), *later])
            sequence.add(answer[:-1], end, branch)
        return sequence

    def scores(self, hidden: Tensor, batch: Batch, prompt: Tensor) -> Tensor:
        """The summed log-probability of each answer's tokens: (answers,)."""
        logits = self.backbone.get_output_embeddings()(hidden)  # (R, V)
        tokens = logits.log_softmax(-1)[batch.read_index, batch.targets]  # (A,)
        return tokens.new_zeros(batch.answers).index_add(0, batch.owners, tokens)
