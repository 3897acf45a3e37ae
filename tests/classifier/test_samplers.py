"""The five ways of choosing who shares a sequence."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coregate.classifier import samplers
from coregate.models.sampling import PARTNERS

SAMPLINGS = ["standard", *PARTNERS]


def batches(rows, batch_size, steps, seed, sampling, vectors):
    known = samplers.TrainingRows(np.zeros(rows, int), [""] * rows, lambda: vectors)
    return samplers.batches(known, batch_size, steps, seed, sampling)


def unit_vectors(rows, width=8):
    vectors = np.random.default_rng(1).normal(size=(rows, width)).astype("float32")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@given(st.integers(1, 40), st.integers(2, 9), st.sampled_from(SAMPLINGS), st.integers(0, 99))
def test_every_row_appears_once_in_each_epoch(rows, batch_size, sampling, seed):
    steps = math.ceil(rows / batch_size)
    drawn = list(batches(rows, batch_size, 2 * steps, seed, sampling, unit_vectors(rows)))
    for epoch in (drawn[:steps], drawn[steps:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(rows))
        assert all(len(batch) == batch_size for batch in epoch[:-1])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_order_depends_on_the_seed_and_changes_with_the_epoch(sampling):
    def draw(seed):
        return list(batches(20, 20, 2, seed, sampling, unit_vectors(20)))

    assert draw(0) == draw(0) != draw(1)
    assert draw(0)[0] != draw(0)[1]


@pytest.mark.parametrize("sampling", ["max", "max_10pct", "min_10pct", "min"])
def test_a_partner_has_the_promised_rank_among_the_unseen(sampling):
    vectors, unseen, ranks = unit_vectors(200), set(range(200)), []
    for batch in batches(200, 8, 25, 0, sampling, vectors):
        unseen -= set(batch[0::2])
        for anchor, partner in zip(batch[0::2], batch[1::2], strict=True):
            cosines = vectors @ vectors[anchor]
            ranked = sorted(unseen, key=cosines.__getitem__, reverse=sampling.startswith("max"))
            ranks.append(ranked.index(partner))
            assert ranks[-1] < math.ceil(len(unseen) / 10)
            unseen.remove(partner)
    assert max(ranks) > 10 if sampling.endswith("10pct") else max(ranks) == 0


def test_an_epoch_of_27000_rows_needs_no_matrix_of_all_pairs():
    vectors = unit_vectors(27_000)
    tracemalloc.start()
    seen = sum(map(len, batches(27_000, 32, 844, 0, "max_10pct", vectors)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == 27_000
    assert peak < 20e6  # all pairs would take 2.9e9 bytes


def test_training_pairs_rows_by_their_meaning(make):
    texts = ["The dog barked.", "Shares fell sharply.", "A puppy was barking.", "Stocks dropped."]
    rows = [{"premise": text, "hypothesis": "", "label": 0} for text in texts]
    for sampling, alike in (("max", True), ("min", False)):
        model = make(sequence_size=2, batch_size=2, steps=4, sampling=sampling).fit(rows)
        assert [a % 2 == b % 2 for a, b in model.batches] == [alike] * 4


@pytest.mark.parametrize("progress", [True, False])
def test_embedding_the_rows_shows_a_bar_unless_progress_is_off(make, capsys, progress):
    rows = [{"premise": text, "hypothesis": "", "label": 0} for text in ("Rain.", "Snow.")]
    make(sequence_size=2, batch_size=2, steps=1, sampling="max", progress=progress).fit(rows)
    assert ("Batches" in capsys.readouterr().err) == progress
