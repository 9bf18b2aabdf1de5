"""Tensors that preparing folds away can still be observed, for tools that work on the model as it was given."""

import numpy as np
import pytest

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.stats import Collector
from calibrant.data import Data, batches
from calibrant.graph.planning.needs import Needs
from tests.backends.onnx.graphs import build
from tests.support import feeds, initializers


def model_with_folds():
    return build(
        """(float[1,4,6,6] x) => (float[1,4,8,8] y) {
            half = Constant <value = float {0.5}> () w = Mul(raw, half)
            p = Pad(x, pads) c = Conv(p, w) n = BatchNormalization(c, gain, shift, shift, variance) y = Add(n, half)
        }""",
        raw=(4, 4, 1, 1),
        pads=[0, 0, 1, 1] * 2,
        gain=np.array([0, 2, 3, 4], "f"),
        shift=(4,),
        variance=np.ones(4, "f"),
    )


def test_their_statistics_are_those_of_the_given_model():
    model = model_with_folds()
    data = feeds(1, 4, 6, 6, count=3)
    prepared = prepare(load(model))
    assert prepared.folded_away == {"half", "w", "p", "c", "n"}
    collector = Collector("")
    with prepared.observer(Needs(prepared.folded_away, frozenset())) as observer:
        for batch in batches(Data(data), prepared.inputs):
            observer.observe(batch, collector)
    stats = collector.statistics()
    weight = initializers(model)["raw"][..., 0, 0] / 2
    convolved = np.einsum("oc,nchw->nohw", weight, np.concatenate([feed["x"] for feed in data]))
    assert (stats["c"].min_val, stats["c"].max_val) == pytest.approx((convolved.min(), convolved.max()))
    assert (stats["p"].count, stats["w"].count, stats["half"].max_val) == (3 * 4 * 8 * 8, 16, 0.5)
