"""Training steps on a random model of GPT2-XL's shape: ours beside PEFT's. Nothing is downloaded.

Both arms train five soft vectors before the same rows, in the same precision, with logits at the
answers alone. The rows are as long as CB's.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import timing
from arms import Ours, Peft
from coregate import Settings
from coregate.data.rows import Row
from coregate.utils.devices import fastest_precision
from coregate.utils.progress import quiet_loading

VOCABULARY, TEMPLATE = 50257, "{soft}" * 5 + " {text}{answer}"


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

    rng, precision = np.random.default_rng(0), fastest_precision(args.device)
    unseen, *batches = (random_rows(args.batch_size, rng) for _ in range(args.steps + 1))
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, args.layers)
        settings = Settings(
            folder, TEMPLATE, {0: "1", 1: "2"}, prompt="softprompt", precision=precision
        )
        for name, arm in {"coregate": Ours, "PEFT": partial(Peft, tuned=True)}.items():
            build = partial(arm, settings, args.device)
            found = timing.in_new_process(
                partial(timing.time_arm, build, args.device, unseen, batches)
            )
            for phase, measured in found.items():
                speed, peak = measured["examples_per_second"], measured["peak_gb"]
                print(f"{name}, {phase} in {precision}: {speed:.1f} examples/s, {peak:.1f} GB")


if __name__ == "__main__":
    main()
