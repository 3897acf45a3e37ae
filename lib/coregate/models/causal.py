"""How a causal model answers: with the tokens that follow the example.

Training minimizes minus the mean score of the true answers. With several examples in a sequence,
one backward pass is CoRe's practical objective (Eq. 5 and 6): the sum of all Gij with i <= j.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from coregate.models.packing import Batch, Example, LossTerm, TokenSequence, in_groups


@dataclass(frozen=True)
class CausalHead:
    """Builds a causal model's sequences, and turns its hidden states into scores and a loss."""

    backbone: Any
    answers: Sequence[list[int]]  # each label word's tokens
    prefix_length: int
    sequence_size: int

    def loss_terms(self, examples: Sequence[Example]) -> Iterator[LossTerm]:
        """Cross-entropy over the whole vocabulary, at every answer's tokens."""
        groups = in_groups(examples, self.sequence_size)
        yield LossTerm(
            [self.training_sequence(group) for group in groups],
            lambda hidden, batch, prompt: -self.scores(hidden, batch, prompt).sum() / len(examples),
        )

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

    def scoring_sequence(self, example: Example) -> TokenSequence:
        """One example, then every label word on a branch of its own: the example is read once."""
        sequence = TokenSequence()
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
