"""The contexts, against sequences written out for plain transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from coregate import register
from coregate.models.contexts import Placement
from support import PHRASES, WORDS, gradient, relative_error


def written_out_loss(model, examples, context, shown):
    """Each answer's loss from a stock model, with a mask and position ids that are spelled out."""
    stock = AutoModelForCausalLM.from_pretrained(model.settings.model, attn_implementation="eager")
    words, total, before, starts = stock.get_input_embeddings().weight, 0, [], []
    for example, label in zip(examples, shown, strict=True):
        answer = model.encoder.answers[example.label]
        ids, starts = before + example.ids + answer[:-1], [*starts, len(before)]
        positions, sees = torch.arange(len(ids)), torch.ones(len(ids), len(ids)).tril().bool()
        for start in starts[1:]:
            if context == "restarted":
                positions[start:] = torch.arange(len(ids) - start)
            elif context in ("none", "first-token"):
                sees[start:, int(context == "first-token") : start] = False
        logits = stock(
            inputs_embeds=torch.stack([words[i] if i >= 0 else model.prompt()[~i] for i in ids])[
                None
            ],
            position_ids=positions[None],
            attention_mask=torch.where(sees, 0, -1e30)[None, None],
        ).logits[0, -len(answer) :]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        before = before + example.ids + model.encoder.answers[label]
    return total / len(examples)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("words", [WORDS, PHRASES], ids=["words", "phrases"])
@pytest.mark.parametrize("context", ["full", "none", "first-token", "restarted", "random-labels"])
def test_a_context_equals_its_sequence_written_out(make, rows, context, words, architecture):
    model = make(model=architecture, sequence_size=3, context=context, label_words=words)
    shown = true = [row["label"] for row in rows[:3]]
    if context == "random-labels":
        torch.manual_seed(1)
        shown = torch.randint(3, (3,)).tolist()
        assert shown[:2] != true[:2]
    examples = model.encoder.encode(rows[:3], labelled=True)
    expected = written_out_loss(model, examples, context, shown)
    expected.backward()
    written_out = gradient(model)

    torch.manual_seed(1)
    assert model.backward(rows[:3]) == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(model), written_out) < 1e-4


def test_a_user_s_context_weighs_later_examples_by_the_training_s_progress(make, rows):
    seen = []

    @register("context", "fading")
    def fading(turn):
        seen.append(turn.progress)
        return Placement(weight=1 - turn.progress if turn.index else 1)

    options = {"sequence_size": 2, "steps": 3, "learning_rate": 1e-12}
    model = make(context="fading", **options).fit(rows[:2])
    assert sorted(set(seen)) == [0, 0.5, 1]
    first, last = ([rows[i] for i in model.batches[step]] for step in (0, -1))
    assert model.history[0]["loss"] == pytest.approx(make(**options).backward(first))
    assert model.history[-1]["loss"] == pytest.approx(model.loss(last[:1]) / 2, rel=1e-5)


def test_positions_that_the_model_lacks_are_refused(make, rows):
    register("context", "far")(lambda turn: Placement(start=250))
    with pytest.raises(ValueError, match=r"asks for the positions 250 to .* has 0 to 255"):
        make(sequence_size=2, context="far").fit(rows)


def test_with_rotary_positions_running_on_changes_nothing(make, rows):
    alone, moved = make(model="llama"), make(model="llama", sequence_size=2, context="none")
    assert moved.backward(rows) == pytest.approx(alone.backward(rows), rel=1e-4)


def test_the_random_labels_follow_from_the_seed(make, rows):
    first, again = (
        make("prefix", sequence_size=2, context="random-labels", steps=3).fit(rows).history
        for _ in range(2)
    )
    assert first == again != make("prefix", sequence_size=2, steps=3).fit(rows).history


@pytest.mark.parametrize("options", [{}, {"sequence_size": 2, "objective": "filtering"}])
def test_a_control_needs_core_s_packed_sequences(make, options):
    with pytest.raises(ValueError, match="is a control for CoRe's packed sequences"):
        make(context="none", **options)
