"""How prediction's time and memory grow with a file's rows, and with the length of one field.

The model is tiny and random, so that reading, tokenizing and packing show, and not its arithmetic.
"""

import argparse
import csv
import tempfile
import time
import warnings
from itertools import cycle, islice
from pathlib import Path

import pandas as pd
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from coregate import PromptClassifier, load_task
from coregate.data.encoding import TruncationWarning
from coregate.quiet import quiet_loading
from harness import in_new_process, peak_bytes

CASES = [(10_000, 0), (100_000, 0), (1, 2_000), (1, 9_000_000)]  # rows, and a field's least length


def measure(folder: Path, rows: int, characters: int) -> dict[str, float]:
    """Write a file, and time the prediction of its rows."""
    texts = [
        text + f" {text}" * (characters // (len(text) + 1))
        for text in islice(load_task("sample-nli").train["premise"], rows)
    ]
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ("text", *islice(cycle(texts), rows)))
    words = {0: "no", 1: "yes"}
    model = PromptClassifier(folder, "{soft} {text}{answer}", words, device="cpu", progress=False)
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        model.predict([{"text": "To warm up."}] * 200)
        start = time.perf_counter()
        model.predict(folder / "rows.csv")
    seconds = time.perf_counter() - start
    longest = max(map(len, texts))
    return {"rows": rows, "longest field": longest, "s": seconds, "peak MB": peak_bytes() / 1e6}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, quiet_loading():
        GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(name)
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(name)
        found = [in_new_process(measure, Path(name), *case) for case in CASES]
    print(pd.DataFrame(found).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
