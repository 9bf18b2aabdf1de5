import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import InputSpec, batches
from tests.data.reading import ROWS, TEXT, X, floats, integers, read, samples, values
from tests.support import feeds, mlp, normal


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        [ROWS],
        [(ROWS, np.arange(6))],
        [{"x": ROWS.astype(float), "label": "a"}],
        {"x": ROWS},
        [{"renamed": ROWS}],
        [ROWS.tolist()],
    ],
)
def test_iterables(source):
    assert values(source) == [ROWS.tolist()]


def test_batches_are_kept_stacked_or_filled_with_real_rows():
    assert values(ROWS.reshape(2, 3, 4)) == ROWS.reshape(2, 3, 4).tolist()
    assert values(list(ROWS)) == ROWS[:, None].tolist()
    with pytest.warns(CalibrantWarning, match="repeated"):
        _, last = read(ROWS, [floats("x", 4, 4)])
    assert last.feed["x"].tolist() == ROWS[[4, 5, 4, 5]].tolist()
    assert [sample.name for sample in last.samples] == ["the data, row 4", "the data, row 5"]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=6), st.integers(1, 9))
def test_names_and_labels_follow_their_rows_through_cutting_and_joining(sizes, batch_size):
    ids = [100 * batch + np.arange(size) for batch, size in enumerate(sizes)]
    source = [(np.repeat(part[:, None], 4, axis=1), part) for part in ids]
    found = read(source, batch_size=batch_size)
    assert {len(batch.samples) for batch in found[:-1]} <= {batch_size}
    assert [sample.label for batch in found for sample in batch.samples] == np.concatenate(ids).tolist()
    for batch in found:
        for row, sample in zip(batch.feed["x"], batch.samples, strict=True):
            number, place = divmod(int(row[0]), 100)
            assert sample.label == row[0]
            assert sample.name == (f"batch {number}, row {place}" if sizes[number] > 1 else f"batch {number}")


def test_items_with_an_input_that_has_no_batch_axis_are_not_joined():
    specs = [*X, integers("rate")]
    found = read([(ROWS[:2], 8000), (ROWS[2:], 16000)], specs, batch_size=3)
    assert [(len(batch.feed["x"]), batch.feed["rate"]) for batch in found] == [(2, 8000), (3, 16000), (1, 16000)]


def test_records_are_those_of_the_first_release():
    """Stored checkpoints and statistics know their batches by these."""
    specs = [*TEXT, integers("position_ids", "N", "T"), floats("past_key_values.0.key", "N", 3, "P", 8)]
    found = read([ROWS[:3], ROWS[3:]], batch_size=4) + read(["a b", "é"], TEXT) + read(["a b a"], specs)
    assert [tuple(batch.record)[:4] for batch in found] == [
        (0, 12733043238521812897, 4, "batch 0 to batch 1, rows 0-0"),
        (1, 9307275350126134789, 2, "batch 1, rows 1-2"),
        (0, 8084603871155688694, 2, "the data, texts 1-2"),
        (0, 1875898726177906278, 1, "the data, windows 1-1"),
    ]


def test_data_streams_even_from_a_reused_buffer():
    fetched = []
    buffer = np.empty((1, 4), "f")

    def endless():
        while True:
            buffer[:] = len(fetched)
            fetched.append(1)
            yield buffer

    assert values(endless(), batch_size=2, max_batches=2) == [[[0] * 4, [1] * 4], [[2] * 4, [3] * 4]]
    assert len(fetched) == 4


def test_integers_are_converted_only_if_nothing_is_lost():
    specs = [integers("ids", "N")]
    assert read([np.array([1, 2], "i4")], specs)[0].feed["ids"].dtype == np.int64
    with pytest.raises(CalibrantError, match="cannot represent"):
        read([np.array([1.5])], specs)


@pytest.mark.parametrize("form", ["array", "dict", "file", "folder"])
def test_one_large_array_is_cut_into_enough_batches_to_hold_some_out(write, form):
    array = normal(100, 4)
    source = {"array": array, "dict": {"x": array}, "file": write("set/a.npy", array), "folder": "set"}[form]
    found = read(source)
    assert len(found) >= 16
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in found]), array)
    assert samples(source)[99].name.endswith(", row 99")


@pytest.mark.parametrize(
    ("spec", "largest"), [(floats("x", "N", 3, 224, 224), 1), (InputSpec("x", np.dtype("i8"), ("N", 512)), 2)]
)
def test_cuts_are_small_where_a_row_makes_many_activations(spec, largest):
    array = np.broadcast_to(np.ones(1, spec.dtype), (100_000, *spec.shape[1:]))
    assert next(batches(Data(array), [spec])).record.samples == largest


@pytest.mark.parametrize(
    ("source", "specs"),
    [
        ([normal(100, 4)], X),
        (normal(100), [floats("signal", "T")]),
        (normal(100, 100), [floats("adjacency", "N", "N")]),
        ({"x": normal(100, 4), "edges": np.zeros((2, 7), int)}, [*X, integers("edges", 2, "E")]),
        (normal(1, 100, 4), X),
    ],
    ids=["a batch in a list", "one signal", "a square matrix", "a graph", "a stack"],
)
def test_what_is_one_batch_stays_whole(source, specs):
    assert len(read(source, specs)) == 1


def test_files_of_one_batch_each_stay_whole(write):
    write("set/1.npy", normal(100, 4))
    write("set/2.npy", normal(100, 4))
    assert [batch.record.samples for batch in read("set")] == [100, 100]


@pytest.mark.parametrize("position", [3, 7])
def test_an_outlier_batch_is_named_even_if_held_out(position):
    data = feeds(16, 32)
    data[position]["x"][0, 0] = 1e4
    with pytest.warns(CalibrantWarning, match=f"batch {position} is an outlier: input 'x'"):
        calibrant.quantize(mlp(), data)


@pytest.mark.parametrize("job", [calibrant.quantize, calibrant.calibrate])
@pytest.mark.parametrize(
    ("data", "message"), [([np.zeros((40, 32))], "all zeros"), ([normal(3, 32)], "Too few samples")]
)
def test_poor_data_gets_a_warning(job, data, message):
    with pytest.warns(CalibrantWarning, match=message):
        job(mlp(), data)


def test_a_batch_is_silent_only_if_all_of_its_inputs_are_zero():
    found = read([(ROWS, ROWS * 0), (ROWS * 0, ROWS * 0)], [*X, floats("state", "N", 4)])
    assert [batch.record.silent for batch in found] == [False, True]
