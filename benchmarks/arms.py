"""The ways to train and predict that the speed notebook times: ours, and the usual ones."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence

import datasets
import numpy as np
import peft
import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

from coregate import CoReTrainer, PromptClassifier, Settings
from coregate.classifier import families
from coregate.classifier.encoding import Encoder, TruncationWarning
from coregate.classifier.engine.loading import inspect_model
from coregate.data.rows import Row
from coregate.utils.progress import quiet_loading


def update(optimizer: torch.optim.Optimizer) -> None:
    """Clip and step, as the library's loop does."""
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    torch.nn.utils.clip_grad_norm_(trained, 1.0).item()
    optimizer.step()
    optimizer.zero_grad()


class Ours:
    """The library at its defaults."""

    def __init__(
        self, settings: Settings, device: torch.device, demonstrations: int = 0, **options: object
    ) -> None:
        warnings.simplefilter("ignore", TruncationWarning)  # every arm trims the same rows
        self.model = PromptClassifier(**vars(settings), device=device, progress=False, **options)
        self.model.backbone.train(settings.train_backbone)  # dropout, as in fit
        self.optimizer, self.demonstrations = self.model.optimizer(), demonstrations

    def train(self, rows: Sequence[Row]) -> None:
        self.model.backward(rows)
        update(self.optimizer)

    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        return self.model.predict_proba(rows, demonstrations=rows[: self.demonstrations]).to_numpy()


def on_the_plain_path(settings: Settings, device: torch.device) -> Ours:
    """The library as it runs a model of an unlisted family. It needs a process of its own."""
    families.CAUSAL = ()
    return Ours(settings, device)


class Peft:
    """PEFT's prompt tuning, with our tokens and as many soft vectors.

    As usually used, it has dropout, each batch padded to its longest row, and logits at every
    position. `tuned` has none of these: it takes small batches sorted by length, and a fused GELU.
    """

    def __init__(self, settings: Settings, device: torch.device, tuned: bool) -> None:
        config, tokenizer = inspect_model(settings.model)
        self.encoder, self.tuned, self.device = Encoder(settings, tokenizer, config), tuned, device
        if tuned and getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        with quiet_loading():
            backbone = transformers.AutoModelForCausalLM.from_pretrained(
                settings.model, config=config, dtype=dtype, use_kernels=False
            )
        # Given a strided slice of the last positions, torch would copy this layer for every row.
        backbone.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0].contiguous())
        adapter = peft.PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=self.encoder.slots
        )
        self.model = peft.get_peft_model(backbone, adapter).to(device)
        self.optimizer = torch.optim.AdamW(self.model.prompt_encoder.parameters(), 2e-2)
        self.words = [tokens[0] for tokens in self.encoder.answers]
        self.size = 4 if tuned and device.type == "cpu" else 32

    def passes(self, rows: Sequence[Row]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Each batch's row numbers and its logits."""
        texts = [[token for token in e.ids if token >= 0] for e in self.encoder.encode(rows)]
        order = np.argsort(list(map(len, texts))) if self.tuned else np.arange(len(texts))
        for chosen in np.split(order, range(self.size, len(order), self.size)):
            width = max(len(texts[i]) for i in chosen)
            padded = [[-1] * (width - len(texts[i])) + texts[i] for i in chosen]
            ids = torch.tensor(padded, device=self.device)
            options = {"logits_to_keep": int(self.tuned), "use_cache": False}
            yield chosen, self.model(ids.clamp(min=0), (ids >= 0).long(), **options).logits

    def train(self, rows: Sequence[Row]) -> None:
        self.model.train(not self.tuned)
        for chosen, logits in self.passes(rows):
            targets = torch.full(logits.shape[:2], -100, device=self.device)
            targets[:, -1] = torch.tensor([self.words[rows[i]["label"]] for i in chosen])
            loss = cross_entropy(logits.float().flatten(0, 1), targets.flatten())
            (loss * len(chosen) / len(rows)).backward()
        update(self.optimizer)

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        self.model.eval()
        probabilities = np.empty((len(rows), len(self.words)))
        for chosen, logits in self.passes(rows):
            probabilities[chosen] = logits[:, -1, self.words].float().softmax(1).cpu().numpy()
        return probabilities


class UsualIgate:
    """Our gate and prompt encoder on a stock model: in fp32, with every row padded to 128, logits
    at every position, and torch's default AdamW."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        ours = PromptClassifier(**vars(settings), device=device)
        self.encoder, self.prompt, self.gate = ours.encoder, ours.prompt, ours.gate
        del ours
        with quiet_loading():
            self.backbone = transformers.AutoModelForMaskedLM.from_pretrained(
                settings.model, dtype=torch.float32, use_kernels=False
            )
        self.modules = torch.nn.ModuleList([self.backbone, self.prompt, self.gate]).to(device)
        self.optimizer, self.device = torch.optim.AdamW(self.modules.parameters(), 1e-5), device

    def logits(self, rows: Sequence[Row], length: int = 128) -> Tensor:
        pad, mask = self.encoder.tokenizer.pad_token_id, self.encoder.tokenizer.mask_token_id
        padded = [e.ids + [pad] * (length - len(e.ids)) for e in self.encoder.encode(rows)]
        ids = torch.tensor(padded, device=self.device)  # (B, T)
        words = self.backbone.get_input_embeddings()(ids.where(ids >= 0, self.encoder.placeholder))
        features = torch.cat([convolve(words.mT) for convolve in self.gate.convolutions], 1)
        gated = self.gate.dense(features.amax(2)).sigmoid()[:, None] * self.prompt()  # (B, P, D)
        embeddings = words.index_put((ids < 0,), gated.flatten(0, 1))
        output = self.backbone(inputs_embeds=embeddings, attention_mask=(ids != pad).long())
        return output.logits[ids == mask][:, [token for (token,) in self.encoder.answers]]

    def train(self, rows: Sequence[Row]) -> None:
        self.modules.train()
        labels = torch.tensor([row["label"] for row in rows], device=self.device)
        cross_entropy(self.logits(rows), labels).backward()
        update(self.optimizer)

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        self.modules.eval()
        logits = [self.logits(rows[start : start + 8]) for start in range(0, len(rows), 8)]
        return torch.cat(logits).softmax(1).cpu().numpy()


class WithTrainer:
    """A step as `Trainer`, `CoReTrainer` or TRL's `SFTTrainer` takes it, at their defaults.

    The adapter is LoRA or a soft prompt of 20 vectors. With `all_scored`, every token has a loss,
    and else only the one-word answer.
    """

    def __init__(
        self, settings: Settings, device: torch.device, name: str, lora: bool, all_scored: bool
    ) -> None:
        config, tokenizer = inspect_model(settings.model)
        self.encoder, self.all_scored = Encoder(settings, tokenizer, config), all_scored
        tokenizer.pad_token = tokenizer.eos_token
        soft = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=20)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM") if lora else soft
        with quiet_loading(), warnings.catch_warnings(action="ignore"):
            backbone = transformers.AutoModelForCausalLM.from_pretrained(settings.model)
            model = peft.get_peft_model(backbone, adapter)
        backbone.loss_type = "ForCausalLM"
        options = {"output_dir": tempfile.gettempdir(), "use_cpu": device.type == "cpu"}
        options["bf16"] = settings.precision == "bf16"
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        if name == "SFTTrainer":
            import trl  # which only the tests and this arm need

            # Its gradient checkpointing would trade time for memory, which the others do not.
            args = trl.SFTConfig(**options, gradient_checkpointing=False)
            unused = datasets.Dataset.from_list([{"input_ids": [0, 0]}])
            self.trainer = trl.SFTTrainer(model, args, collator, unused, processing_class=tokenizer)
        else:
            kind = CoReTrainer if name == "CoReTrainer" else transformers.Trainer
            self.trainer = kind(model, transformers.TrainingArguments(**options), collator)
        self.trainer.current_gradient_accumulation_steps = 1  # which `train` would set
        self.model = self.trainer.accelerator.prepare(model)
        self.optimizer = self.trainer.create_optimizer()

    def train(self, rows: Sequence[Row]) -> None:
        features = []
        for example in self.encoder.encode(rows, labelled=True):
            text = [token for token in example.ids if token >= 0]
            answer = self.encoder.answers[example.label]
            labels = text if self.all_scored else [-100] * len(text)
            features.append({"input_ids": text + answer, "labels": labels + answer})
        batches = iter([self.trainer.data_collator(features)])
        (batch,), tokens = self.trainer.get_batch_samples(batches, 1, self.trainer.args.device)
        self.trainer.training_step(self.model, batch, tokens)
        update(self.optimizer)
