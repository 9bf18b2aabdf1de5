from pathlib import Path

import numpy as np
import onnx
import pytest

import calibrant
from calibrant.backends.onnx.fingerprint import first_fingerprint
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from tests.support import build, normal

RELEASED = Path(__file__).parents[2] / "released" / "v1.plans"
TEXT = "(float[N,16] x) => (float[N,16] y) { a = MatMul(x, u) r = LeakyRelu <alpha = 0.1> (a) y = MatMul(r, v) }"
U = normal(16, 16, seed=1)
V = normal(16, 16, seed=2)


def fingerprint(model, stored=None):
    return prepare(load(model), stored_fingerprint=stored).network.fingerprint


def test_the_way_of_storing_weights_does_not_matter(tmp_path):
    onnx.save(build(TEXT, v=V, u=U), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert fingerprint(tmp_path / "m.onnx") == fingerprint(build(TEXT, u=U, v=V))


@pytest.mark.parametrize(
    "other",
    [
        build(TEXT, v=U, u=V),
        build(TEXT, u=U, v=np.nextafter(V, 9, dtype="f")),
        build(TEXT.replace("0.1", "0.2"), u=U, v=V),
        build(TEXT.replace("{ a = ", "{ [first] a = "), u=U, v=V),
        build(TEXT, opset=13, u=U, v=V),
    ],
    ids=["swapped weights", "last bit", "attribute", "node name", "opset"],
)
def test_another_model_has_another_fingerprint(other):
    assert fingerprint(other) != fingerprint(build(TEXT, u=U, v=V))


def test_a_fingerprint_of_the_first_release_is_accepted_for_its_model_only():
    stored = calibrant.Plan.load(next(RELEASED.glob("cnn*.plan"))).fingerprint
    assert fingerprint(RELEASED / "cnn.onnx") != stored
    assert fingerprint(RELEASED / "cnn.onnx", stored) == stored
    assert fingerprint(RELEASED / "decoder.onnx", stored) != stored


def test_files_of_the_first_release_get_the_graph_that_they_name():
    text = "(float[N,2,5,5] x) => (float[N,2,5,5] y) { p = Pad(x, pads) y = Conv(p, w) }"
    loaded = load(build(text, pads=np.array([0, 0, 1, 1] * 2), w=(2, 2, 3, 3)))
    assert "p" not in prepare(loaded).network.floats
    assert "p" in prepare(loaded, stored_fingerprint=first_fingerprint(loaded.model)).network.floats
