"""The prompt, the gate and the backbone as one function of examples, in passes of a set size."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from coregate.classifier.engine import forward, packing, plain, views
from coregate.classifier.engine.attention import KeyValueCache
from coregate.classifier.engine.heads import CausalHead, MaskedHead
from coregate.classifier.engine.packing import Batch, Output
from coregate.models.prompts import embedding_width
from coregate.models.sequence import Example, TokenSequence


@dataclass(frozen=True)
class Network:
    """Gradients, scores and gate values. It owns nothing: the modules are a classifier's."""

    prompt: nn.Module
    gate: nn.Module | None
    head: CausalHead | MaskedHead
    placeholder: int  # the token that the gate reads in a soft slot
    precision: str
    token_budget: int
    gradient_checkpointing: bool = False
    rotate_prefix: bool = False

    @property
    def backbone(self) -> Any:
        """The language model."""
        return self.head.backbone

    def run(
        self,
        batch: Batch,
        prompt: Tensor,
        gates: Tensor | None = None,
        kv_cache: KeyValueCache | None = None,
    ) -> Output:
        """One pass, which is IGATE's Eq. 2 to 6. `gates` replaces the gate's own values."""
        backbone = self.backbone
        if self.gradient_checkpointing and torch.is_grad_enabled():
            backbone = forward.checkpointed(backbone)
        with self._autocast():
            words = forward.word_embeddings(backbone, batch, self.placeholder)
            embeddings = forward.with_prompt(words, prompt, batch)
            if gates is None and self.gate is not None:
                gates = self.gate(forward.each_example(words, batch))
            if gates is not None:
                embeddings = forward.with_gates(embeddings, gates, batch)
            if batch.detached is not None:
                embeddings = torch.where(batch.detached[:, None], embeddings.detach(), embeddings)
            if not forward.runs_packed(backbone):
                return plain.logits(backbone, embeddings, batch, kv_cache)
            return forward.hidden_states(
                backbone, embeddings, prompt, batch, kv_cache, self.rotate_prefix
            )

    def backward(self, examples: Sequence[Example], progress: float = 0.0) -> float:
        """Accumulate the gradient of these examples' mean loss, and return that loss."""
        if any(vars(m).get("gradient_checkpointing") for m in self.backbone.modules()):
            raise ValueError(
                "The backbone's own checkpointing does not work with ours. Turn it off, "
                "and give the classifier gradient_checkpointing=True or a lower token_budget."
            )
        # The prompt's encoder runs once each way, however many passes the batch needs.
        encoded = self.prompt()
        prompt = encoded.detach().requires_grad_()
        total = encoded.new_zeros(())
        for term in self.head.loss_terms(examples, progress):
            for batch in self._passes(term.sequences):
                loss = term.loss(self.run(batch, prompt), batch, prompt)
                loss.backward()
                total += loss.detach()
        if encoded.requires_grad:
            encoded.backward(prompt.grad)
        return total.item()

    @torch.no_grad()
    def scores(
        self,
        examples: Iterable[Example],
        gates: Tensor | None = None,
        demonstrations: Sequence[Example] = (),
    ) -> Tensor:
        """Each label word's score for each example, on the CPU: (rows × labels,).

        `demonstrations` stand before every example, and are read once for all of them.
        """
        done, kv_cache, collected = 0, None, array("f")
        sequence: Callable[[Example], TokenSequence] = self.head.scoring_sequence
        # While an outer autocast is open, even an idle one, trained weights are cast only once.
        with torch.autocast(self.backbone.device.type, enabled=False):
            prompt = self.prompt()
            if demonstrations:
                assert isinstance(self.head, CausalHead)
                (batch,) = self._passes([self.head.demonstration_sequence(demonstrations)])
                kv_cache = KeyValueCache()
                self.run(batch, prompt, kv_cache=kv_cache)
                sequence = partial(self.head.scoring_sequence, past=kv_cache.length)
            for batch in self._passes(map(sequence, examples)):
                rows = slice(done, done + len(batch.examples))
                done = rows.stop
                given = None if gates is None else gates[rows].to(prompt.device)
                output = self.run(batch, prompt, given, kv_cache)
                collected.extend(self.head.scores(output, batch, prompt).flatten().tolist())
        scores = torch.tensor(np.asarray(collected))
        if not scores.isfinite().all():
            raise FloatingPointError("The model gave non-finite scores; its training has diverged.")
        return scores

    @torch.no_grad()
    def phrase_costs(self, empty: Example) -> Tensor:
        """For each label, what the tokens after its phrase's first lose whatever the text says.

        That is the log-probability, after an `empty` text, of staying within the label phrases.
        Training brings it to 0. Before that, a longer phrase would lose for its length alone.
        """
        assert isinstance(self.head, CausalHead)
        (batch,) = self._passes([self.head.scoring_sequence(empty)])
        log_probabilities = self.run(batch, self.prompt()).logits().log_softmax(-1)
        phrases, before_each_token = self.head.answers, iter(log_probabilities[batch.read_index])
        costs = torch.zeros(len(phrases))
        for label, phrase in enumerate(phrases):
            for done, next_token in zip(range(len(phrase)), before_each_token, strict=False):
                allowed = {other[done] for other in phrases if other[:done] == phrase[:done]}
                costs[label] += next_token[list(allowed)].logsumexp(0).item() if done else 0
        return costs

    @torch.no_grad()
    def gate_values(self, examples: Iterable[Example]) -> Tensor:
        """The gate's weights for each example, on the CPU: (rows, D) or (rows, P, D)."""
        assert self.gate is not None
        by_pass = []
        for batch in self._passes(map(self.head.scoring_sequence, examples)):
            with self._autocast():
                words = forward.word_embeddings(self.backbone, batch, self.placeholder)
                by_pass.append(self.gate(forward.each_example(words, batch)).float().cpu())
        return torch.cat(by_pass) if by_pass else torch.empty(0, embedding_width(self.backbone))

    def without_dropout(self) -> Self:
        """The same network for scoring. The modules themselves stay in whatever mode they are."""
        gate = None if self.gate is None else views.without_dropout(self.gate)
        head = replace(self.head, backbone=views.without_dropout(self.backbone))
        return replace(self, prompt=views.without_dropout(self.prompt), gate=gate, head=head)

    @contextmanager
    def training(self, with_backbone: bool) -> Iterator[None]:
        """Dropout within the block: the prompt's, the gate's, and maybe the backbone's."""
        modules = [m for m in (self.prompt, self.gate, self.backbone) if m is not None]
        before = [module.training for module in modules]
        for module in modules:
            module.train(with_backbone or module is not self.backbone)
        try:
            yield
        finally:
            for module, mode in zip(modules, before, strict=True):
                module.train(mode)

    def _autocast(self) -> AbstractContextManager[Any]:
        enabled = self.precision == "bf16"
        return torch.autocast(self.backbone.device.type, torch.bfloat16, enabled=enabled)

    def _passes(self, sequences: Iterable[TokenSequence]) -> Iterator[Batch]:
        has_prefix = isinstance(self.head, CausalHead) and self.head.prefix_length > 0
        for group in packing.within_budget(sequences, self.token_budget):
            yield packing.collate(group, has_prefix, self.backbone.device)
