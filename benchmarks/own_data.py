"""How well `your_data` does with method="auto" on small tables of three real tasks.

Each table is drawn from the second half of its task's training file, since the recipes were chosen
on the first half. It is scored on 500 rows of the task's validation file. Needs COREGATE_DATA.
"""

import argparse
import re
import time
from itertools import product
from pathlib import Path

import pandas as pd
import papermill

from coregate import PromptClassifier, load_task
from coregate.own_data import SimpleClassifier
from coregate.own_data.simple import ENCODERS

NOTEBOOK = Path(__file__).resolve().parents[1] / "notebooks" / "your_data.ipynb"
TASKS, SIZES, TEST_ROWS = ("sst2", "ag_news", "qqp"), (64, 200), 500


def write_tables(name: str, size: int, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A training table with the labels' names, as a user would have it, and the test rows."""
    task = load_task(name)
    train, test = (
        rows.to_pandas()[[*task.fields, "label"]] for rows in (task.train, task.validation)
    )
    train = train[len(train) // 2 :].sample(size, random_state=0)
    test = test.sample(TEST_ROWS, random_state=0)
    for table in (train, test):
        table["label"] = [task.labels[label] for label in table["label"]]
    folder.mkdir(parents=True, exist_ok=True)
    train.to_csv(folder / "train.csv", index=False)
    test.drop(columns="label").to_csv(folder / "test.csv", index=False)
    return train, test


def measure(name: str, size: int, folder: Path) -> dict[str, object]:
    """Run the notebook on one table, and score what it leaves beside the embeddings."""
    train, test = write_tables(name, size, folder)

    def accuracy(predicted: list[str]) -> float:
        return round(100 * (test["label"] == predicted).mean(), 1)

    files = {"file": folder / "train.csv", "predict_file": folder / "test.csv"}
    files |= dict.fromkeys(("output_dir", "figures_dir", "runs_dir"), folder)
    parameters = {"method": "auto"} | {key: str(path) for key, path in files.items()}
    start = time.perf_counter()
    executed = papermill.execute_notebook(
        NOTEBOOK, folder / "out.ipynb", parameters, progress_bar=False
    )
    minutes = (time.perf_counter() - start) / 60
    printed = "".join(o.get("text", "") for c in executed.cells for o in c.get("outputs", []))

    row = {"task": name, "rows": size, "chosen": re.findall(r"choose: (.*)\.", printed)[0]}
    row["auto"] = accuracy(pd.read_csv(folder / "test_predictions.csv")["prediction"].tolist())
    row["cloze prompt"] = accuracy(
        PromptClassifier.load(folder / "model", progress=False).predict(test)
    )
    for kind in ENCODERS:
        row[kind] = accuracy(
            SimpleClassifier(kind, list(train)[:-1], "label").fit(train).predict(test)
        )
    return row | {"minutes": round(minutes, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the tables, the models and the notebooks")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    args = parser.parse_args()
    for size, name in product(args.sizes, args.tasks):
        print(measure(name, size, args.folder.resolve() / f"{name}-{size}"), flush=True)


if __name__ == "__main__":
    main()
