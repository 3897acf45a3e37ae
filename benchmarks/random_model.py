"""Training steps on a random model of GPT2-XL's shape: ours beside PEFT's. Nothing is downloaded.

Both arms train five soft vectors before the same rows, in the same precision, with logits at the
answers alone. The rows are as long as CB's.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

from coregate import PromptClassifier
from coregate.data.rows import Row
from coregate.experiments import timing
from coregate.engine.loading import resolve_precision
from coregate.utils.progress import quiet_loading

SLOTS, VOCABULARY, LABEL_TOKENS = 5, 50257, (1, 2)


class Ours:
    def __init__(self, folder: str, precision: str, device: torch.device) -> None:
        template = "{soft}" * SLOTS + " {text}{answer}"
        words = dict(enumerate(map(str, LABEL_TOKENS)))
        options = {"precision": precision, "device": device, "progress": False}
        self.model = PromptClassifier(folder, template, words, prompt="softprompt", **options)
        self.optimizer = self.model.optimizer()

    def train(self, rows: Sequence[Row]) -> None:
        self.model.backward(rows)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def predict(self, rows: Sequence[Row]) -> object:
        return self.model.predict(rows)


class Peft:
    def __init__(self, folder: str, precision: str, device: torch.device) -> None:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        with quiet_loading():
            backbone = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, use_kernels=False
            )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        adapter = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=SLOTS)
        self.model = get_peft_model(backbone, adapter).to(device).eval()
        self.optimizer = torch.optim.AdamW(self.model.prompt_encoder.parameters())

    def logits(self, rows: Sequence[Row]) -> torch.Tensor:
        batch = self.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        batch = batch.to(self.model.device)
        output = self.model(
            batch.input_ids, batch.attention_mask, logits_to_keep=1, use_cache=False
        )
        return output.logits[:, -1].float()

    def train(self, rows: Sequence[Row]) -> None:
        answers = torch.tensor([LABEL_TOKENS[row["label"]] for row in rows])
        logits = self.logits(rows)
        torch.nn.functional.cross_entropy(logits, answers.to(logits.device)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> object:
        return self.logits(rows)[:, LABEL_TOKENS].argmax(1).tolist()


def save_model(folder: str, layers: int) -> None:
    """A model whose tokenizer reads each number as the token with that id."""
    numbers = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    numbers.add_special_tokens(["<end>"])
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY + 1,
        n_embd=1600,
        n_head=25,
        n_layer=layers,
        activation_function="gelu_pytorch_tanh",
    )
    with quiet_loading():
        transformers.PreTrainedTokenizerFast(tokenizer_object=numbers, **special).save_pretrained(
            folder
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def random_rows(count: int, rng: np.random.Generator) -> list[Row]:
    texts = (rng.integers(VOCABULARY, size=length) for length in rng.integers(30, 130, count))
    return [{"text": " ".join(map(str, text)), "label": i % 2} for i, text in enumerate(texts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--layers", default=48, type=int)
    parser.add_argument("--batch-size", default=32, type=int)
    parser.add_argument("--steps", default=10, type=int)
    args = parser.parse_args()

    rng, precision = np.random.default_rng(0), resolve_precision("auto", args.device)
    unseen, *batches = (random_rows(args.batch_size, rng) for _ in range(args.steps + 1))
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, args.layers)
        for name, arm in {"coregate": Ours, "PEFT": Peft}.items():
            build = partial(arm, folder, precision, args.device)
            found = timing.in_new_process(
                partial(timing.time_arm, build, args.device, unseen, batches)
            )
            for phase, measured in found.items():
                speed, peak = measured["examples_per_second"], measured["peak_gb"]
                print(f"{name}, {phase} in {precision}: {speed:.1f} examples/s, {peak:.1f} GB")


if __name__ == "__main__":
    main()
