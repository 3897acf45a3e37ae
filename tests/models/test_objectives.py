"""CoRe's four objectives, against each Gij taken alone with plain transformers."""

import pytest
import torch

from reference import Reference
from support import ARCHITECTURES, PHRASES, PROMPTS, gradient, gradients, relative_error

COUNTS = {
    "core": lambda i, j: True,
    "attuning": lambda i, j: i == 0,
    "filtering": lambda i, j: i == j,
    "exact": lambda i, j: i in (0, j),
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_objective_is_its_sum_of_gij(make, rows, architecture, prompt, size):
    rows, options = rows[:5], {"label_words": PHRASES, "sequence_size": size}  # a short last group
    reference = Reference(make(prompt, architecture, **options))
    groups = [reference.gradients(rows[i : i + size]) for i in range(0, len(rows), size)]
    loss = reference.loss(rows).item()

    sums = {}
    for objective, counts in COUNTS.items():
        sums[objective] = sum(g for group in groups for ij, g in group.items() if counts(*ij)) / 5
        model = make(prompt, architecture, objective=objective, **options)
        assert model.backward(rows) == pytest.approx(loss, rel=1e-4)
        assert relative_error(gradient(model), sums[objective]) < 2e-4, objective
    for objective in ["attuning", "filtering", *["exact"] * (size > 2)]:
        assert relative_error(sums[objective], sums["core"]) > 2e-3  # so the above can fail


@pytest.mark.parametrize("prompt", PROMPTS)
def test_with_one_example_all_objectives_are_plain_prompt_tuning(make, rows, prompt):
    found = []
    for objective in COUNTS:
        model = make(prompt, objective=objective)
        model.backward(rows)
        found.append(gradient(model))
    assert all(torch.equal(found[0], other) for other in found[1:])


def test_a_gate_belongs_to_its_example_s_copy(make, rows):
    """G00 + G01 and G00 + G11 add up to CoRe's gradient and one more G00."""

    def gate_gradient(rows, **options):
        model = make(gate="trained", **options)
        model.backward(rows)
        return gradients(gate=model.gate)["gate"] * len(rows)

    pair = {name: gate_gradient(rows[:2], sequence_size=2, objective=name) for name in COUNTS}
    alone = gate_gradient(rows[:1])
    assert relative_error(pair["attuning"] + pair["filtering"], pair["core"] + alone) < 1e-4
    assert relative_error(pair["attuning"], pair["core"]) > 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "filter"}, "Unknown objective 'filter'.*Did you mean 'filtering'"),
        ({"objective": "exact", "train_backbone": True}, "a trained backbone has none"),
    ],
)
def test_bad_objectives(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(sequence_size=2, **options)
