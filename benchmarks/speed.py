"""Run notebooks/speed.ipynb on this machine, and print its tables.

The measurements are recorded under this machine's hardware, and read when asked for again.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import papermill

NOTEBOOK = Path(__file__).resolve().parents[1] / "notebooks" / "speed.ipynb"
PARTS = ("core", "igate", "trainer", "objectives", "few-shot", "scaling", "large")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, dest="parts", help="one part")
    parser.add_argument("--steps", type=int, help="timed steps in each round")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--profile", choices=("quick", "cpu", "paper"), default="cpu")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data-dir", help="else $COREGATE_DATA, else the Hugging Face hub")
    parser.add_argument("--runs-dir", help="else figures/runs")
    parser.add_argument(
        "--again", action="store_true", dest="retrain", help="measure even if there is a record"
    )
    parameters = vars(parser.parse_args(arguments)) | {"here": True}

    with tempfile.TemporaryDirectory() as figures:
        try:
            executed = papermill.execute_notebook(
                NOTEBOOK, None, parameters | {"figures_dir": figures}, stdout_file=sys.stdout
            )
        except papermill.PapermillExecutionError as error:
            sys.exit(f"{error.ename}: {error.evalue}")
    for cell in executed.cells:
        for output in cell.get("outputs", []):
            if "text/html" in (forms := output.get("data", {})):
                print(f"\n{forms['text/plain']}")


if __name__ == "__main__":
    main()
