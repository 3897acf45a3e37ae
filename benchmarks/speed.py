"""Training speed and peak memory, beside the usual recipes on the same rows.

Each arm runs in a process of its own: one step to warm up, then the timed steps. The result is
recorded under this machine's hardware, and printed from the record when asked for again.
"""

import argparse
from functools import partial

import core
import igate
from coregate.models.backbone import resolve_device
from coregate.paths import project_root
from coregate.runs import Measurement, sweep
from coregate.runs.provenance import hardware

SUITES = {
    "core": core.SUITE,
    "objectives": core.OBJECTIVES,
    "few-shot": core.FEW_SHOT,
    "igate": igate.SUITE,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES, help="one benchmark")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data-dir", help="else $COREGATE_DATA, else the Hugging Face hub")
    parser.add_argument("--runs-dir", default=project_root() / "figures" / "runs")
    parser.add_argument("--again", action="store_true", help="measure even if there is a record")
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")

    device = resolve_device(args.device)
    options = {"hardware": hardware(device), "steps": args.steps, "rounds": args.rounds}
    for suite in [SUITES[args.only]] if args.only else SUITES.values():
        measure = partial(suite.measure, device=device)
        job = Measurement(suite.task, suite.title, measure, options, split=suite.split)
        (record,) = sweep(
            [job], args.runs_dir, data_dir=args.data_dir, retrain=args.again, progress=False
        )
        print(f"{record.provenance['hardware']}; precision {record.metrics['precision']}")
        print(suite.summarize(record.metrics).to_string())
        lines = {"The first arm's time, %": "profile_percent", "GFLOP/s": "product_gflops"}
        for title, key in lines.items():
            print(f"{title}:", ", ".join(f"{k} {x:.0f}" for k, x in record.metrics[key].items()))
        print()


if __name__ == "__main__":
    main()
