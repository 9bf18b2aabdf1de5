"""A part of the data is drawn from all of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant import CalibrantWarning
from calibrant.data.drawing import Draw, draw, drawn_positions
from tests.data.reading import TEXT, X, integers, labels, read, samples, values

SORTED = np.arange(400, dtype="f").repeat(4).reshape(400, 4)


@given(st.integers(1, 3000), st.integers(1, 200))
def test_a_draw_leaves_no_long_gap(length, count):
    drawn = draw(range(length), count)
    assert drawn == sorted(drawn_positions(count, among=length))
    assert len(drawn) == min(count, length)
    assert np.diff([*drawn, length]).max() <= 3 * length / len(drawn)


@given(st.lists(st.floats(0, 0.6), min_size=1, max_size=40), st.randoms(), st.booleans())
def test_the_order_of_the_offers_does_not_show_and_nothing_is_lost(shares, random, from_the_top):
    def kept(positions, asks_first):
        drawn = Draw(from_the_top)
        released = []
        for position in positions:
            is_wanted = not asks_first or drawn.wants(position)
            released += drawn.offer(position, position, shares[position]) if is_wanted else [position]
        assert sorted(drawn.items + released) == list(range(len(shares)))
        return drawn.items

    assert kept(range(len(shares)), False) == kept(random.sample(range(len(shares)), len(shares)), True)


class Loader:
    """It tells its length, and may give another order each time."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter(self.rows[:, None])


@pytest.mark.parametrize("source", [SORTED, list(SORTED[:, None]), Loader(SORTED)], ids=["array", "list", "loader"])
def test_max_batches_are_drawn_from_all_of_the_data(source):
    drawn = np.array(values(source, batch_size=1, max_batches=8))[:, 0, 0]
    assert len(drawn) == 8
    assert set(drawn // 100) == {0, 1, 2, 3}


def test_a_long_loader_is_read_only_in_part_and_that_is_said():
    with pytest.warns(CalibrantWarning, match="first 128 of the loader"):
        assert np.max(values(Loader(SORTED), max_batches=2)) < 128


def test_drawn_samples_keep_their_labels(write):
    for batch in read(SORTED, X, labels=range(400), batch_size=2, max_batches=5):
        assert [sample.label for sample in batch.samples] == batch.feed["x"][:, 0].tolist()
    write("t.csv", "text,label\n" + "a,0\n" * 200 + "b,1\n" * 200)
    drawn = samples("t.csv", TEXT, max_batches=2)
    assert sorted((sample.text, sample.label) for sample in drawn) == [("a", 0)] * 8 + [("b", 1)] * 8
    assert set(labels("t.csv", TEXT, labels=[7] * 200 + [8] * 200, max_batches=2)) == {7, 8}


def test_a_decoders_windows_come_from_every_file_of_a_large_corpus(write):
    write("texts/a.txt", "a a a a\n" * 20_000)
    write("texts/b.txt", "b b b b\n" * 20_000)
    windows = values("texts", [integers("input_ids", "N", "T")], max_length=16, max_batches=10)
    assert len(windows) == 10
    assert np.mean(np.array(windows) == 2) == pytest.approx(0.5, abs=0.15)
