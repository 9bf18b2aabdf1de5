"""Models that use ONNX Runtime's own operators, and a check of prepared models against the runtime."""

import numpy as np
import onnx

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.maps import to_proto
from calibrant.backends.onnx.prepare import prepare
from tests import support


def build(text, opset=17, **weights):
    """`support.build`, with the other domains that the text uses."""
    model = support.build(text, opset, **weights)
    domains = [domain for domain in ("com.microsoft", "ai.onnx.ml") if domain in text]
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    return model


def run(model, feed):
    return support.session(model, optimize=False).run(None, feed)


def assert_same_outputs(model, changed, feed):
    for want, got in zip(run(model, feed), run(changed, feed), strict=True):
        assert want.shape == got.shape
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def prepared_proto(model, feed):
    """The prepared model, once it is shown to compute what the given one does."""
    proto = to_proto(prepare(load(model)).ir_model)
    assert_same_outputs(model, proto, feed)
    return proto
