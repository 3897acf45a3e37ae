"""What is known about each built-in benchmark. Columns and label ids are the Hugging Face hub's."""

from dataclasses import dataclass

SUPERGLUE = "aps/super_glue"
GLUE = "nyu-mll/glue"


@dataclass(frozen=True)
class Benchmark:
    """One benchmark: where it lives, what it holds, and how large the complete copy is."""

    hub: tuple[str, ...]  # the arguments of datasets.load_dataset
    folder: str  # its folder in the original download
    fields: tuple[str, ...]  # the text columns, in the order that a template reads them
    labels: tuple[str, ...]  # class names, by label id
    rows: tuple[int, int]  # labelled training and validation rows
    validation_split: str = "validation"
    train_split: str = "train"
    part_of: str | None = None  # the benchmark from which it keeps the rows of its own classes

    @property
    def download(self) -> str:
        """Where a person can fetch it."""
        originals = {
            SUPERGLUE: "https://super.gluebenchmark.com/tasks",
            GLUE: "https://gluebenchmark.com/tasks",
        }
        return originals.get(self.hub[0], f"https://huggingface.co/datasets/{self.hub[0]}")


_NLI = ("premise", "hypothesis")
_ENTAILS = ("entailment", "not_entailment")
_TRUTH = ("False", "True")

# fmt: off
BENCHMARKS = {
    "cb": Benchmark(
        (SUPERGLUE, "cb"), "CB", _NLI, ("entailment", "contradiction", "neutral"), (250, 56)),
    "rte": Benchmark(
        (SUPERGLUE, "rte"), "RTE", _NLI, _ENTAILS, (2490, 277)),
    "wsc": Benchmark(
        (SUPERGLUE, "wsc"), "WSC", ("text", "span1_text", "span2_text"), _TRUTH, (554, 104)),
    "wic": Benchmark(
        (SUPERGLUE, "wic"), "WiC", ("sentence1", "sentence2", "word"), _TRUTH, (5428, 638)),
    "copa": Benchmark(
        (SUPERGLUE, "copa"), "COPA", ("premise", "question", "choice1", "choice2"),
        ("choice1", "choice2"), (400, 100)),
    "boolq": Benchmark(
        (SUPERGLUE, "boolq"), "BoolQ", ("passage", "question"), _TRUTH, (9427, 3270)),
    "multirc": Benchmark(
        (SUPERGLUE, "multirc"), "MultiRC", ("paragraph", "question", "answer"), _TRUTH,
        (27243, 4848)),
    "mrpc": Benchmark(
        (GLUE, "mrpc"), "MRPC", ("sentence1", "sentence2"), ("not_equivalent", "equivalent"),
        (3668, 408)),
    "qqp": Benchmark(
        (GLUE, "qqp"), "QQP", ("question1", "question2"), ("not_duplicate", "duplicate"),
        (363846, 40430)),
    "qnli": Benchmark(
        (GLUE, "qnli"), "QNLI", ("question", "sentence"), _ENTAILS, (104743, 5463)),
    "snli": Benchmark(
        ("stanfordnlp/snli",), "SNLI", _NLI, ("entailment", "neutral", "contradiction"),
        (549367, 9842)),
    # Its training rows are SNLI's test file: that is ample for a few-shot draw, and small enough
    # that every copy has it whole. It is scored on the validation file, like the others.
    "snli-binary": Benchmark(
        ("stanfordnlp/snli",), "SNLI", _NLI, ("entailment", "contradiction"), (6605, 6607),
        train_split="test", part_of="snli"),
    "sst2": Benchmark(
        ("stanfordnlp/sst2",), "SST-2", ("sentence",), ("negative", "positive"), (67349, 872)),
    "ag_news": Benchmark(
        ("fancyzhx/ag_news",), "ag_news_csv", ("text",),
        ("World", "Sports", "Business", "Sci/Tech"), (120000, 7600), validation_split="test"),
}
# fmt: on

# The bundled samples, written for this project: their text columns and class names.
SAMPLES = {
    "sample-nli": (_NLI, BENCHMARKS["cb"].labels),
    "sample-paraphrase": (BENCHMARKS["mrpc"].fields, BENCHMARKS["mrpc"].labels),
}
