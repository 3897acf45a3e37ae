"""GPT-2 prompts on CB at batch 32, beside PEFT on the same rows; objectives and demonstrations."""

from functools import partial

import torch

from coregate import PromptClassifier
from coregate.data.encoding import Encoder
from coregate.experiments import core_settings
from coregate.models.backbone import inspect_model, resolve_precision
from coregate.quiet import quiet_loading
from harness import Arm, Batch, Step, Suite, ours, update

MODEL = "openai-community/gpt2"
TUNED_MICRO_BATCH = 4


def prompt(method: str, sequence_size: int, objective: str = "core") -> Arm:
    settings = core_settings("paper", MODEL, "cb", method, sequence_size, objective=objective)
    return partial(ours, settings)


def scoring(demonstrations: int, device: torch.device) -> Step:
    """Predict the rows, after the first few of them as demonstrations."""
    settings = core_settings("paper", MODEL, "cb", "softprompt")
    model = PromptClassifier(**vars(settings), device=device, progress=False)

    def step(rows: Batch) -> None:
        model.predict(rows, demonstrations=rows[:demonstrations])

    return step


def peft(tuned: bool, device: torch.device) -> Step:
    """A step of PEFT's prompt tuning, on the same tokens and with as many soft vectors.

    As usually used: fp32, dropout on, the batch padded to its longest row, logits everywhere.
    Tuned: bf16 where the hardware has it, no dropout, length-sorted micro-batches, and logits at
    the last position alone.
    """
    from peft import PromptTuningConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config, tokenizer = inspect_model(MODEL)
    settings = core_settings("paper", MODEL, "cb", "softprompt")
    encoder = Encoder(settings, tokenizer, config)
    half = tuned and resolve_precision("auto", device) == "bf16"
    with quiet_loading():
        backbone = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.bfloat16 if half else torch.float32
        )
    backbone.loss_type = "ForCausalLM"
    adapter = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(backbone, adapter).to(device).train(not tuned)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-2)

    def pad(rows: list[list[int]], value: int) -> torch.Tensor:
        width = max(map(len, rows))
        return torch.tensor([[value] * (width - len(row)) + row for row in rows], device=device)

    def step(rows: Batch) -> None:
        examples = [
            ([token for token in example.ids if token >= 0], encoder.answers[example.label])
            for example in encoder.encode(rows, labelled=True)
        ]
        if tuned:
            examples.sort(key=lambda example: len(example[0]))
            for start in range(0, len(examples), TUNED_MICRO_BATCH):
                texts, answers = zip(*examples[start : start + TUNED_MICRO_BATCH], strict=True)
                ids = pad(list(texts), -1)
                output = model(ids.clamp(min=0), (ids >= 0).long(), logits_to_keep=1)
                targets = torch.tensor(answers, device=device)[:, 0]
                loss = torch.nn.functional.cross_entropy(output.logits[:, -1].float(), targets)
                (loss * len(texts) / len(examples)).backward()
        else:
            ids = pad([text + answer for text, answer in examples], -1)
            labels = pad([[-100] * len(text) + answer for text, answer in examples], -100)
            model(ids.clamp(min=0), (ids >= 0).long(), labels=labels).loss.backward()
        update(optimizer)

    return step


SUITE = Suite(
    task="cb",
    split=None,
    batch_size=32,
    arms={
        "Softprompt": prompt("softprompt", 1),
        "Softprompt, s = 2": prompt("softprompt", 2),
        "P-tuning": prompt("p-tuning", 1),
        "Prefix": prompt("prefix", 1),
        "PEFT, tuned": partial(peft, True),
        "PEFT, usual": partial(peft, False),
    },
    bases=("PEFT, usual", "PEFT, tuned", "Softprompt"),
)

OBJECTIVES = Suite(
    task="cb",
    split=None,
    batch_size=32,
    arms={name: prompt("softprompt", 2, name) for name in ("filtering", "attuning", "core")},
    bases=("core",),
    title="speed of the objectives",
)

FEW_SHOT = Suite(
    task="cb",
    split=None,
    batch_size=56,  # as many as CB's validation rows
    arms={"six demonstrations": partial(scoring, 6), "zero-shot": partial(scoring, 0)},
    bases=("zero-shot",),
    title="speed with demonstrations",
)
