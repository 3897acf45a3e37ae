"""An IGATE step on 16-shot MRPC at batch 8, beside the same model under the usual recipe."""

from functools import partial

import torch
from transformers import AutoModelForMaskedLM

from coregate import PromptClassifier, Settings, Split
from coregate.experiments import igate_settings
from coregate.quiet import quiet_loading
from harness import Batch, Step, Suite, ours, update

BASE, LARGE = "FacebookAI/roberta-base", "FacebookAI/roberta-large"
PADDED_LENGTH = 128


def igate(name: str) -> Settings:
    return igate_settings("paper", name, "mrpc", "p-tuning", gate="trained")


def usual(name: str, device: torch.device) -> Step:
    """The same gate and prompt encoder on a stock model: fp32, every row padded to 128, logits at
    every position, and torch's default AdamW."""
    model = PromptClassifier(**vars(igate(name)), device=device)
    encoder, prompt, gate, pad = (
        model.encoder,
        model.prompt,
        model.gate,
        model.tokenizer.pad_token_id,
    )
    del model
    with quiet_loading():
        backbone = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    modules = torch.nn.ModuleList([backbone, prompt, gate]).to(device).train()
    optimizer = torch.optim.AdamW(modules.parameters(), 1e-5)
    words = [token for (token,) in encoder.answers]

    def step(rows: Batch) -> None:
        examples = encoder.encode(rows, labelled=True)
        padded = [e.ids + [pad] * (PADDED_LENGTH - len(e.ids)) for e in examples]
        ids = torch.tensor(padded, device=device)  # (B, T)
        embeddings = backbone.get_input_embeddings()(ids.where(ids >= 0, encoder.placeholder))
        features = torch.cat([convolve(embeddings.mT) for convolve in gate.convolutions], 1)
        gated = gate.dense(features.amax(2)).sigmoid()[:, None] * prompt()  # (B, P, D)
        embeddings = embeddings.index_put((ids < 0,), gated.flatten(0, 1))
        logits = backbone(inputs_embeds=embeddings, attention_mask=(ids != pad).long()).logits
        at_mask = logits[ids == encoder.tokenizer.mask_token_id][:, words]
        labels = torch.tensor([example.label for example in examples], device=device)
        torch.nn.functional.cross_entropy(at_mask, labels).backward()
        update(optimizer)

    return step


SUITE = Suite(
    task="mrpc",
    split=Split(13),
    batch_size=8,
    arms={
        "RoBERTa-base": partial(ours, igate(BASE)),
        "RoBERTa-base, usual": partial(usual, BASE),
        "RoBERTa-large": partial(ours, igate(LARGE)),
    },
    bases=("RoBERTa-base, usual",),
)
