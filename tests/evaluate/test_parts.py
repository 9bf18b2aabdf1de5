"""No part of an output hides behind another, whatever the model is for."""

import numpy as np
import pytest

import calibrant
from calibrant.evaluate.verdict import Verdict
from tests.evaluate.tasks.judging import judge, noisy
from tests.support import build, decibels, feeds, normal, session

DATA = feeds(8, 32, count=5)
# Each puts the 2 values of the branch `small` among the 510 or 512 of `large`.
JOINS = {
    "Concat": "y = Concat <axis = 1> (large, small)",
    "Concat, and moved on": """j = Concat <axis = 1> (small, large) r = Reshape(j, cube)
        t = Transpose <perm = [0, 2, 1]> (r) s = Slice(t, one, far, one) y = Tanh(s)""",
    "Concat, split and joined again": """j = Concat <axis = 1> (large, small) a, b = Split <axis = 1> (j)
        n = Neg(a) y = Concat <axis = 1> (b, n)""",
    "ScatterND": "l = Transpose(large) s = Transpose(small) j = ScatterND(l, places, s) y = Transpose(j)",
}


def joined(join, gain):
    text = f"(float[N, 32] x) => (float[] y) {{ large = MatMul(x, w) small = MatMul(x, v) {join} }}"
    constants = {"cube": [0, -1, 2], "one": [1], "far": [99], "places": [[7], [300]]}
    model = build(text, w=normal(32, 510, scale=0.1), v=gain * normal(32, 2, scale=0.1), **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_small_branch_of_the_same_size_of_values_is_judged_by_itself(join):
    model, damaged = joined(join, 1.0), joined(join, 0.75)
    want, got = (np.concatenate([session(each).run(None, feed)[0] for feed in DATA]) for each in (model, damaged))
    assert decibels(want, got) > 30
    comparison = calibrant.compare(model, damaged, DATA)
    assert comparison.sqnr_db == pytest.approx(decibels(want[want != got], got[want != got]), abs=0.01)
    assert comparison.verdict == "different"
    assert calibrant.compare(model, joined(join, 0.99), DATA).verdict == "close"


def test_branches_along_two_axes_give_a_part_for_each_pair():
    def model(gain):
        text = """(float[N, 32] x) => (float[N, 104, 6] y) {
            a = MatMul(x, u) b = MatMul(x, v) fine = Reshape(a, rows) coarse = Reshape(b, rows)
            all = Concat <axis = 1> (fine, coarse) first, last = Split <axis = 2> (all, sizes)
            bent = Tanh(last) y = Concat <axis = 2> (first, bent) }"""
        gains = np.tile(np.float32([1, 1, 1, 1, 1, gain]), 4)
        return build(text, u=(32, 600), v=normal(32, 24, scale=0.04) * gains, rows=[0, -1, 6], sizes=[5, 1])

    (output,) = calibrant.compare(model(1), model(0), DATA).outputs
    assert (output.sqnr_db, output.worst_part) == (pytest.approx(0), "column 5, rows 100 to 103")


def verdict(want, got):
    return judge({"y": want}, {"y": got}).verdict


def test_one_lost_column_of_a_thousand_shows():
    want = normal(40, 1000)
    got = noisy(want, 0.01)
    assert verdict(want, got) is Verdict.CLOSE
    got[:, 123] = 0
    accuracy = judge({"y": want}, {"y": got})
    assert (accuracy.sqnr_db > 28, accuracy.findings[0].cause) == (True, "column 123 of output 'y' is lost")


def test_a_model_that_ignores_its_input_is_not_close():
    anchors = normal(50, 4)
    want = anchors + normal(40, 50, 4, scale=0.05)
    constant = np.broadcast_to(anchors, want.shape)
    assert (decibels(want, constant) > 25, verdict(want, constant)) == (True, Verdict.DIFFERENT)
    assert verdict(want, noisy(want, 0.005)) is Verdict.CLOSE


def test_a_classifier_that_is_shown_only_one_class_proves_little():
    want = np.float32([6, 0, -6]) + normal(40, 3, scale=0.3)
    accuracy = judge({"logits": want}, {"logits": np.tile(want.mean(0), (40, 1))})
    assert accuracy.task.agreement == 1
    assert accuracy.verdict in (Verdict.DIFFERENT, Verdict.COLLAPSED)


def test_loud_samples_do_not_hide_ruined_quiet_ones():
    want = normal(60, 64) * np.repeat(np.float32([1, 1, 0.01]), 20)[:, None]
    got = noisy(want, 0.01)
    assert (decibels(want, got) > 35, verdict(want, got)) == (True, Verdict.DIFFERENT)


def test_a_probability_that_never_fires_shows_nothing():
    want = np.exp(normal(40, 100, scale=0.5) - 8)
    assert verdict(want, 0 * want) is Verdict.INCONCLUSIVE
    assert verdict(want, want + 0.5) is Verdict.COLLAPSED


def test_an_offset_that_a_rows_logits_share_is_no_signal():
    tokens = {"input_ids": np.random.default_rng(0).integers(0, 50, (8, 12))}
    logits = normal(8, 12, 50)
    offsets = 300 * normal(8, 12, 1)
    accuracy = judge({"logits": logits + offsets}, {"logits": noisy(logits, 0.1) + offsets}, feed=tokens)
    assert (accuracy.task.name, accuracy.sqnr_db) == ("language-modelling", pytest.approx(20, abs=0.5))
