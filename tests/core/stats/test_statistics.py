import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from calibrant import ActivationStats, CalibrantError, Statistics
from calibrant.core.stats import BatchRecord, Collector, View, Window, row_samples, sensitivities
from calibrant.support.archive import archive_version, read_archive, write_archive
from tests.support import normal

VIEWS = [
    View("x", 1),
    View("x", 1, Window((2,), (1,), (1,), (1, 0))),
    View("x", 1, Window((3,), (2,), (1,), "SAME_UPPER")),
]


def record(position):
    # Digests fall as positions rise, and need all 64 bits.
    return BatchRecord(position, 2**64 - 1 - 977 * position, 2, f"batch {position}")


def add(collector, position):
    collector.observe(record(position), "x", [normal(2, 3, 5, seed=position)], VIEWS)
    collector.add_sensitivity(record(position), "x", np.full((2, position), position))
    if position % 2:
        collector.add_sensitivity(record(position), "odd", np.float64(position))
    collector.finish_batch(record(position))


def collected(*positions, fingerprint="model", rows=8):
    collector = Collector(fingerprint, rows)
    for position in positions:
        add(collector, position)
    return collector.statistics()


@pytest.fixture
def saved(tmp_path):
    def content(stats):
        stats.save(tmp_path / "compared.calib")
        return (tmp_path / "compared.calib").read_bytes()

    return content


def test_any_order_sharding_or_threads_give_the_same_file(saved):
    whole = saved(collected(0, 1, 2, 3, 4))
    assert saved(collected(4, 1).merge(collected(3), collected(2, 0))) == whole
    collector = Collector("model", 8)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda position: add(collector, position), [3, 0, 4, 2, 1]))
    assert saved(collector.statistics()) == whole


def test_statistics_do_not_change_once_they_are_handed_out(saved):
    collector = Collector("model", 8)
    add(collector, 0)
    early = collector.statistics()
    for position in (1, 2, 3):
        add(collector, position)
    early.merge(collected(5, 6))
    assert saved(early) == saved(collected(0))
    assert saved(collector.statistics()) == saved(collected(0, 1, 2, 3))


@pytest.mark.parametrize("way", ["merged", "file", "pickle"])
def test_everything_survives(way, tmp_path):
    stats = collected(3, 0).merge(collected(2, 1))
    if way == "file":
        stats.save(tmp_path / "s.calib")
        stats = Statistics.load(tmp_path / "s.calib")
    if way == "pickle":
        stats = pickle.loads(pickle.dumps(stats))

    original = collected(0, 1, 2, 3)
    assert (stats.fingerprint, stats.rows, stats.batches) == ("model", 8, [record(at) for at in range(4)])
    assert dict(stats) == dict(original)
    for view in VIEWS:
        np.testing.assert_equal(row_samples(stats)[view].arrays(), row_samples(original)[view].arrays())
    estimates = sensitivities(stats)
    assert list(estimates) == ["odd", "x"]
    assert [(estimate.shape, estimate.item()) for estimate in estimates["odd"]] == [((), 1), ((), 3)]
    assert len(estimates["x"]) == 4
    for position, estimate in enumerate(estimates["x"]):
        np.testing.assert_array_equal(estimate, np.full((2, position), position, "f"), strict=True)


def test_a_sensitivity_is_a_copy():
    values = np.ones(3, "f")
    collector = Collector("model")
    collector.add_sensitivity(record(0), "x", values)
    values[:] = 5
    assert sensitivities(collector.statistics())["x"][0].tolist() == [1, 1, 1]


def test_many_sensitivities_add_only_their_names_to_the_header(saved):
    collector = Collector("model")
    for position in range(16):
        for tensor in range(1000):
            collector.add_sensitivity(record(position), f"t{tensor}", np.ones(2))
    header_size = int.from_bytes(saved(collector.statistics())[:8], "little")
    assert header_size < 12_000


def test_version_1_opens_without_sensitivities_and_is_saved_as_version_3(tmp_path):
    old = Statistics.load(Path(__file__).parents[2] / "released" / "v1.calib")
    assert sensitivities(old) == {}
    old.save(tmp_path / "s.calib")
    assert archive_version(tmp_path / "s.calib") == 3
    assert dict(Statistics.load(tmp_path / "s.calib")) == dict(old)


@pytest.mark.parametrize("array", ["tensor.0.bins", "view.0.keys", "sensitivity.values", "sensitivity.shapes"])
def test_a_file_with_a_short_array_is_damaged(array, tmp_path):
    path = tmp_path / "s.calib"
    collected(1, 2).save(path)
    with read_archive(path, "statistics", 3) as (content, arrays):
        write_archive(path, "statistics", 3, content, arrays | {array: arrays[array][:-1]})
    with pytest.raises(CalibrantError, match="damaged"):
        Statistics.load(path)


@pytest.mark.parametrize(
    ("positions", "options", "message"),
    [
        ([2], {"fingerprint": "other"}, "another model"),
        ([2], {"rows": 4}, "same --rows"),
        ([1, 2], {}, "batch 1 would"),
    ],
)
def test_merging_refuses_what_would_be_wrong(positions, options, message):
    with pytest.raises(CalibrantError, match=message):
        collected(0, 1).merge(collected(*positions, **options))


def test_a_batch_may_recur_in_the_data_and_two_sources_may_share_positions():
    for other in (record(0)._replace(position=1), record(0)._replace(digest=7)):
        collector = Collector("model", 8)
        collector.finish_batch(other)
        assert len(collected(0).merge(collector.statistics()).batches) == 2


def test_the_turns_of_a_loop_count_as_one_batch_with_rows_of_their_own():
    collector = Collector("model", 50)
    collector.observe(record(0), "x", [np.zeros((100, 2)), np.ones((100, 2))], [View("x", -1)])
    collector.observe(record(0), "never", [])
    stats = collector.statistics()
    assert (stats["x"].batch_extremes, stats["never"].count) == ([(0, 1)], 0)
    assert len(set(row_samples(stats)[View("x", -1)].arrays()["keys"])) == 50


def test_statistics_made_by_hand_are_a_sorted_mapping():
    assert list(Statistics({"b": ActivationStats(), "a": ActivationStats()})) == ["a", "b"]
    with pytest.raises(CalibrantError, match="whole number"):
        Statistics(rows=-1)


def test_batches_extremes_are_in_the_order_of_the_data():
    batches = [normal(2, 3, 5, seed=position) for position in range(4)]
    merged = collected(2, 0).merge(collected(3, 1))
    assert merged["x"].batch_extremes == [(batch.min(), batch.max()) for batch in batches]
