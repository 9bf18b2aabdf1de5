"""What a TopK or a suppression puts in order is compared as a set."""

import numpy as np
import pytest

import calibrant
from tests.evaluate.tasks.judging import noisy
from tests.support import build, decibels, feeds, normal, session

DATA = feeds(1, 32, count=24)
PICKING = (
    "s = MatMul(x, w) f = MatMul(x, u) items = Reshape(f, rows) best, order = TopK(s, k) picked = Reshape(order, flat)"
)
FORMS = {
    "items with their scores": f"""(float[1, 60, 5] y, float[1, 60] best) {{
        {PICKING} y = Gather <axis = 1> (items, picked) }}""",
    "items along the last axis": f"""(float[1, 5, 60] y) {{ {PICKING}
        g = Gather <axis = 1> (items, picked) y = Transpose <perm = [0, 2, 1]> (g) }}""",
    "tokens that pass further layers": f"""(float[1, 60, 8] y) {{ {PICKING}
        g = Gather <axis = 1> (items, picked) m = MatMul(g, v) y = Tanh(m) }}""",
}
SCORES = normal(32, 400)
ITEMS = normal(32, 2000, scale=0.1)


def picking(form, scores=SCORES, items=ITEMS):
    constants = {"rows": [1, 400, 5], "k": [60], "flat": [-1], "v": (5, 8)}
    return build(f"(float[1, 32] x) => {form}", w=scores, u=items, **constants)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_swapped_neighbours_are_close_and_other_items_are_not(form):
    model = picking(form)
    swapping = picking(form, noisy(SCORES, 0.01), noisy(ITEMS, 0.001))
    assert decibels(*([session(each).run(None, feed)[0] for feed in DATA] for each in (model, swapping))) < 10
    assert calibrant.compare(model, swapping, DATA).verdict == "close"
    for broken in (picking(form, scores=-SCORES), picking(form, items=noisy(ITEMS, 0.05))):
        assert calibrant.compare(model, broken, DATA).verdict in ("different", "collapsed")


def test_an_item_must_keep_its_own_score():
    """Both outputs hold the same sets as before, but no longer belong together."""
    form = FORMS["items with their scores"]
    backwards = form.replace(
        "y = Gather <axis = 1> (items, picked)", "b = Gather(picked, back) y = Gather <axis = 1> (items, b)"
    )
    mixed_up = picking(backwards)
    mixed_up.graph.initializer.extend(build("() => () {}", back=np.arange(60)[::-1]).graph.initializer)
    assert calibrant.compare(picking(form), mixed_up, DATA).verdict in ("different", "collapsed")


def test_what_is_pooled_from_the_best_items_keeps_its_order():
    form = f"""(float[1, 5] y) {{ {PICKING}
        g = Gather <axis = 1> (items, picked) y = ReduceMax <axes = [1], keepdims = 0> (g) }}"""
    gains = np.tile(np.geomspace(1, 4, 5, dtype="f"), 400)
    turned = (ITEMS * gains).reshape(32, 400, 5)[..., ::-1].reshape(32, -1)
    assert (
        calibrant.compare(picking(form, items=ITEMS * gains), picking(form, items=turned), DATA).verdict == "collapsed"
    )


def suppressing(scores, shift=0.0):
    text = """(float[1, 32] x) => (float[K, 4] y) {
        s = MatMul(x, w) p = Reshape(s, by_class) kept = NonMaxSuppression(boxes, p, most, overlap, least)
        index = Gather <axis = 1> (kept, two) g = Gather <axis = 1> (boxes, index)
        m = Add(g, shift) y = Reshape(m, rows) }"""
    starts = np.random.default_rng(0).uniform(0, 100, (1, 400, 2))
    boxes = np.dstack([starts, starts + 3]).astype("f")
    settings = {"most": [100], "overlap": np.float32([0.5]), "least": np.float32([6]), "shift": np.float32(shift)}
    return build(text, w=scores, boxes=boxes, by_class=[1, 1, -1], two=np.array(2), rows=[-1, 4], **settings)


def test_lists_of_another_length_are_compared_too():
    comparison = calibrant.compare(suppressing(SCORES), suppressing(noisy(SCORES, 0.01)), DATA)
    assert (comparison.verdict, comparison.outputs[0].mismatched_batches) == ("close", 0)
    for broken in (suppressing(SCORES / 10), suppressing(SCORES, shift=200)):
        assert calibrant.compare(suppressing(SCORES), broken, DATA).verdict == "collapsed"
