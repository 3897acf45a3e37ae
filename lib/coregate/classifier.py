"""The public face: rows -> template -> token ids and slots -> backbone -> label-word scores."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from coregate import registry
from coregate.checks import whole_number
from coregate.data import samplers
from coregate.data.encoding import Encoder, TruncationWarning
from coregate.data.rows import Row, Rows, as_rows, checked_weights, holds_labels
from coregate.data.stream import ExampleStream
from coregate.devices import resolve_device, resolve_precision
from coregate.display import SequenceView
from coregate.engine.budget import starting_budget, within_memory
from coregate.engine.causal import CausalHead
from coregate.engine.loading import load_backbone
from coregate.engine.masked import Dart, MaskedHead
from coregate.engine.network import Network
from coregate.engine.packing import in_groups
from coregate.export import adapter, hub
from coregate.export import folder as saved
from coregate.metrics import classification_metrics
from coregate.models.backbone import fingerprint, hub_commit, inspect_model
from coregate.models.families import embedding_width, is_masked
from coregate.models.gate import UNTRAINED_GATES, build_gate
from coregate.models.prompts import build_prompt
from coregate.models.sequence import Example
from coregate.progress import bar
from coregate.settings import MASKED_DEFAULTS, Settings
from coregate.spelling import alike
from coregate.training import loop
from coregate.training.checkpoint import CHECKPOINT_SECONDS, Checkpoint, run_key

T = TypeVar("T")


class PromptClassifier:
    """A language model that classifies by scoring one word for each label.

    Args:
        model: A hub name or a folder, of any causal or masked language model.
        template: Literal text, `{column}`, `{soft}` (one trained vector each), `{sep}`,
            `{token:<s>}` for a special token, and one `{answer}`: the mask in a masked model, the
            end in a causal one.
        label_words: Each label's word or phrase. Its order is the order of the classes.
        label_column: The column that holds the labels.
        prompt: "p-tuning", "softprompt", "prefix", "dart", or "none" for text alone.
        prefix_length: The key/value slots that a prefix puts before each example.
        rotate_prefix: Whether a rotary model, such as Llama, rotates those keys by their positions.
        sequence_size: CoRe's s, the examples in one training sequence. 1 is plain prompt tuning.
        objective: Which of CoRe's gradients count: "core" (all), "attuning", "filtering", or
            "exact" for those of the paper's Appendix A.
        context: What a packed example sees of those before it: "full", or the controls "none" and
            "random-labels".
        loss: "cross-entropy", which both papers use.
        sampling: Who shares a sequence: "standard" (random), or at s = 2 by similarity: "max",
            "max_10pct", "min_10pct" or "min".
        similarity_model: The sentence-transformers model that measures that similarity.
        gate: IGATE's gate on the prompt: "none", "trained", the controls "frozen" and "constant",
            or the ablations "no-cnn", "no-sigmoid" and "no-dense".
        train_backbone: Whether to fine-tune the language model too, with its dropout.
        fluency_weight: The weight of DART's fluency loss.
        fluency_masking: The share of the text's tokens that this loss hides.
        epochs: Passes over the training rows; 30 unless `steps` is given.
        steps: Optimizer steps, in place of `epochs`.
        eval_every: Steps between evaluations on `dev`; one epoch by default.
        dev_metric: What chooses the checkpoint: "accuracy", or "f1" of the second of two labels.
        patience: Stop after this many evaluations without a gain; by default, never.
        batch_size: Examples in a step, whatever the sequence size: 32, or 8 in a masked model.
        learning_rate: The peak rate of the prompt and the gate. By default the CoRe paper's for
            this prompt on GPT2-XL, or IGATE's if the backbone is trained.
        backbone_learning_rate: The backbone's peak rate.
        max_length: Positions for one example: 256, or 128 in a masked model. An example's longest
            field loses its end until it fits.
        tokenization: "joined" gives the template's pieces the tokens that they have in the whole
            text. "separate", as in saved models of format 1, makes each piece a text of its own.
        seed: Decides the initial prompt and gate, the order of the rows, and dropout.
        precision: "fp32", "bf16", or "auto" for bf16 where the hardware has it.
        device: A torch device, or "auto" for CUDA where there is one.
        revision: The branch, tag or commit of a hub model; by default its latest.
        token_budget: Tokens in one forward pass; by default what suits the device and its free
            memory. It is halved whenever the memory runs out. Of the result it moves only rounding
            and which units dropout drops.
        gradient_checkpointing: Whether to save memory by computing each block again in the backward
            pass. It is switched on if a single sequence does not fit without it.
        progress: Whether to show progress bars.

    `prompt`, `gate`, `sampling` and `loss` also take any name given to `coregate.register`.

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
        label_column: str = Settings.label_column,
        prompt: str = Settings.prompt,
        prefix_length: int = Settings.prefix_length,
        rotate_prefix: bool = Settings.rotate_prefix,
        sequence_size: int = Settings.sequence_size,
        objective: str = Settings.objective,
        context: str = Settings.context,
        loss: str = Settings.loss,
        sampling: str = Settings.sampling,
        similarity_model: str = Settings.similarity_model,
        gate: str = Settings.gate,
        train_backbone: bool = Settings.train_backbone,
        fluency_weight: float = Settings.fluency_weight,
        fluency_masking: float = Settings.fluency_masking,
        epochs: int | None = None,
        steps: int | None = None,
        eval_every: int | None = None,
        dev_metric: str = Settings.dev_metric,
        patience: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        backbone_learning_rate: float = Settings.backbone_learning_rate,
        max_length: int | None = None,
        tokenization: str = Settings.tokenization,
        seed: int = Settings.seed,
        precision: str = Settings.precision,
        device: str | torch.device = "auto",
        revision: str | None = None,
        token_budget: int | None = None,
        gradient_checkpointing: bool = False,
        progress: bool = True,
    ) -> None:
        arguments = locals()
        given = {name: arguments[name] for name in Settings.__annotations__}
        by_model = {name: value for name, value in MASKED_DEFAULTS.items() if given[name] is None}
        settings = Settings(**{name: given[name] for name in given.keys() - by_model.keys()})
        self.labels = list(settings.label_words)
        self.device = resolve_device(device)
        self.precision = resolve_precision(precision, self.device)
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

        config, self.tokenizer = inspect_model(settings.model, revision)
        self.revision = hub_commit(settings.model, revision)
        if is_masked(config) and settings.sequence_size == 1:  # the encoder refuses other sizes
            settings = replace(settings, **by_model)
        self.settings = settings
        self.encoder = Encoder(settings, self.tokenizer, config)
        self.backbone = load_backbone(
            settings.model, config, self.precision, self.device, settings.train_backbone, revision
        )
        self.prompt, self.gate = self._new_modules()
        self.registered = registry.versions(settings)  # of a user's own entries, as they are now
        self.token_budget = token_budget or starting_budget(self.backbone, gradient_checkpointing)

    def __repr__(self) -> str:
        settings = self.settings.to_json(defaults=False) | {
            "label_words": self.settings.label_words
        }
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
        settings = self.settings
        rows = self._listed(train)
        examples = self._training_examples(rows, "train")
        if weights is not None:
            weighed = zip(examples, checked_weights(weights, len(rows)), strict=True)
            examples = [replace(example, weight=weight) for example, weight in weighed]
        self.encoder.check_fits(examples, settings.sequence_size)  # any rows may meet in some epoch
        dev_examples = [] if dev is None else self._training_examples(self._listed(dev), "dev")
        validation = None if dev is None else self._validation(dev_examples, len(rows))

        batches = self._batches(rows, examples)
        work = [[e.ids, e.label] for e in examples + dev_examples]
        run: list[Any] = [
            settings.to_json(defaults=False),
            fingerprint(self.backbone),
            work,
            batches,
        ]
        if versions := registry.versions(settings):
            run.append(versions)
        if any(example.weight != 1 for example in examples):
            run.append([example.weight for example in examples])
        if by_hand := self._frozen_or_thawed():
            run.append({"frozen or thawed": by_hand})
        key = run_key(run, self._added_parameters())
        checkpoint = Checkpoint(checkpoint_dir, key, checkpoint_seconds, settings.model)
        self.batches, self.history = batches, []
        with self.network.dropout(True, in_backbone=settings.train_backbone):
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
        added = self._added_parameters()
        if self.settings.learning_rate and not any(p.requires_grad for p in added):
            warnings.warn(
                "learning_rate has no effect without a prompt or a gate to train. "
                "The backbone's rate is backbone_learning_rate.",
                stacklevel=2,
            )
        rates = self.settings.peak_rate, self.settings.backbone_learning_rate
        return loop.build_optimizer(added, rates[0], self.backbone.parameters(), rates[1])

    def predict(
        self,
        rows: Rows,
        *,
        demonstrations: Rows | None = None,
        gate_values: ArrayLike | None = None,
    ) -> list[Any]:
        """The likeliest label of each row, in row order. No row sees another."""
        found = self.predict_proba(rows, demonstrations=demonstrations, gate_values=gate_values)
        return [self.labels[i] for i in found.to_numpy().argmax(1)]

    def predict_proba(
        self,
        rows: Rows,
        *,
        demonstrations: Rows | None = None,
        gate_values: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """The softmax of the label words' log-probabilities, with one column for each label.

        `demonstrations` are labelled rows that a causal model reads before every row, each with its
        own copy of the prompt. `gate_values` replaces the rows' own: one for all, one for each
        channel, or (rows, D).
        """
        scores = self.label_scores(rows, demonstrations=demonstrations, gate_values=gate_values)
        probabilities = torch.tensor(scores.to_numpy()).softmax(1).numpy()
        return pd.DataFrame(probabilities, index=scores.index, columns=self.labels)

    def label_scores(
        self,
        rows: Rows,
        *,
        demonstrations: Rows | None = None,
        gate_values: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """The same before the softmax: a causal model's log-probabilities, or a mask's logits."""
        shown = self._demonstrations(demonstrations)
        examples = ExampleStream(rows, self.encoder, shown)
        gates = None if gate_values is None else self._given_gates(gate_values, len(examples))
        scores = self._within_memory(lambda net: net.scores(self._with_bar(examples), gates, shown))
        self._warn_of_cuts(examples.truncated, len(examples))
        index = rows.index if isinstance(rows, pd.DataFrame | pd.Series) else None
        by_label = scores.view(-1, len(self.labels)).double().numpy()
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
        for (name, module), rebuilt in zip(self._modules.items(), self._new_modules(), strict=True):
            saved.check_rebuildable(name, module, rebuilt)
        parts = self._modules, self.backbone, self.tokenizer, self.revision, self.history
        saved.write(Path(folder).expanduser(), self.settings, self.registered, *parts)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        precision: str | None = None,
        device: str | torch.device = "auto",
        token_budget: int | None = None,
        progress: bool = True,
    ) -> Self:
        """Read what `save` wrote. `model` is where its frozen backbone is, if that has moved."""
        stored = saved.read(Path(folder).expanduser())
        options = stored.backbone_arguments(None if model is None else os.fspath(model))
        options |= {"device": device, "token_budget": token_budget, "progress": progress}
        options |= {"precision": precision} if precision else {}
        try:
            self = cls(**vars(stored.settings) | options)
        except ValueError as error:
            hint = " If its backbone has moved, give the new place as model=." * (
                not stored.included
            )
            raise ValueError(f"Cannot load the saved model {folder}.{hint} {error}") from error
        stored.restore(self._modules, self.backbone)
        if not self.encoder.pieces.needs_joining:  # then both ways give the same tokens
            self.settings = replace(self.settings, tokenization=Settings.tokenization)
        if stored.included:  # the name of the backbone's subfolder lasts only until the next save
            self.settings = replace(self.settings, model=stored.settings.model)
            self.revision = stored.revision
        self.history = stored.history
        return self

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload what `save` writes to the Hugging Face hub, and return the commit's hash."""
        return hub.upload(self.save, self.settings, repo_id, private, token=token)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the hub or from a folder. `options` are those of `load`."""
        return cls.load(hub.download(os.fspath(name), revision, token=token), **options)

    def export_peft(self, folder: str | os.PathLike[str]) -> None:
        """Write a PEFT adapter. The prompt must stand at the front of a frozen causal model."""
        vectors = self.network.without_dropout().prompt()
        parts = vectors, self.backbone, self.revision, self.gate is not None
        adapter.write(Path(folder).expanduser(), self.settings, *parts)

    @property
    def trained_parameters(self) -> int:
        """How many numbers training changes, in the prompt, the gate and the backbone."""
        weights = [*self._added_parameters(), *self.backbone.parameters()]
        return sum(weight.numel() for weight in weights if weight.requires_grad)

    @property
    def network(self) -> Network:
        """`prompt`, `gate` and `backbone` as they now are, joined into one forward pass."""
        settings, encoder = self.settings, self.encoder
        criterion = registry.lookup("loss", settings.loss)
        head: CausalHead | MaskedHead
        if encoder.masked:
            fluency = settings.fluency_masking, settings.fluency_weight
            dart = Dart(encoder.slots, self.tokenizer.mask_token_id, *fluency)
            tokens = [token for (token,) in encoder.answers]
            head = MaskedHead(self.backbone, tokens, dart if encoder.copied else None, criterion)
        else:
            sizes = encoder.prefix_length, settings.sequence_size
            method = settings.objective, registry.lookup("context", settings.context)
            head = CausalHead(self.backbone, encoder.answers, *sizes, *method, criterion)
        parts = self.prompt, self.gate, head, encoder.placeholder
        memory = self.token_budget, self.gradient_checkpointing
        return Network(*parts, self.precision, *memory, settings.rotate_prefix)

    @property
    def _modules(self) -> dict[str, nn.Module | None]:
        return {"prompt": self.prompt, "gate": self.gate}

    def _new_modules(self) -> tuple[nn.Module, nn.Module | None]:
        """The prompt and the gate that the settings name, untrained and with dropout off."""
        settings, encoder, width = self.settings, self.encoder, embedding_width(self.backbone)
        slots = encoder.prefix_length or encoder.slots
        prompt = build_prompt(settings.prompt, slots, encoder.copied, self.backbone, settings.seed)
        return prompt, build_gate(settings.gate, width, encoder.gated, settings.seed, self.device)

    def _batches(self, rows: Sequence[Row], examples: Sequence[Example]) -> list[list[int]]:
        """The row numbers of every step."""
        settings, columns = self.settings, self.encoder.template.columns
        known = samplers.TrainingRows(
            np.array([example.label for example in examples]),
            samplers.joined(rows, columns),
            lambda: samplers.embed(rows, columns, settings.similarity_model, str(self.device)),
        )
        schedule = settings.batch_size, settings.steps_for(len(rows)), settings.seed
        batches = samplers.batches(known, *schedule, settings.sampling)
        look = {"desc": "Sampling", "unit": "batch", "total": schedule[1], "delay": 2}
        return list(bar(batches, visible=self.progress, **look))

    def _backward(self, examples: Sequence[Example], progress: float = 0.0) -> float:
        return self._within_memory(
            lambda network: network.backward(examples, progress), training=True
        )

    def _scores(self, examples: Sequence[Example]) -> Tensor:
        return self._within_memory(lambda network: network.scores(examples))

    def _within_memory(self, work: Callable[[Network], T], *, training: bool = False) -> T:
        result, fitting = within_memory(self.network, work, training=training)
        self.token_budget = fitting.token_budget
        self.gradient_checkpointing = fitting.gradient_checkpointing
        return result

    def _validation(self, examples: Sequence[Example], training_rows: int) -> loop.Validation:
        settings, classes = self.settings, len(self.labels)
        labels: list[Any] = [example.label for example in examples]

        def score() -> float:
            predicted = self._scores(examples).view(-1, classes).argmax(1)
            return classification_metrics(predicted.tolist(), labels, classes)[settings.dev_metric]

        every = settings.eval_every or settings.steps_per_epoch(training_rows)
        return loop.Validation(f"dev_{settings.dev_metric}", score, every, settings.patience)

    def _added_parameters(self) -> list[Tensor]:
        return [p for m in self._modules.values() if m is not None for p in m.parameters()]

    def _frozen_or_thawed(self) -> list[str]:
        """The weights whose `requires_grad` is not what the settings make it."""
        usual = {"prompt": True, "backbone": self.settings.train_backbone}
        usual["gate"] = self.settings.gate not in UNTRAINED_GATES
        return [
            f"{part}.{name}"
            for part, module in (self._modules | {"backbone": self.backbone}).items()
            if module is not None
            for name, weight in module.named_parameters()
            if weight.requires_grad != usual[part]
        ]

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
