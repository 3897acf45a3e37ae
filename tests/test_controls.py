"""CoRe's two controls, against sequences written out for plain transformers."""

import pytest
import torch

from support import PHRASES, WORDS, gradient, relative_error


def answer_loss(model, before, example, start=0):
    """The loss of `example`'s true answer after the ids `before`, with positions from `start`."""
    answer, vocabulary = model.encoder.answers[example.label], model.backbone.get_input_embeddings()
    ids = before + example.ids + answer[:-1]
    inputs = torch.stack([vocabulary.weight[i] if i >= 0 else model.prompt()[~i] for i in ids])
    logits = model.backbone(
        inputs_embeds=inputs[None],
        position_ids=start + torch.arange(len(ids))[None],
        attention_mask=torch.ones(1, len(ids)),
    ).logits[0, -len(answer) :]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")


@pytest.mark.parametrize("words", [WORDS, PHRASES], ids=["words", "phrases"])
@pytest.mark.parametrize("context", ["none", "random-labels"])
def test_a_control_equals_its_sequences_written_out(make, rows, context, words):
    model = make(sequence_size=3, context=context, label_words=words)
    torch.manual_seed(1)
    shown = torch.randint(3, (3,)).tolist()
    assert shown[:2] != [row["label"] for row in rows[:2]]

    expected, before = 0, []
    for example, label in zip(model.encoder.encode(rows[:3], labelled=True), shown, strict=True):
        if context == "none":
            expected += answer_loss(model, [], example, start=len(before)) / 3
            label = example.label
        else:
            expected += answer_loss(model, before, example) / 3
        before = before + example.ids + model.encoder.answers[label]
    expected.backward()
    written_out = gradient(model)

    torch.manual_seed(1)
    assert model.backward(rows[:3]) == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(model), written_out) < 1e-4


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
