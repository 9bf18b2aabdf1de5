"""The float work between integer layers, in the forms that ONNX Runtime has one kernel for."""

import numpy as np
import pytest

import calibrant
from tests.support import build, feeds, operators, optimized_operators, sqnr

SPLIT = "{0}4 = Reshape({0}, split) {0}_heads = Transpose <perm = [0, 2, 1, 3]> ({0}4)"
ATTENTIONS = {
    "heads": f"""{SPLIT.format("q")} {SPLIT.format("k")} {SPLIT.format("v")}
        keys = Transpose <perm = [0, 1, 3, 2]> (k_heads) scores = MatMul(q_heads, keys)
        shares = Softmax(scores) y = MatMul(shares, v_heads)""",
    "one head": """keys = Transpose <perm = [0, 2, 1]> (k) scores = MatMul(q, keys)
        shares = Softmax(scores) y = MatMul(shares, v)""",
}
ATTENTIONS["over queries"] = ATTENTIONS["one head"].replace("Softmax", "Softmax <axis = 1> ")
ATTENTIONS["shared keys"] = ATTENTIONS["heads"].replace(
    "scores = MatMul(q_heads, keys)", "mean = ReduceMean <axes = [1]> (keys) scores = MatMul(q_heads, mean)"
)


@pytest.mark.parametrize(
    ("form", "tokens", "is_fused"),
    [
        ("heads", 512, True),
        ("one head", 512, True),
        ("heads", 511, False),
        ("over queries", 512, False),
        ("shared keys", 512, False),
    ],
)
def test_long_attention_is_one_operator_with_the_same_result(form, tokens, is_fused):
    shape = f"N, {tokens}, 32" if "4 =" not in ATTENTIONS[form] else f"N, 2, {tokens}, 16"
    model = build(
        f"""(float[N, {tokens}, 32] x) => (float[{shape}] y) {{
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) {ATTENTIONS[form]}
        }}""",
        **dict.fromkeys(["wq", "wk", "wv"], (32, 32)),
        **({"split": np.array([-1, tokens, 2, 16])} if "split" in ATTENTIONS[form] else {}),
    )
    result = calibrant.quantize(model, feeds(2, tokens, 32, count=4), verify=False)
    assert ("MultiHeadAttention" in operators(result.model)) == is_fused
    assert sqnr(model, result, feeds(3, tokens, 32, count=1, seed=50)) > 25


@pytest.mark.parametrize("inverse", ["Reciprocal(root)", "Div(one, root)"])
def test_an_rms_normalization_is_fused(tmp_path, inverse):
    model = build(
        f"""(float[N, T, 32] x) => (float[N, T, 32] y) {{
            squares = Pow(x, two) mean = ReduceMean <axes = [-1]> (squares) padded = Add(mean, epsilon)
            root = Sqrt(padded) inverse = {inverse} unit = Mul(x, inverse) scaled = Mul(gamma, unit)
            y = MatMul(scaled, w)
        }}""",
        **{"two": np.float32(2), "one": np.float32(1), "epsilon": np.float32(1e-6), "gamma": (32,), "w": (32, 32)},
    )
    result = calibrant.quantize(model, feeds(4, 8, 32), verify=False)
    assert "SimplifiedLayerNormalization" in optimized_operators(result.model, tmp_path)
    assert sqnr(model, result, feeds(4, 8, 32, seed=50)) > 25
