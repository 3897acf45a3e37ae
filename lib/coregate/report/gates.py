"""What gated runs measured of their gate: how much it varies, and whether a row needs its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from coregate.data.tasks import task_title
from coregate.report.panels import as_text
from coregate.report.tables import changed_by
from coregate.runs import Record

_CONTROLS = {"swapped": "another_gate", "averaged": "mean_gate", "jittered": "rounding_alone"}


def gate_swaps(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """For each group of `results`, the predictions that change under each control of the gate.

    Only bf16 runs measure what rounding alone changes. So each precision has a row of its own, and
    the counts in a row are all out of the same predictions.
    """

    def counts(records: Sequence[Record]) -> dict[str, Any]:
        gates = [record.probes["gate"] for record in records]
        found = {
            "mean_weight": float(np.mean([gate["mean"] for gate in gates])),
            "spread": f"{np.mean([gate['std'] for gate in gates]):.4f}",
            "predictions": sum(len(record.labels) for record in records),
        }
        for control, name in _CONTROLS.items():
            if all(control in gate for gate in gates):
                changed = (
                    np.not_equal(gate[control]["predictions"], record.predictions).sum()
                    for gate, record in zip(gates, records, strict=True)
                )
                found[name] = int(sum(changed))
        return found

    precision = [record.provenance["precision"] for record in runs["record"]]
    groups = runs.assign(precision=precision).groupby([*by, "precision"], sort=False)["record"]
    rows = {cell: counts(list(records)) for cell, records in groups}
    index = pd.MultiIndex.from_tuples(list(rows), names=[*by, "precision"])
    return pd.DataFrame(list(rows.values()), index, dtype=object)


def gate_columns(arms: pd.DataFrame) -> pd.DataFrame:
    """For each gated arm of a comparison, the predictions that change in its average run."""
    gated = arms.loc[arms["gate"].isin(["trained", "frozen"]), "records"]
    return pd.DataFrame(
        [
            {
                "another row's gate": changed_by(records, "swapped"),
                "the mean gate": changed_by(records, "averaged"),
                "rounding alone": changed_by(records, "jittered"),
                "test_rows": len(records[0].labels),
                "spread": np.mean([record.probes["gate"]["std"] for record in records]),
            }
            for records in gated
        ],
        index=gated.index,
        columns=["another row's gate", "the mean gate", "rounding alone", "test_rows", "spread"],
    )


def gate_findings(swaps: pd.DataFrame) -> list[str]:
    """`gate_swaps` by task, as a Markdown list."""
    lines = []
    for (task, precision), row in swaps.iterrows():
        lines.append(
            f"- **{as_text(task_title(task))}, in {precision}:** the weights average "
            f"{row['mean_weight']:.2f}, and vary between pairs by {row['spread']}. Using another "
            f"pair's gate changes **{row['another_gate']:,} of {row['predictions']:,}** "
            "predictions."
        )
        if pd.notna(row.get("rounding_alone")):
            lines[-1] += f" Rounding alone changes {row['rounding_alone']:,} of them."
    return lines
