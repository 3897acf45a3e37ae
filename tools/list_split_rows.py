"""Write the digests by which LM-BFF's few-shot rows are found in any complete training set.

It reads LM-BFF's own files from the data folder, and keeps none of their text.
"""

import csv
from itertools import product

from coregate.data.splits import LISTED_ROWS, SPLIT_SEEDS, few_shot, row_digest

TASKS = ("mrpc", "qqp", "rte", "snli", "qnli")


def main() -> None:
    lines = [["task", "seed", "part", "digest", "first_quotes", "second_quotes"]]
    for name, seed in product(TASKS, SPLIT_SEEDS):
        split = few_shot(name, seed)
        for part in ("train", "dev"):
            for row in split.splits[part]:
                texts = [row[field].strip() for field in split.fields]
                quotes = [" ".join(str(i) for i, x in enumerate(t) if x == '"') for t in texts]
                lines.append([name, str(seed), part, row_digest(texts, row["label"]), *quotes])
    with LISTED_ROWS.open("w", encoding="ascii", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)


if __name__ == "__main__":
    main()
