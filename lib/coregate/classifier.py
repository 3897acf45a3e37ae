"""The public face: rows -> template -> token ids and slots -> backbone -> label-word scores."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from coregate.checks import whole_number
from coregate.data import samplers
from coregate.data.encoding import Encoder, TruncationWarning
from coregate.data.rows import Row, Rows, as_rows
from coregate.display import SequenceView
from coregate.models import packing
from coregate.models.backbone import inspect_model, load_backbone, resolve_device, resolve_precision
from coregate.models.packing import Example
from coregate.models.prompts import build_prompt
from coregate.models.scoring import answer_scores
from coregate.settings import DEFAULT_RATES, Settings
from coregate.training.loop import train as run_loop

# Tokens in one forward pass: enough to keep the matrix products at full rate, and no more.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 4096


class PromptClassifier:
    """A frozen causal language model that classifies by scoring one word for each label.

    Args:
        model: A hub name or a folder, of type GPT-2, GPT-J or Llama.
        template: Literal text, `{column}`, `{soft}` (one trained vector each), and `{answer}` at
            the end.
        label_words: Each label's word or phrase. Its order is the order of the classes.
        label_column: The column that holds the labels.
        prompt: "p-tuning", "softprompt", "prefix", or "none" for text alone.
        prefix_length: The key/value slots that a prefix puts before each example.
        sequence_size: CoRe's s, the examples in one training sequence. 1 is plain prompt tuning.
        sampling: Who shares a sequence: "standard" (random), or at s = 2 by similarity: "max",
            "max_10pct", "min_10pct" or "min".
        similarity_model: The sentence-transformers model that measures that similarity.
        epochs: Passes over the training rows; 30 unless `steps` is given.
        steps: Optimizer steps, in place of `epochs`.
        eval_every: Steps between evaluations on `dev`; one epoch by default.
        batch_size: Examples in a step, whatever the sequence size.
        learning_rate: The peak rate; by default the CoRe paper's for this prompt on GPT2-XL.
        max_length: Positions for one example. Its longest field loses its end until it fits.
        seed: Decides the initial prompt and the order of the rows.
        precision: "fp32", "bf16", or "auto" for bf16 where the hardware has it.
        device: A torch device, or "auto" for CUDA where there is one.
        token_budget: Tokens in one forward pass. It sets the memory used, not the result.
        progress: Whether to show progress bars.

    `rows`, `train` and `dev` are each a list of dicts, a DataFrame, a `datasets.Dataset` or the
    path of a table. Bad input raises ValueError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        template: str,
        label_words: Mapping[Any, str],
        *,
        label_column: str = Settings.label_column,
        prompt: str = Settings.prompt,
        prefix_length: int = Settings.prefix_length,
        sequence_size: int = Settings.sequence_size,
        sampling: str = Settings.sampling,
        similarity_model: str = Settings.similarity_model,
        epochs: int | None = None,
        steps: int | None = None,
        eval_every: int | None = None,
        batch_size: int = Settings.batch_size,
        learning_rate: float | None = None,
        max_length: int = Settings.max_length,
        seed: int = Settings.seed,
        precision: str = Settings.precision,
        device: str | torch.device = "auto",
        token_budget: int | None = None,
        progress: bool = True,
    ) -> None:
        arguments = locals()
        self.settings = Settings(**{name: arguments[name] for name in Settings.__annotations__})
        self.labels = list(self.settings.label_words)
        self.device = resolve_device(device)
        self.precision = resolve_precision(precision, self.device)
        if token_budget is None:
            token_budget = CPU_TOKEN_BUDGET if self.device.type == "cpu" else GPU_TOKEN_BUDGET
        self.token_budget = whole_number("token_budget", token_budget)
        self.progress = progress
        self.history: list[dict[str, Any]] = []
        self.batches: list[list[int]] = []

        config, self.tokenizer = inspect_model(self.settings.model)
        self.encoder = Encoder(self.settings, self.tokenizer, config.max_position_embeddings)
        self.backbone = load_backbone(self.settings.model, config, self.precision, self.device)
        slots = self.encoder.prefix_length or self.encoder.template.soft_slots
        self.prompt = build_prompt(prompt, slots, self.backbone, self.settings.seed)

    def fit(
        self,
        train: Rows,
        dev: Rows | None = None,
        *,
        on_step: Callable[[dict[str, Any]], object] | None = None,
    ) -> Self:
        """Train the prompt from where it stands. With `dev`, keep the best checkpoint on it.

        Afterwards `history` has one entry for each step, and `batches` each step's row numbers.
        `on_step` is called with each entry as it is made.
        """
        settings = self.settings
        rows = as_rows(train)
        examples = self._training_examples(rows, "train")
        self.encoder.check_fits(examples, settings.sequence_size)  # any rows may meet in some epoch
        dev_examples = None if dev is None else self._training_examples(as_rows(dev), "dev")

        def dev_accuracy() -> float:
            assert dev_examples is not None
            predicted = self._scores(dev_examples).argmax(1).tolist()
            hits = sum(p == e.label for p, e in zip(predicted, dev_examples, strict=True))
            return 100 * hits / len(dev_examples)

        embeddings = None
        if settings.sampling != "standard":
            embeddings = samplers.embed(
                rows, self.encoder.template.columns, settings.similarity_model, str(self.device)
            )
        steps = settings.steps_for(len(rows))
        self.batches = list(
            samplers.batches(
                len(rows), settings.batch_size, steps, settings.seed, settings.sampling, embeddings
            )
        )
        self.history = run_loop(
            self.prompt,
            lambda batch: self._backward([examples[i] for i in batch]),
            self.batches,
            steps=steps,
            learning_rate=settings.learning_rate or DEFAULT_RATES[settings.prompt],
            dev_accuracy=None if dev is None else dev_accuracy,
            eval_every=settings.eval_every or -(-len(rows) // settings.batch_size),
            progress=self.progress,
            on_step=on_step,
        )
        return self

    def backward(self, rows: Rows) -> float:
        """Add one batch's gradient to the prompt's, and return the batch's mean loss.

        Neighbouring rows share a sequence, `sequence_size` at a time.
        """
        return self._backward(self._training_examples(as_rows(rows), "rows"))

    def predict(self, rows: Rows) -> list[Any]:
        """The likeliest label of each row, in row order. Every row is read alone."""
        return [self.labels[i] for i in self.predict_proba(rows).to_numpy().argmax(1)]

    def predict_proba(self, rows: Rows) -> pd.DataFrame:
        """The softmax of the label words' log-probabilities, with one column for each label."""
        scores = self._scores(self._encode(as_rows(rows)))
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(scores.double().softmax(1).numpy(), index=index, columns=self.labels)

    def show(self, rows: Rows) -> SequenceView:
        """The sequences that these rows make: packed, if they have labels, as in training."""
        listed = as_rows(rows)
        labelled = all(self.settings.label_column in row for row in listed)
        examples = self.encoder.encode(listed, labelled=labelled)
        groups = self._groups(examples) if labelled else [[example] for example in examples]
        return SequenceView.of(groups, self.encoder)

    def _backward(self, examples: Sequence[Example]) -> float:
        if self.backbone.is_activation_checkpointing:
            raise ValueError(
                "The packed pass does not support gradient checkpointing. Turn it off on the "
                "backbone, and lower token_budget to save memory."
            )
        groups = self._groups(examples)
        for group in groups:
            self.encoder.check_fits(group, len(group))
        sequences = [
            packing.training_sequence(group, self.encoder.answers, self.encoder.prefix_length)
            for group in groups
        ]
        # The prompt's encoder runs once each way, however many passes the batch needs.
        encoded = self.prompt()
        vectors = encoded.detach().requires_grad_()
        total = torch.zeros((), device=self.device)
        for batch in self._passes(sequences):
            scores = answer_scores(self.backbone, vectors, batch, self.precision)
            loss = -scores.sum() / len(examples)
            loss.backward()
            total += loss.detach()
        encoded.backward(vectors.grad)
        return total.item()

    @torch.no_grad()
    def _scores(self, examples: Sequence[Example]) -> Tensor:
        """Each label word's log-probability after each example: (rows, labels)."""
        sequences = (
            packing.scoring_sequence(example, self.encoder.answers, self.encoder.prefix_length)
            for example in tqdm(
                examples, "Predicting", unit="row", leave=False, delay=2, disable=not self.progress
            )
        )
        vectors = self.prompt()
        scores: list[float] = []
        for batch in self._passes(sequences):
            scores += answer_scores(self.backbone, vectors, batch, self.precision).tolist()
        table = torch.tensor(scores).view(len(examples), len(self.labels))
        if not table.isfinite().all():
            raise FloatingPointError("The model gave non-finite scores; its prompt has diverged.")
        return table

    def _passes(self, sequences: Iterable[packing.TokenSequence]) -> Iterator[packing.Batch]:
        for group in packing.within_budget(sequences, self.token_budget):
            yield packing.collate(group, self.encoder.prefix_length > 0, self.device)

    def _groups(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        size = self.settings.sequence_size
        return [examples[i : i + size] for i in range(0, len(examples), size)]

    def _training_examples(self, rows: Sequence[Row], name: str) -> list[Example]:
        if self.settings.prompt == "none":
            raise ValueError('prompt="none" has nothing to train. Use predict, or another prompt.')
        if not rows:
            raise ValueError(f"{name} has no rows.")
        return self._encode(rows, labelled=True)

    def _encode(self, rows: Sequence[Row], *, labelled: bool = False) -> list[Example]:
        examples = self.encoder.encode(rows, labelled=labelled)
        self.encoder.check_fits(examples, 1)
        if cut := sum(example.truncated for example in examples):
            warnings.warn(
                f"{cut} of {len(rows)} rows were cut to max_length={self.settings.max_length}.",
                TruncationWarning,
                stacklevel=3,
            )
        return examples
