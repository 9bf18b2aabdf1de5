import pytest

import calibrant
from tests.support import build, feeds, normal, optimized_operators, sqnr


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_pad_that_repeats_values_stays_on_integers(mode, tmp_path):
    text = f"""(float[N,3,16,16] x) => (float[N,8,16,16] y) {{
        first = Conv(x, stem)
        active = Relu(first)
        padded = Pad <mode = "{mode}"> (active, pads)
        y = Conv(padded, w)
    }}"""
    model = build(text, stem=normal(8, 3, 1, 1), w=normal(8, 8, 3, 3, seed=1), pads=[0, 0, 1, 1] * 2)
    result = calibrant.quantize(model, feeds(4, 3, 16, 16))
    assert optimized_operators(result.model, tmp_path)["QuantizeLinear"] == 1
    assert sqnr(model, result.model, feeds(4, 3, 16, 16, seed=1)) > 28
    result.report(tmp_path / "report.html")
