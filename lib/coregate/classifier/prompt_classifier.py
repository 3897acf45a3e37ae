"""The public face: rows -> template -> token ids and slots -> backbone -> label-word scores."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from coregate.classifier import export, loop, registry, samplers, saving
from coregate.classifier.building import build_modules
from coregate.classifier.checkpoint import CHECKPOINT_SECONDS, Checkpoint
from coregate.classifier.display import SequenceView
from coregate.classifier.encoding import Encoder, ExampleStream, TruncationWarning
from coregate.classifier.engine.budget import starting_budget, within_memory
from coregate.classifier.engine.heads import CausalHead, Dart, MaskedHead
from coregate.classifier.engine.loading import inspect_model, load_backbone
from coregate.classifier.engine.network import Network
from coregate.classifier.engine.packing import in_groups
from coregate.classifier.families import position_count
from coregate.classifier.resuming import checkpoint_key
from coregate.classifier.settings import MASKED_DEFAULTS, Settings
from coregate.classifier.tokens import suited_to
from coregate.data.rows import Row, Rows, as_rows, checked_weights, holds_labels
from coregate.models.prompts import embedding_width, is_masked
from coregate.models.sequence import Example
from coregate.utils.checks import alike, one_of, whole_number
from coregate.utils.devices import resolve_device
from coregate.utils.files import hub_commit
from coregate.utils.metrics import classification_metrics
from coregate.utils.progress import bar

T = TypeVar("T")
LONGEST_BY_DEFAULT = 8192  # positions for one example, about 6,000 words


class PromptClassifier:
    """A language model that classifies by scoring one word for each label.

    Args:
        model: A hub name or a folder, of any causal or masked language model.
        template: Literal text, `{column}`, `{soft}` (one trained vector each), `{sep}`,
            `{token:<s>}` for a special token, and one `{answer}`: the mask in a masked model, the
            end in a causal one.
        label_words: Each label's word or phrase. Its order is the order of the classes.
        device: A torch device, or "auto" for CUDA where there is one.
        revision: The branch, tag or commit of a hub model; by default its latest.
        token: The hub's access token, for a gated or private model.
        token_budget: Tokens in one forward pass; by default what suits the device. It is halved
            whenever the memory runs out. It affects the result only through rounding and dropout.
        gradient_checkpointing: Whether to save memory by computing each block again in the backward
            pass. It is switched on if a single sequence does not fit without it.
        progress: Whether to show progress bars.
        settings: Any other field of `Settings`, such as `sequence_size=2` for CoRe,
            `gate="trained"` for IGATE's gate, `prompt`, `epochs` or `learning_rate`.

    Unless they are given, four settings suit the model. `max_length` is its positions, shared among
    the examples of a sequence. `batch_size` is 32, or 8 in a masked model. `start_token` is on if
    the tokenizer has one, and `phrase_scoring` is "corrected" if a label has several tokens.

    `rows`, `train` and `dev` are each a list of dicts, a DataFrame, a `datasets.Dataset` or the
    path of a table. If the template reads one column, rows to predict may also be plain texts.
    Bad input raises ValueError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        template: str,
        label_words: Mapping[Any, str],
        *,
        device: str | torch.device = "auto",
        revision: str | None = None,
        token: str | None = None,
        token_budget: int | None = None,
        gradient_checkpointing: bool = False,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        for name in settings:
            one_of("argument", name, Settings.__annotations__)
        given = {name: value for name, value in settings.items() if value is not None}
        asked = Settings(model, template, label_words, **given)  # type: ignore[arg-type]
        asked.check_entries()
        self.labels = list(asked.label_words)
        self.device = resolve_device(device)
        self.precision = asked.computes_in
        if token_budget is not None:
            token_budget = whole_number("token_budget", token_budget)
        if not isinstance(gradient_checkpointing, bool):
            raise ValueError(
                f"gradient_checkpointing must be True or False, not {gradient_checkpointing!r}."
            )
        self.gradient_checkpointing = gradient_checkpointing
        self.progress = progress
        self.history: list[dict[str, Any]] = []
        self.batches: list[list[int]] = []
        self.resumed_at = 0

        hub = {"revision": revision, "token": token}
        config, self.tokenizer = inspect_model(asked.model, **hub)
        self.revision = hub_commit(asked.model, revision)
        self.settings = replace(asked, **_suited(asked, config, self.tokenizer) | given)
        self.encoder = Encoder(self.settings, self.tokenizer, config)
        self.backbone = load_backbone(
            asked.model, config, self.precision, self.device, asked.train_backbone, **hub
        )
        self.prompt, self.gate = build_modules(self.encoder, self.backbone)
        self.token_budget = token_budget or starting_budget(self.backbone, gradient_checkpointing)

        self.entries = registry.identities(asked)  # of a user's own, as they are now
        self._as_first_released = (
            replace(asked, **MASKED_DEFAULTS | given) if self.encoder.masked else asked
        )
        self.origin = saving.Origin(self.backbone)

    def __repr__(self) -> str:
        settings = self.settings.to_json(defaults=False)
        settings["label_words"] = self.settings.label_words
        shown = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        state = f"trained for {len(self.history)} steps" if self.history else "untrained"
        return f"<PromptClassifier, {state}: {shown}>"

    def fit(
        self,
        train: Rows,
        dev: Rows | None = None,
        *,
        weights: ArrayLike | None = None,
        on_step: Callable[[dict[str, Any]], object] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        keep_checkpoint: bool = False,
    ) -> Self:
        """Train from where the weights stand. With `dev`, keep the best checkpoint on it.

        Afterwards `history` has one entry for each step, and `batches` each step's row numbers.
        `on_step` is called with each entry as it is made. `weights` multiply the rows' losses.

        Every `checkpoint_seconds`, the run's state goes to `checkpoint_dir`, by default in the
        user's cache. A run with the same settings, rows and starting weights goes on from there.
        The file is deleted at the end, unless `keep_checkpoint`.
        """
        if holds_labels(dev):
            raise ValueError(
                "fit takes rows that hold their labels, and then dev rows. For fit(X, y) as in "
                "scikit-learn, use coregate.PromptEstimator."
            )
        rows, dev_rows = self._listed(train), None if dev is None else self._listed(dev)
        examples, dev_examples = self._for_fitting(rows, dev_rows, weights)
        batches = self._batches(rows, examples)
        key = checkpoint_key(self, self.settings, examples, dev_examples, batches)
        checkpoint = Checkpoint(checkpoint_dir, key, checkpoint_seconds, self.settings.model)
        if self._take_over_earlier_run(checkpoint, rows, dev_rows or [], examples, batches):
            examples, dev_examples = self._for_fitting(rows, dev_rows, weights)

        settings = self.settings
        validation = self._validation(dev_examples, len(rows)) if dev_examples else None
        self.batches, self.history = batches, []
        with self.network.training(with_backbone=settings.train_backbone):
            loop.train(
                self.optimizer(),
                lambda batch, progress: self._backward([examples[i] for i in batch], progress),
                batches,
                seed=settings.seed,
                validation=validation,
                progress=self.progress,
                on_step=on_step,
                checkpoint=checkpoint,
                history=self.history,
            )
        self.batches, self.resumed_at = batches[: len(self.history)], checkpoint.resumed_at
        if not keep_checkpoint:
            checkpoint.remove()
        return self

    def backward(self, rows: Rows) -> float:
        """Add one batch's gradient to whatever is trainable, and return the batch's mean loss.

        Neighbouring rows share a sequence, `sequence_size` at a time. Dropout is off, unless
        `backbone.train()` has been called.
        """
        examples = self._training_examples(self._listed(rows), "rows")
        for group in in_groups(examples, self.settings.sequence_size):
            self.encoder.check_fits(group, len(group))
        return self._backward(examples)

    def loss(self, rows: Rows) -> float:
        """The mean loss of the rows' labels, with each row read alone and dropout off."""
        return float(self.losses(rows).mean())

    def losses(self, rows: Rows) -> np.ndarray:
        """The same for each row: (rows,)."""
        examples = self._encode(self._listed(rows), labelled=True)
        if not examples:
            raise ValueError("There are no rows to take the loss of.")
        scores = self._scores(examples).view(len(examples), -1).double()
        if self.encoder.masked:  # its loss is among the label words alone
            scores = scores.log_softmax(1)
        return -scores[range(len(examples)), [e.label for e in examples]].numpy()

    def optimizer(self) -> torch.optim.Optimizer:
        """A new optimizer like the one that `fit` uses, at the peak learning rates."""
        added = self.added_parameters()
        if self.settings.learning_rate and not any(p.requires_grad for p in added):
            warnings.warn(
                "learning_rate has no effect without a prompt or a gate to train. "
                "The backbone's rate is backbone_learning_rate.",
                stacklevel=2,
            )
        self.origin.was_trained |= any(p.requires_grad for p in self.backbone.parameters())
        rate, backbone_rate = self.settings.peak_rate, self.settings.backbone_learning_rate
        return loop.build_optimizer(added, rate, self.backbone.parameters(), backbone_rate)

    def predict(self, rows: Rows, **options: Any) -> list[Any]:
        """The likeliest label of each row, in row order. `options` are those of `label_scores`."""
        return [self.labels[i] for i in self.label_scores(rows, **options).to_numpy().argmax(1)]

    def predict_proba(self, rows: Rows, **options: Any) -> pd.DataFrame:
        """The softmax of `label_scores`, with one column for each label."""
        scores = self.label_scores(rows, **options)
        probabilities = torch.tensor(scores.to_numpy()).softmax(1).numpy()
        return pd.DataFrame(probabilities, index=scores.index, columns=self.labels)

    def label_scores(
        self,
        rows: Rows,
        *,
        demonstrations: Rows | None = None,
        gate_values: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Each label's log-probability in a causal model, or its logit at a mask.

        No row sees another. `demonstrations` are labelled rows that a causal model reads before
        every row, each with its own copy of the prompt. `gate_values` replaces the rows' own: one
        for all, one for each channel, or (rows, D).
        """
        shown = self._demonstrations(demonstrations)
        examples = ExampleStream(rows, self.encoder, shown)
        gates = None if gate_values is None else self._given_gates(gate_values, len(examples))
        scores = self._within_memory(lambda net: net.scores(self._with_bar(examples), gates, shown))
        self._warn_of_cuts(examples.truncated, len(examples))
        index = rows.index if isinstance(rows, pd.DataFrame | pd.Series) else None
        by_label = (scores.view(-1, len(self.labels)) - self._phrase_costs()).double().numpy()
        return pd.DataFrame(by_label, index=index, columns=self.labels)

    def gate_values(self, rows: Rows) -> np.ndarray:
        """The weight that the gate gives each channel of each row's prompt: (rows, D)."""
        self._need_gate()
        examples = self._encode(self._listed(rows))
        return self._within_memory(lambda net: net.gate_values(self._with_bar(examples))).numpy()

    def show(self, rows: Rows) -> SequenceView:
        """The sequences that these rows make: packed, if they have labels, as in training."""
        listed = self._listed(rows)
        labelled = all(alike(self.settings.label_column, row) for row in listed)
        examples = self.encoder.encode(listed, labelled=labelled)
        groups = in_groups(examples, self.settings.sequence_size if labelled else 1)
        return SequenceView.of(groups, self.encoder)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one folder that `load` reads. It holds the backbone only if that was trained."""
        saving.save(self, Path(folder).expanduser())

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        check_code: bool = True,
        **options: Any,
    ) -> Any:
        """Read what `save` wrote, or what a `SimpleClassifier`'s did.

        `model` is where a frozen backbone is, if that has moved. `check_code=False` accepts a
        registered entry whose code has changed. `options` are further arguments, such as `device`.
        """
        return saving.load(cls, folder, model, check_code, options)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload what `save` writes to the Hugging Face hub, and return the commit's hash."""
        if Path(self.settings.model).is_dir() and not self.origin.differs_from(self.backbone):
            raise ValueError(
                f"This model's frozen backbone is the folder {self.settings.model!r}, which nobody "
                "else could load. Put the backbone on the hub, and load this model with model= "
                "its name."
            )
        return export.upload(self.save, repo_id, private, token)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        **options: Any,
    ) -> Any:
        """Load a model from the hub or from a folder. `options` are those of `load`."""
        return cls.load(export.download(os.fspath(name), revision, token), token=token, **options)

    def export_peft(self, folder: str | os.PathLike[str]) -> None:
        """Write a PEFT adapter. The prompt must stand at the front of a frozen causal model."""
        if self.gate is not None:
            raise export.not_for_peft("a gate makes the prompt differ by row, and PEFT's is fixed")
        if self.origin.differs_from(self.backbone):
            raise export.not_for_peft(
                "the prompt needs the backbone that was trained with it, and an adapter holds none"
            )
        vectors, path = self.network.without_dropout().prompt(), Path(folder).expanduser()
        export.write_adapter(path, self.encoder, vectors, self.backbone, self.revision)

    @torch.no_grad()
    def nearest_tokens(self, k: int = 5) -> pd.DataFrame:
        """For each soft vector, the `k` tokens whose embeddings are nearest to it by cosine."""
        vectors = self.network.without_dropout().prompt()
        if vectors.ndim != 2 or not len(vectors):
            raise ValueError(f"prompt={self.settings.prompt!r} has no vectors among the words'.")
        words = self.backbone.get_input_embeddings().weight[: len(self.tokenizer)]
        cosines = nn.functional.normalize(vectors) @ nn.functional.normalize(words.float()).T
        nearest = cosines.topk(min(whole_number("k", k), len(words))).indices.tolist()
        tokens = [[self.tokenizer.decode([token]) for token in row] for row in nearest]
        ranks = range(1, len(tokens[0]) + 1)
        return pd.DataFrame(tokens, columns=ranks).rename_axis(index="soft vector", columns="rank")

    @property
    def text_columns(self) -> list[str]:
        """The columns that the template reads."""
        return list(self.encoder.template.columns)

    @property
    def trained_parameters(self) -> int:
        """How many numbers training changes, in the prompt, the gate and the backbone."""
        weights = [*self.added_parameters(), *self.backbone.parameters()]
        return sum(weight.numel() for weight in weights if weight.requires_grad)

    @property
    def network(self) -> Network:
        """`prompt`, `gate` and `backbone` as they now are, joined into one forward pass."""
        settings, encoder = self.settings, self.encoder
        criterion = registry.lookup("loss", settings.loss)
        head: CausalHead | MaskedHead
        if encoder.masked:
            dart = Dart(
                first_label=encoder.slots,
                mask_token=self.tokenizer.mask_token_id,
                masking=settings.fluency_masking,
                weight=settings.fluency_weight,
            )
            tokens = [token for (token,) in encoder.answers]
            head = MaskedHead(self.backbone, tokens, dart if encoder.copied else None, criterion)
        else:
            head = CausalHead(
                self.backbone,
                encoder.answers,
                prefix_length=encoder.prefix_length,
                sequence_size=settings.sequence_size,
                objective=settings.objective,
                context=registry.lookup("context", settings.context),
                criterion=criterion,
            )
        return Network(
            self.prompt,
            self.gate,
            head,
            placeholder=encoder.placeholder,
            precision=self.precision,
            token_budget=self.token_budget,
            gradient_checkpointing=self.gradient_checkpointing,
            rotate_prefix=settings.rotate_prefix,
        )

    def added_parameters(self) -> list[Tensor]:
        """The prompt's and the gate's."""
        return [*self.prompt.parameters(), *([] if self.gate is None else self.gate.parameters())]

    def _for_fitting(
        self, rows: list[Row], dev: list[Row] | None, weights: ArrayLike | None
    ) -> tuple[list[Example], list[Example]]:
        """The training rows and the dev rows as examples, once they are known to be usable."""
        examples = self._training_examples(rows, "train")
        if weights is not None:
            weighed = zip(examples, checked_weights(weights, len(rows)), strict=True)
            examples = [replace(example, weight=weight) for example, weight in weighed]
        self.encoder.check_readable(examples)
        self.encoder.check_fits(examples, self.settings.sequence_size)  # any rows may meet
        return examples, [] if dev is None else self._training_examples(dev, "dev")

    def _take_over_earlier_run(
        self,
        checkpoint: Checkpoint,
        rows: list[Row],
        dev: list[Row],
        examples: list[Example],
        batches: list[list[int]],
    ) -> bool:
        """A run that 0.1.0 began keeps that version's defaults, which this classifier takes on."""
        if self._as_first_released == self.settings or not checkpoint.has_only_others():
            return False
        with suppress(ValueError):  # these rows may not suit those defaults at all
            earlier = Encoder(self._as_first_released, self.tokenizer, self.backbone.config)
            then = zip(earlier.encode(rows, labelled=True), examples, strict=True)
            train = [replace(example, weight=now.weight) for example, now in then]
            dev_examples = earlier.encode(dev, labelled=True)
            if checkpoint.take_over(
                checkpoint_key(self, earlier.settings, train, dev_examples, batches)
            ):
                self.settings, self.encoder = earlier.settings, earlier
                return True
        return False

    def _batches(self, rows: Sequence[Row], examples: Sequence[Example]) -> list[list[int]]:
        """The row numbers of every step."""
        settings, texts = self.settings, samplers.joined(rows, self.encoder.template.columns)
        known = samplers.TrainingRows(
            np.array([example.label for example in examples]),
            texts,
            lambda: samplers.embed(
                texts, settings.similarity_model, str(self.device), self.progress
            ),
        )
        steps = settings.steps_for(len(rows))
        batches = samplers.batches(
            known, settings.batch_size, steps, settings.seed, settings.sampling
        )
        bar_options = {"desc": "Sampling", "unit": "batch", "total": steps, "delay": 2}
        return list(bar(batches, visible=self.progress, **bar_options))

    def _backward(self, examples: Sequence[Example], progress: float = 0.0) -> float:
        return self._within_memory(lambda net: net.backward(examples, progress), training=True)

    def _scores(self, examples: Sequence[Example]) -> Tensor:
        return self._within_memory(lambda network: network.scores(examples))

    def _phrase_costs(self) -> Tensor | float:
        if self.settings.phrase_scoring == "sum" or self.encoder.masked:
            return 0.0
        (empty,) = self.encoder.encode([dict.fromkeys(self.encoder.template.columns, "N/A")])
        return self._within_memory(lambda network: network.phrase_costs(empty))

    def _within_memory(self, work: Callable[[Network], T], *, training: bool = False) -> T:
        result, fitting = within_memory(self.network, work, training=training)
        self.token_budget = fitting.token_budget
        self.gradient_checkpointing = fitting.gradient_checkpointing
        return result

    def _validation(self, examples: Sequence[Example], training_rows: int) -> loop.Validation:
        settings, classes = self.settings, len(self.labels)
        labels: list[Any] = [example.label for example in examples]

        def score() -> float:
            predicted = (self._scores(examples).view(-1, classes) - self._phrase_costs()).argmax(1)
            return classification_metrics(predicted.tolist(), labels, classes)[settings.dev_metric]

        every = settings.eval_every or settings.steps_per_epoch(training_rows)
        return loop.Validation(f"dev_{settings.dev_metric}", score, every, settings.patience)

    def _demonstrations(self, rows: Rows | None) -> list[Example]:
        listed = [] if rows is None else self._listed(rows)
        if listed and self.encoder.masked:
            raise ValueError(
                f"Demonstrations need a causal model, and {self.settings.model!r} is a masked one."
            )
        try:
            return self._encode(listed, labelled=True)
        except ValueError as error:
            raise ValueError(f"In the demonstrations: {error}") from error

    def _need_gate(self) -> None:
        if self.gate is None:
            raise ValueError('There are no gate values, because this model has gate="none".')

    def _given_gates(self, values: ArrayLike, rows: int) -> Tensor:
        self._need_gate()
        shape: tuple[int, ...] = (rows, embedding_width(self.backbone))
        if np.ndim(values) == 3:
            shape = (rows, self.encoder.gated, shape[1])
        try:
            gates = torch.tensor(np.asarray_chkfinite(values, np.float32).copy()).expand(shape)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"gate_values must be finite numbers: one, {shape[-1]} or {shape}. {error}"
            ) from error
        return gates

    def _with_bar(self, examples: Iterable[Example]) -> Iterable[Example]:
        return bar(examples, visible=self.progress, desc="Predicting", unit="row", delay=2)

    def _listed(self, rows: Rows) -> list[Row]:
        return as_rows(rows, self.encoder.template.columns)

    def _training_examples(self, rows: Sequence[Row], name: str) -> list[Example]:
        if not self.settings.trains:
            raise ValueError(
                'prompt="none" has nothing to train. Use predict, another prompt, or '
                "train_backbone=True."
            )
        if not rows:
            raise ValueError(f"{name} has no rows.")
        return self._encode(rows, labelled=True)

    def _encode(self, rows: Sequence[Row], *, labelled: bool = False) -> list[Example]:
        examples = self.encoder.encode(rows, labelled=labelled)
        self.encoder.check_fits(examples, 1)
        self._warn_of_cuts(sum(example.truncated for example in examples), len(rows))
        return examples

    def _warn_of_cuts(self, cut: int, rows: int) -> None:
        if cut:
            message = f"{cut} of {rows} rows were cut to max_length={self.settings.max_length}."
            warnings.warn(message, TruncationWarning, stacklevel=3)


def _suited(settings: Settings, config: Any, tokenizer: Any) -> dict[str, Any]:
    """The settings that depend on the model, where they are not given."""
    size = settings.sequence_size
    suited: dict[str, Any] = {"max_length": min(position_count(config) // size, LONGEST_BY_DEFAULT)}
    if is_masked(config):
        return suited | {"batch_size": max(size, MASKED_DEFAULTS["batch_size"])}
    return suited | suited_to(tokenizer, settings.template, settings.label_words)
