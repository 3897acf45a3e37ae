"""How well `your_data` does with method="auto" on small tables of three real tasks.

Each table is drawn from the second half of its task's training file, since the recipes were chosen
on the first half. It is scored on 500 rows of the task's validation file. Needs COREGATE_DATA.
With --setfit, it scores SetFit on the same tables instead, which needs `pip install setfit`.
"""

import argparse
import re
import time
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import papermill
from datasets import Dataset

from coregate import load_task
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


def percent_right(test: pd.DataFrame, predicted: list[str]) -> float:
    return round(100 * float((test["label"] == predicted).mean()), 1)


def measure_setfit(name: str, size: int, folder: Path) -> dict[str, object]:
    """SetFit on the smaller embedding model, for 100 steps. A pair is joined into one text."""
    import setfit

    train, test = write_tables(name, size, folder)
    known, unseen = (
        table.drop(columns="label").agg(" ".join, axis="columns").tolist()
        for table in (train, test)
    )
    model = setfit.SetFitModel.from_pretrained(ENCODERS["embeddings"])
    options = setfit.TrainingArguments(
        str(folder), max_steps=100, save_strategy="no", report_to="none", show_progress_bar=False
    )
    rows = Dataset.from_dict({"text": known, "label": train["label"].tolist()})
    setfit.Trainer(model, options, rows).train()
    return {"task": name, "rows": size, "SetFit": percent_right(test, list(model.predict(unseen)))}


def measure(name: str, size: int, folder: Path) -> dict[str, object]:
    """Run the notebook on one table, and score what it leaves beside the embeddings."""
    train, test = write_tables(name, size, folder)

    accuracy = partial(percent_right, test)
    files = {"file": folder / "train.csv", "predict_file": folder / "test.csv"}
    files |= dict.fromkeys(("output_dir", "figures_dir", "runs_dir"), folder)
    parameters = {"method": "auto"} | {key: str(path) for key, path in files.items()}
    start = time.perf_counter()
    executed = papermill.execute_notebook(
        NOTEBOOK, folder / "out.ipynb", parameters, progress_bar=False
    )
    minutes = (time.perf_counter() - start) / 60
    printed = "".join(o.get("text", "") for c in executed.cells for o in c.get("outputs", []))

    row = {"task": name, "rows": size, "chosen": re.findall("Saved (.*?) to ", printed)[0]}
    row["auto"] = accuracy(pd.read_csv(folder / "test_predictions.csv")["prediction"].tolist())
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
    parser.add_argument("--setfit", action="store_true")
    args = parser.parse_args()
    score = measure_setfit if args.setfit else measure
    for size, name in product(args.sizes, args.tasks):
        print(score(name, size, args.folder.resolve() / f"{name}-{size}"), flush=True)


if __name__ == "__main__":
    main()
