import numpy as np
import pytest

from calibrant.evaluate.tasks import recognise
from calibrant.evaluate.verdict import Verdict
from tests.evaluate.tasks.judging import judge, network_of, noisy
from tests.support import decibels, normal


def sqnr(want, got, **options):
    return judge({"y": want}, {"y": got}, **options).sqnr_db


def warnings_of(accuracy):
    return " ".join(finding.cause for finding in accuracy.findings)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(1, 10), (32, 2), (32, 1000), (4, 12, 64), (2, 8, 6, 6), (40,)])
@pytest.mark.parametrize(
    "activation", [lambda x: x, lambda x: np.maximum(x, 0), lambda x: np.tanh(4 * x - 9) / 2 + 0.5]
)
def test_an_ordinary_output_has_the_plain_sqnr(shape, seed, activation):
    want = activation(normal(*shape, seed=seed))
    got = noisy(want, 0.01 * np.abs(want).max())
    assert sqnr(want, got) == pytest.approx(decibels(want, got), abs=0.01)


def test_idle_features_raise_no_alarm():
    want = normal(32, 256)
    want[:, 5::40] *= 1e-4
    assert sqnr(want, noisy(want, 0.01)) == pytest.approx(40, abs=1)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("small", [np.s_[4:], np.s_[:1], np.s_[::2]])
@pytest.mark.parametrize("ratio", [20, 1000])
def test_a_large_part_does_not_hide_a_small_one(axis, small, ratio):
    want = ratio * normal(6, 24, 24, 24)
    part = (slice(None),) * axis + (small,)
    want[part] /= ratio
    got = noisy(want, 0.5)
    accuracy = judge({"y": want}, {"y": got})
    assert accuracy.sqnr_db == pytest.approx(decibels(want[part], got[part]), abs=0.01)
    assert (accuracy.verdict, accuracy.task.agreement) == (Verdict.COLLAPSED, pytest.approx(0.5, abs=0.02))


@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, 1e9, -3.4e38, -np.inf, np.nan])
def test_masks_and_nan_are_no_signal(mask):
    logits = normal(16, 40)
    hidden = normal(16, 40, seed=1) > 0.5
    added = np.where(hidden, mask, 0).astype(np.float32)
    got = noisy(logits, 0.1)
    assert sqnr(logits + added, got + added) == pytest.approx(decibels(logits[~hidden], got[~hidden]), abs=0.1)


def test_a_mask_that_is_lost_is_an_error():
    logits = normal(16, 40)
    assert sqnr(np.where(normal(16, 40, seed=1) > 0, -np.inf, logits), logits) < 0


@pytest.mark.parametrize("offset", [50, -1000, 1000 * normal(12), np.repeat([0, 500], 6)])
def test_an_offset_is_no_signal(offset):
    want = normal(64, 12)
    offset = np.float32(offset)
    assert sqnr(want + offset, noisy(want, 0.1) + offset) == pytest.approx(20, abs=1)


def test_padding_does_not_count():
    mask = np.arange(8) < np.array([[3], [8]])
    want = normal(2, 8, 16)
    assert sqnr(want, np.where(mask[..., None], want, 0), feed={"attention_mask": mask * 1}) == 200


def test_an_output_of_only_nan_is_not_measured():
    accuracy = judge({"a": normal(8, 4), "b": np.full((8, 4), np.nan, "f")})
    assert (accuracy.sqnr_db, accuracy.verdict) == (None, Verdict.UNMEASURED)
    assert "NaN in 100% of output 'b'" in warnings_of(accuracy)


def test_another_shape_meets_no_budget():
    accuracy = judge({"logits": normal(8, 4)}, {"logits": normal(8, 5)})
    assert (accuracy.sqnr_db, accuracy.scoring.drop.value) == (-200, 1)


def test_integers_have_an_equal_share_and_no_sqnr():
    want = np.arange(200).reshape(20, 10)
    accuracy = judge({"y": want}, {"y": np.where(want % 4, want, -1)})
    assert (accuracy.sqnr_db, accuracy.task.agreement, accuracy.verdict) == (None, 0.75, Verdict.DIFFERENT)


def test_pixels_that_are_off_by_one_are_close():
    want = np.random.default_rng(0).integers(0, 255, (8, 3, 8, 8), np.uint8)
    assert sqnr(want, want + 1, producer="Clip") == pytest.approx(decibels(want, want + 1.0))


def test_order_counts_only_where_entries_are_selected_by_value():
    want = {"points": normal(8, 30, 3), "indices": np.tile(np.arange(30), (8, 1))}
    got = {"points": want["points"][:, ::-1], "indices": want["indices"][..., ::-1]}
    assert judge(want, got, producer="TopK").task.agreement == 1
    assert judge(want, got).verdict is Verdict.COLLAPSED


def test_the_worst_sample_is_named():
    want = normal(50, 6)
    got = noisy(want, 0.01)
    got[17] += 0.3
    assert judge({"y": want}, {"y": got}).scoring.worst[0].sample.name == "sample 17"


def test_peaks_in_few_samples_are_too_few_to_tell():
    want = np.zeros((40, 30), "f")
    want[:3, 0] = 1
    assert "only about 3 of the 40 samples" in warnings_of(judge({"y": want}, {"y": want * 0.99}))


def test_error_weights_give_each_parts_relative_error():
    want = normal(16, 8) * np.repeat(np.float32([500, 1]), 4)
    want[0, 0] = -np.inf
    outputs = {"y": want, "present.0.key": normal(16, 8)}
    feed = {"x": want}
    weights = recognise(network_of(outputs), {}, outputs, feed).error_weights(outputs, feed)
    error = 0.1 * np.nan_to_num(want, neginf=1e6)
    assert (list(weights), np.sum(weights["y"] * error**2)) == (["y"], pytest.approx(2 * 0.1**2))


def test_rows_that_only_fill_a_batch_do_not_count():
    want = normal(8, 5)
    got = np.vstack([want[:6], -want[6:]])
    accuracy = judge({"logits": want}, {"logits": got}, labels=[None] * 6)
    assert (accuracy.sqnr_db, accuracy.outputs[0].top1_agreement, accuracy.task.samples) == (200, 1, 6)
