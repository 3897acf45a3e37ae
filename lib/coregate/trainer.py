"""CoRe for `transformers.Trainer`: the neighbours in a training batch share a sequence.

This file needs nothing else of coregate, so you may copy it into your own project.
"""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from peft import PeftType
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

UNSCORED = -100
COLUMNS = {"input_ids", "attention_mask", "labels"}


class CoReTrainer(Trainer):
    """A `Trainer` that joins each `sequence_size` rows of a training batch, without their padding.

    A later row reads the earlier ones with their answers, and every scored token counts equally in
    the loss. Evaluation and prediction read each row alone. At `sequence_size=1` it is `Trainer`.

    The model is a causal one: plain, or from PEFT with LoRA, prompt tuning or P-tuning. Rows have
    `input_ids` and `labels`, where -100 marks what is not scored.
    """

    def __init__(self, *args: Any, sequence_size: int = 2, **kwargs: Any) -> None:
        whole = isinstance(sequence_size, Integral) and not isinstance(sequence_size, bool)
        if not whole or sequence_size < 1:
            raise ValueError(f"sequence_size must be 1 or more, not {sequence_size!r}.")
        super().__init__(*args, **kwargs)
        self.sequence_size = int(sequence_size)
        _check_model(self.model)
        if sequence_size > self.args.train_batch_size:
            raise ValueError(
                f"sequence_size={sequence_size} is more than the {self.args.train_batch_size} rows "
                "in a batch. Raise per_device_train_batch_size."
            )
        if sequence_size > 1 and not self.model_accepts_loss_kwargs:
            raise ValueError(
                f"{type(self.model).__name__} takes no num_items_in_batch, so its loss could not "
                "be the mean over all scored tokens."
            )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """One step's batches with their rows joined, and the step's number of scored tokens."""
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if any(batch.get("labels") is None for batch in batches):
            raise ValueError(
                "The training rows have no `labels`. Give each row a copy of its input_ids, with "
                "-100 for the tokens that are not scored."
            )
        if self.sequence_size == 1 or not batches:
            return batches, count
        batches = [self._joined(batch) for batch in batches]
        count = torch.stack([(b["labels"] != UNSCORED).sum() for b in batches]).sum().to(device)
        if self.args.average_tokens_across_devices and self.args.world_size > 1:
            count = self.accelerator.gather(count).sum()
        if self.args.n_gpu > 1:  # DataParallel hands each GPU one row of this
            count = count.expand(self.args.n_gpu, 1)
        return batches, count

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loss, once each later example has its own copy of a soft prompt."""
        if _prompt_length(self.model) and (is_slot := inputs["input_ids"] < 0).any():
            inputs = dict(inputs)
            ids = inputs.pop("input_ids")
            words = self.model.get_input_embeddings()(ids.clamp(min=0))  # (B, T, D)
            prompt = self.model.get_prompt(batch_size=1)[0].to(words.dtype)  # (P, D)
            inputs["inputs_embeds"] = words.index_put((is_slot,), prompt[~ids[is_slot]])
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _joined(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The batch as fewer, longer sequences. The id ~k stands for the prompt's k-th vector."""
        if others := sorted(batch.keys() - COLUMNS - {"length"}):
            raise ValueError(f"CoReTrainer joins {sorted(COLUMNS)}, and cannot join {others}.")
        if batch["labels"].shape != batch["input_ids"].shape:
            raise ValueError("`labels` must have one entry for each token of `input_ids`.")
        is_token = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        slots = ~torch.arange(_prompt_length(self.model), device=is_token.device)
        config = self.model.config.get_text_config()
        # PEFT itself puts the first copy of the prompt before each sequence.
        room = (getattr(config, "max_position_embeddings", None) or 10**9) - len(slots)

        ids: list[Tensor] = []
        labels: list[Tensor] = []
        for number, kept in enumerate(is_token):
            own_ids, own_labels = batch["input_ids"][number, kept], batch["labels"][number, kept]
            if not len(slots):  # read alone, a row's first token follows nothing and has no loss
                own_labels[:1] = UNSCORED
            if number % self.sequence_size and len(ids[-1]) + len(slots) + len(own_ids) <= room:
                ids[-1] = torch.cat([ids[-1], slots, own_ids])
                labels[-1] = torch.cat([labels[-1], torch.full_like(slots, UNSCORED), own_labels])
            else:  # it is the first of its group, or too long to join those before it
                ids.append(own_ids)
                labels.append(own_labels)
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=UNSCORED),
        }


def _prompt_length(model: Any) -> int:
    adapter = getattr(model, "active_peft_config", None)
    return adapter.num_virtual_tokens if adapter and adapter.is_prompt_learning else 0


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
    if _prompt_length(model):
        method = PeftType(model.active_peft_config.peft_type)
        if method not in (PeftType.PROMPT_TUNING, PeftType.P_TUNING):
            raise ValueError(
                f"CoReTrainer cannot give each example its own copy of the prompt in PEFT's "
                f"{method.value.lower().replace('_', ' ')} ({method.value}). "
                "Use LoRA, prompt tuning or P-tuning."
            )
