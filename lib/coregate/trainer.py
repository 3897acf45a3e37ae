"""CoRe for `transformers.Trainer`: the neighbours in a training batch share a sequence.

The rows are joined where they enter the model's decoder, and parted again where they leave it.
So the collator, PEFT's prompt, the model's loss and `Trainer`'s counts all see ordinary rows.

This file needs nothing else of coregate, so you may copy it into your own project.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

UNSCORED = -100
COLUMNS = {"input_ids", "attention_mask", "labels"}
ENCODER_FILE = "prompt_encoder.safetensors"
# These change how the decoder is called, or spread one call over several devices.
REFUSED_OPTIONS = ("torch_compile", "use_liger_kernel", "parallelism_config", "fsdp", "deepspeed")
# These PEFT methods work on a whole row, so that a later row would not get its own share.
REFUSED_METHODS = (
    *("PREFIX_TUNING", "CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING"),
    *("POLY", "XLORA", "LILY", "SHADOW"),
)


class CoReTrainer(Trainer):
    """A `Trainer` that joins each `sequence_size` rows of a training batch, without their padding.

    A later row reads the earlier ones with their answers, and every scored token counts equally in
    the loss. Evaluation and prediction read each row alone. At `sequence_size=1` it is `Trainer`.
    The log's `joined_rows` is the share of the rows so far that had a partner.

    The model is a causal one: plain, or from PEFT. Rows have `input_ids` and `labels`, where -100
    marks what is not scored. `sampler` is a torch `Sampler` that decides who the neighbours are.
    """

    def __init__(
        self, *args: Any, sequence_size: int = 2, sampler: Any = None, **kwargs: Any
    ) -> None:
        whole = isinstance(sequence_size, Integral) and not isinstance(sequence_size, bool)
        if not whole or sequence_size < 1:
            raise ValueError(f"sequence_size must be 1 or more, not {sequence_size!r}.")
        super().__init__(*args, **kwargs)
        self.sequence_size, self.sampler = int(sequence_size), sampler
        self._is_joining = False
        _check_model(self.model)
        if self.sequence_size > 1:
            _check_joinable(self)
        if sampler is not None:
            _check_sampler(self)
        self._epochs = _Epochs(self.sequence_size, sampler)
        self.add_callback(self._epochs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer.train`, unless there is nothing to train."""
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise ValueError(
                "The model has no weight to train. Load a saved adapter with is_trainable=True."
            )
        return super().train(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return super()._get_train_sampler(*args, **kwargs) if self.sampler is None else self.sampler

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """One step's batches, and the number of tokens that are scored in them."""
        _check_batch_size(self)  # auto_find_batch_size may have lowered it
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if any(batch.get("labels") is None for batch in batches):
            raise ValueError(
                "The training rows have no `labels`. Give each row a copy of its input_ids, with "
                "-100 for the tokens that are not scored."
            )
        if self.sequence_size == 1:
            self._epochs.count.update(scored=sum(bool((b["labels"] >= 0).any()) for b in batches))
            return batches, count

        by_batch = [_tokens_and_labels(batch, _prompt_length(self.model))[1] for batch in batches]
        scored = sum(int((labels != UNSCORED).sum()) for labels in by_batch)
        self._epochs.count.update(scored=scored)
        if count is None:
            return batches, None
        total = torch.tensor(scored, device=device)
        if self.args.average_tokens_across_devices:
            total = self.accelerator.gather(total).sum()
        elif self.args.n_gpu > 1:
            total = total / self.args.n_gpu
        return batches, total.expand_as(count)  # DataParallel takes one copy for each GPU

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """`Trainer`'s step, with the rows joined inside the decoder."""
        # Logits at the unscored positions are needed only if other code than Trainer's reads them.
        with_a_loss = {kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)}
        has_own_loss = with_a_loss != {CoReTrainer, Trainer} or self.compute_loss_func is not None
        with self._joining(inputs, all_logits=has_own_loss) as rows:
            return super().training_step(model, rows, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loss. Called from a loop of your own, it joins the rows too."""
        with self._joining(inputs, all_logits=True) as rows:
            return super().compute_loss(model, rows, *args, **kwargs)

    @contextmanager
    def _joining(self, inputs: Any, all_logits: bool) -> Iterator[Any]:
        """Within the block the model joins the rows that this yields, except in evaluation."""
        if self.sequence_size == 1 or self._is_joining or not torch.is_grad_enabled():
            yield inputs
            return
        prompt = _prompt_length(self.model)
        is_token, labels = _tokens_and_labels(self._prepare_inputs(inputs), prompt)
        inputs = {**inputs, "attention_mask": is_token[:, prompt:].long()}
        inputs["labels"] = labels[:, prompt:]

        scored = None if all_logits or self.args.n_gpu > 1 else labels[:, 1:] != UNSCORED
        # A CPU pays for all padding, and a GPU for each pass. Processes must all take one pass.
        fill = 0.0 if self.args.world_size > 1 else 0.9 if is_token.is_cpu else 0.7
        joiner = _Joiner(self.sequence_size, _positions(self.model), fill, is_token, scored)

        with ExitStack() as hooks:
            decoder = _decoder(self.model)
            hooks.enter_context(decoder.register_forward_pre_hook(joiner.join, with_kwargs=True))
            hooks.enter_context(decoder.register_forward_hook(joiner.part))
            if scored is not None:  # the model shifts its labels by one, so the first is unused
                targets = nn.functional.pad(labels[:, 1:][scored], (1, 0), value=UNSCORED)[None]
                if prompt:  # PEFT lengthens each row's labels, so ours go in after it has done so
                    hook = self.model.get_base_model().register_forward_pre_hook(
                        lambda _, args, kwargs: (args, kwargs | {"labels": targets}),
                        with_kwargs=True,
                    )
                    hooks.enter_context(hook)
                else:
                    inputs["labels"] = targets
            hooks.callback(setattr, self, "_is_joining", False)
            self._is_joining = True
            yield inputs
        if not joiner.passes:
            raise ValueError(
                f"CoReTrainer cannot reach the decoder of {type(self.model).__name__}."
            )
        self._epochs.count.update(rows=len(labels), joined=sum(joiner.joined.values()))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """`Trainer`'s log, with the share of the rows that were joined."""
        if self._epochs.count["rows"] and logs.keys() & {"loss", "train_loss"}:
            logs["joined_rows"] = self._epochs.count["joined"] / self._epochs.count["rows"]
        super().log(logs, *args, **kwargs)

    # PEFT saves only the output of P-tuning's encoder, and loads that as the encoder's input.
    # So a checkpoint also gets the encoder itself.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and _method(self.model) == "P_TUNING" and self.args.should_save:
            weights = self.model.prompt_encoder.state_dict()
            path = Path(output_dir or self.args.output_dir) / ENCODER_FILE
            save_file({name: weight.clone() for name, weight in weights.items()}, path)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._load_encoder(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_encoder(self.state.best_model_checkpoint)

    def _load_encoder(self, checkpoint: str) -> None:
        if _method(self.model) != "P_TUNING":
            return
        if not (Path(checkpoint) / ENCODER_FILE).exists():
            raise ValueError(
                f"{checkpoint} lacks P-tuning's encoder, so training cannot go on from it. "
                "It still predicts, through PeftModel.from_pretrained."
            )
        self.model.prompt_encoder.load_state_dict(load_file(Path(checkpoint) / ENCODER_FILE))


class _Joiner:
    """Two hooks on a decoder: one joins the rows that enter it, and one parts them as they leave.

    A token is known by its place in the flattened batch. Sequences share a pass if they are at
    least `fill` times as long as its longest. With `scored`, (B, T - 1), only the states at those
    positions leave the decoder, as one row.
    """

    def __init__(
        self, size: int, positions: int, fill: float, is_token: Tensor, scored: Tensor | None
    ) -> None:
        self.size, self.positions, self.fill = size, positions, fill
        self.is_token, self.scored = is_token, scored
        # Both are by decoder, since DataParallel makes a copy for each part of the batch.
        self.passes: dict[nn.Module, Any] = {}
        self.joined: dict[nn.Module, int] = {}

    def join(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Plan the passes, and give the decoder the first one in place of the batch."""
        options = dict(zip(["input_ids"], args, strict=False)) | kwargs
        ids, vectors = options.pop("input_ids", None), options.pop("inputs_embeds", None)
        is_token = options.pop("attention_mask", self.is_token).bool()  # (B, T); RWKV is given none
        options.pop("position_ids", None)
        if vectors is None and hasattr(decoder.get_input_embeddings(), "neftune_noise_alpha"):
            vectors = decoder.get_input_embeddings()(ids)  # the noise depends on the batch's shape
        name, tokens = ("input_ids", ids) if vectors is None else ("inputs_embeds", vectors)

        places = torch.arange(is_token.numel(), device=is_token.device).view_as(is_token)
        groups = _groups(is_token.sum(1).tolist(), self.size, self.positions)
        self.joined[decoder] = sum(len(group) for group in groups if len(group) > 1)
        sequences = [places[group][is_token[group]] for group in groups]
        passes: list[list[Tensor]] = []
        for sequence in sorted(sequences, key=len, reverse=True):
            if not passes or len(sequence) < self.fill * len(passes[-1][0]):
                passes.append([])
            passes[-1].append(sequence)

        inputs = []
        for some in passes:
            padded = pad_sequence(some, batch_first=True, padding_value=-1)
            mask = (padded >= 0).long()
            inputs.append(options | {name: tokens.flatten(0, 1)[padded], "attention_mask": mask})
        # Each position gets the state of its row's latest token, which a pad may stand after.
        order = torch.cat([sequence for some in passes for sequence in some])
        rank = torch.zeros_like(places.flatten())
        rank[order] = torch.arange(len(order), device=order.device)
        sources = rank[(places * is_token).cummax(1).values]  # (B, T)
        self.passes[decoder] = inputs, sources
        return (), inputs[0]

    def part(self, decoder: Any, args: Any, output: Any) -> Any:
        """Take the other passes, and return the hidden states in the batch's own layout."""
        inputs, sources = self.passes[decoder]
        by_pass = [output[0], *(decoder.forward(**own)[0] for own in inputs[1:])]
        masks = [own["attention_mask"].bool() for own in inputs]
        states = torch.cat([own[mask] for own, mask in zip(by_pass, masks, strict=True)])
        if self.scored is not None:  # the model drops the last position, so one more is added
            sources = nn.functional.pad(sources[:, :-1][self.scored], (0, 1))[None]
        output.last_hidden_state = states[sources]
        return output


class _Epochs(TrainerCallback):
    """Tells the sampler each epoch, and stops a run whose first epoch could teach no CoRe."""

    def __init__(self, sequence_size: int, sampler: Any) -> None:
        self.sequence_size, self.sampler, self.resumed = sequence_size, sampler, False
        self.count: Counter[str] = Counter()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.count.clear()
        self.resumed = state.global_step > 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if hasattr(self.sampler, "set_epoch"):  # which Trainer's own call may not reach
            self.sampler.set_epoch(int(state.epoch or 0))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.resumed:  # what was left of its epoch may be a single row
            return
        if not self.count["scored"]:
            raise ValueError("No token was scored, so nothing was learned: every label is -100.")
        if self.sequence_size > 1 and not self.count["joined"]:
            raise ValueError(
                "Nothing was joined, so this was plain training: no batch had two neighbouring "
                "rows that fit the model's positions together. Shorten the rows, or use Trainer."
            )


def _tokens_and_labels(batch: Mapping[str, Tensor], prompt: int) -> tuple[Tensor, Tensor]:
    """Which positions are no padding, and their labels. Both begin with the soft prompt's."""
    others = sorted(batch.keys() - COLUMNS - {"length"})
    if others:
        raise ValueError(f"CoReTrainer joins {sorted(COLUMNS)}, and cannot join {others}.")
    labels, mask = batch["labels"], batch.get("attention_mask")
    if labels.shape != batch["input_ids"].shape or (mask is not None and mask.ndim != 2):
        raise ValueError("`labels` and `attention_mask` must have one entry for each token.")
    if mask is None and (labels[:, -1] == UNSCORED).any():
        raise ValueError(
            "A row ends in unscored tokens, and without an `attention_mask` they may be padding. "
            "Give the batch a mask, as DataCollatorForSeq2Seq does."
        )
    # A scored token is never padding, even if it is an end token that the mask hides as such.
    is_token = torch.ones_like(labels).bool() if mask is None else mask.bool() | (labels >= 0)
    is_token = nn.functional.pad(is_token, (prompt, 0), value=True)
    labels = nn.functional.pad(labels, (prompt, 0), value=UNSCORED)
    return is_token, labels.where(is_token.cumsum(1) > 1, UNSCORED)  # a first token follows nothing


def _groups(lengths: list[int], size: int, positions: int) -> list[list[int]]:
    """The rows of each sequence: `size` neighbours, as far as they fit together."""
    groups: list[list[int]] = []
    for row, length in enumerate(lengths):
        if row % size and sum(lengths[earlier] for earlier in groups[-1]) + length <= positions:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def _method(model: Any) -> str:
    adapter = getattr(model, "active_peft_config", None)
    return adapter.peft_type.value if adapter else ""


def _prompt_length(model: Any) -> int:
    has_prompt = _method(model) in ("PROMPT_TUNING", "P_TUNING")
    return model.active_peft_config.num_virtual_tokens if has_prompt else 0


def _decoder(model: Any) -> Any:
    backbone = model.get_base_model() if _method(model) else model
    body = backbone.base_model
    if body is backbone:  # as in Llama 4
        body = getattr(backbone, "model", backbone)
    return getattr(body, "decoder", body)  # OPT calls the one inside


def _positions(model: Any) -> int:
    """The most tokens that one sequence may have. Models name that limit in several ways."""
    config = model.config.get_text_config()
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = min(getattr(config, name, None) or 10**9 for name in names)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond that length, all tokens would rotate otherwise
        limit = rope["original_max_position_embeddings"]
    # RoBERTa's family numbers its positions from just after the padding token's id.
    padding_id = getattr(getattr(_decoder(model), "embeddings", None), "padding_idx", None)
    return limit if padding_id is None else limit - padding_id - 1


def _check_model(model: Any) -> None:
    config, kind = model.config, model.config.model_type
    is_masked = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", 0)
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"CoRe needs a causal model, and {kind} is an encoder-decoder model.")
    if is_masked:
        raise ValueError(
            f"CoRe needs a causal model, and {kind} is a masked one: each example would see the "
            "answers after it."
        )
    if model.get_output_embeddings() is None:
        raise ValueError(f"CoRe needs a causal language model, and this {kind} has no LM head.")


def _check_batch_size(trainer: CoReTrainer) -> None:
    rows = trainer._train_batch_size // max(1, trainer.args.n_gpu)
    if rows < trainer.sequence_size:
        raise ValueError(
            f"sequence_size={trainer.sequence_size} is more than the {rows} rows in a batch, so "
            "nothing would be joined at that size. Raise per_device_train_batch_size or, if "
            "auto_find_batch_size has lowered it, save memory in another way."
        )


def _check_sampler(trainer: CoReTrainer) -> None:
    sampler, rows = trainer.sampler, trainer.train_dataset
    if not hasattr(rows, "__len__") or len(sampler) != len(rows):
        raise ValueError("The sampler must list as many rows as train_dataset has.")
    sizes = getattr(sampler, "batch_size", 2), trainer.args.per_device_train_batch_size
    parts_pairs = trainer.sequence_size > 2 or any(size % 2 for size in sizes)
    if hasattr(sampler, "partner") and parts_pairs:
        raise ValueError(
            "A sampler's pairs stay together only at a sequence_size of 2, and if its batch_size "
            "and per_device_train_batch_size are even."
        )


def _check_joinable(trainer: CoReTrainer) -> None:
    """Refuse by name whatever would differ from `Trainer` in more than rows reading each other."""
    model, args, method = trainer.model, trainer.args, _method(trainer.model)
    adapter = model.active_peft_config if method else None
    refused = {option: getattr(args, option) for option in REFUSED_OPTIONS} | {
        f"PEFT's {method.lower().replace('_', ' ')} ({method})": method in REFUSED_METHODS,
        "LoRA's alora_invocation_tokens": getattr(adapter, "alora_invocation_tokens", None),
        "label_smoothing_factor with a soft prompt": (
            args.label_smoothing_factor and _prompt_length(model)
        ),
        "DataCollatorWithFlattening": isinstance(trainer.data_collator, DataCollatorWithFlattening),
        "output_router_logits": getattr(model.config, "output_router_logits", False),
        "the decoder of an encoder-decoder model": hasattr(model.config, "decoder_layers"),
        "a model from torch.compile": hasattr(model, "_orig_mod"),
    }
    names = [name for name, applies in refused.items() if applies]
    if names:
        raise ValueError(f"CoReTrainer cannot join rows under {' or '.join(names)}. Do without it.")
    _check_batch_size(trainer)
