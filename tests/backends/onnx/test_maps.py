import numpy as np
import onnx
import pytest

import calibrant
from tests.backends.onnx.graphs import build, run
from tests.support import feeds, normal, operators


@pytest.mark.parametrize(("opset", "weights"), [(11, "int8"), (17, "int4")])
def test_a_sequence_of_maps_stays_an_output(opset, weights, tmp_path):
    model = build(
        """(float[N,64] x) => (seq(map(string, float)) scores) {
            a = MatMul(x, w) p = Softmax(a) scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (p)
        }""",
        opset,
        w=normal(64, 2, scale=0.1),
    )
    given = model.SerializeToString()
    calibrant.quantize(model, feeds(16, 64), weights=weights, verify=False).save(tmp_path / "q.onnx")
    saved = onnx.load(tmp_path / "q.onnx")
    assert model.SerializeToString() == given
    assert saved.graph.output == model.graph.output
    assert "DequantizeLinear" in operators(saved)
    onnx.checker.check_model(saved)
    want, got = ([row["yes"] for row in run(each, {"x": normal(9, 64)})[0]] for each in (model, saved))
    np.testing.assert_allclose(got, want, atol=0.1)
