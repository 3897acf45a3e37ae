"""How a run that was trained again compares with its record.

Training magnifies rounding, which differs between processors, thread counts and versions of the
code. So the first losses test an installation, and the final score is judged like another seed's.
"""

from collections.abc import Iterable

import numpy as np

from coregate.runs.record import Record
from coregate.utils.files import without_paths

FIRST_STEPS = 3
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2}  # relative


def difference(fresh: Record, recorded: Record, others: Iterable[Record] = ()) -> str:
    """One line on how `fresh` differs. The record's other seeds are looked for in `others`."""
    if fresh.data["fingerprint"] != recorded.data["fingerprint"]:
        return "not comparable, because the record was made from other data of the same name"
    if fresh.kind == "measurement":
        changed = [name for name, x in fresh.metrics.items() if x != recorded.metrics.get(name)]
        return f"differs from its record in {', '.join(changed)}" if changed else "as recorded"
    now, then = fresh.metrics["accuracy"], recorded.metrics["accuracy"]
    changed_rows = np.not_equal(fresh.predictions, recorded.predictions)
    sentences = [
        f"accuracy {now:.2f}, recorded {then:.2f} ({now - then:+.2f}); "
        f"{changed_rows.sum()} of {len(changed_rows)} predictions differ",
        _first_losses(fresh, recorded),
        _among_seeds(now, recorded, others),
    ]
    here, there = ("in {precision} on {hardware}".format(**r.provenance) for r in (fresh, recorded))
    if here != there and changed_rows.any():
        sentences.append(f"It ran {here} and the record {there}, so rounding differs")
    return ". ".join(filter(None, sentences))


def _first_losses(fresh: Record, recorded: Record) -> str:
    now, then = ([step["loss"] for step in r.history[:FIRST_STEPS]] for r in (fresh, recorded))
    if not then:
        return ""
    if np.allclose(now, then, rtol=LOSS_TOLERANCE[recorded.provenance["precision"]]):
        return "The first losses agree"
    excuse = ", as they may with dropout" if recorded.settings.train_backbone else ""
    return f"The first losses differ{excuse}: {now}, recorded {then}"


def _among_seeds(accuracy: float, recorded: Record, others: Iterable[Record]) -> str:
    wanted = _without_seeds(recorded)
    scores = [
        other.metrics["accuracy"]
        for other in others
        if other.kind == "run" and _without_seeds(other) == wanted
    ]
    if len(scores) < 2:
        return "No other seed is recorded to compare the score with"
    where = "within" if min(scores) <= accuracy <= max(scores) else "outside"
    return (
        f"The score lies {where} the spread of the {len(scores)} recorded seeds, "
        f"{min(scores):.2f} to {max(scores):.2f}"
    )


def _without_seeds(record: Record) -> dict[str, object]:
    config = without_paths(record.config | {"settings": record.settings.to_json()})
    return {k: v | {"seed": None} if isinstance(v, dict) else v for k, v in config.items()}
