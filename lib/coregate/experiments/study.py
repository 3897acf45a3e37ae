"""The claims that docs/study.md named before their runs. claims.csv says how each is known."""

import csv
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coregate.report import Claim
from coregate.utils.files import replacing

with (Path(__file__).parent / "claims.csv").open(encoding="utf-8", newline="") as _file:
    PLANNED = list(csv.DictReader(_file))


def number_of(claim: Claim, notebook: str) -> int | None:
    """The number of the planned claim that this one tests, if it tests any."""
    fields = ("effect", "metric", "task", "prompt", "setup")
    for planned in PLANNED:
        same_test = all(claim.about.get(name, "") == planned[name] for name in fields)
        if (
            same_test
            and planned["notebook"] == notebook
            and float(planned["margin"]) == claim.margin
        ):
            return int(planned["number"])
    return None


def write_claims(claims: Sequence[Claim], path: Path) -> None:
    """Write what the scorecard reads."""
    text = json.dumps(_rounded([asdict(claim) for claim in claims]), indent=1)
    with replacing(path) as file:
        file.write_text(f"{text}\n", encoding="utf-8")


def _rounded(value: Any) -> Any:
    """JSON that is the same on every processor."""
    if isinstance(value, dict):
        return {name: _rounded(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 4)
    return value
