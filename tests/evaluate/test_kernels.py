import numpy as np
import onnx
import pytest

import calibrant
from tests.support import build, feeds, mlp, normal, token_feeds


def audit(model, data):
    return calibrant.compare(model, model, data).to_dict()


def test_shares_of_bytes_and_multiply_adds_match_a_count_by_hand():
    model = build(
        """(float[N, 3, 8, 8] x) => (float[N, 5] y) {
            c = Conv(x, kernel) f = Flatten(c) y = MatMul(f, matrix)
        }""",
        kernel=(4, 3, 3, 3),
        matrix=(144, 5),
    )
    found = calibrant.quantize(model, feeds(2, 3, 8, 8), exclude="Conv", method="minmax").to_dict()
    convolution = 2 * 108 * 6 * 6
    product = 2 * 720
    assert [kernel["multiply_adds"] for kernel in found["kernels"]] == [convolution, product]
    assert found["weights"]["integer_multiply_adds_share"] == pytest.approx(product / (product + convolution))
    assert found["weights"]["integer_bytes_share"] == pytest.approx(720 / (720 + 4 * 108))
    assert [(weight["name"], "exclu" in weight["reason"]) for weight in found["weights"]["in_float"]] == [
        ("kernel", True)
    ]


@pytest.mark.parametrize(
    ("op", "nodes", "weights"),
    [
        ("Einsum", 'y = Einsum <equation = "abc,cd->abd"> (x, w)', {"w": (32, 32)}),
        ("Attention", "y = com.microsoft.Attention <num_heads = 2> (x, w, b)", {"w": (32, 96), "b": (96,)}),
        ("FusedMatMul", "y = com.microsoft.FusedMatMul(x, w)", {"w": (32, 32)}),
        (
            "GRU",
            "gates = Concat <axis = 1> (w, v) all, y = GRU <hidden_size = 32> (x, gates, r)",
            {"w": (1, 32, 32), "v": (1, 64, 32), "r": (1, 96, 32)},
        ),
    ],
)
def test_a_weight_is_listed_whatever_operator_holds_it(op, nodes, weights):
    model = build(f"(float[2, 3, 32] x) => (float[A, B, C] y) {{ {nodes} }}", **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    found = audit(model, feeds(2, 3, 32, count=1))
    assert [(kernel["op"], kernel["integer"]) for kernel in found["kernels"]] == [(op, False)]
    assert {weight["name"] for weight in found["weights"]["in_float"]} == set(weights) - {"b"}


def test_a_float_table_is_listed():
    model = build("(int64[N, T] input_ids) => (float[N, T, 8] y) { y = Gather(table, input_ids) }", table=(200, 8))
    printed = str(calibrant.compare(model, model, [feed["input_ids"] for feed in token_feeds(1)]))
    assert "table: this constant of Gather was not quantized" in printed


def scaled_codes(shift=0):
    return build(
        """(float[N, 32] x) => (float[N, 32] y) {
            steps = Cast <to = 1> (codes) w = Mul(steps, scale) y = MatMul(x, w)
        }""",
        codes=(normal(32, 32) * 20 + shift).astype(np.int8),
        scale=(32,),
    )


def test_codes_that_are_scaled_at_load_are_stored_as_integers_and_computed_in_float():
    weights = audit(scaled_codes(), feeds(2, 32, count=1))["weights"]
    assert (weights["bytes"], weights["integer_bytes_share"], weights["integer_multiply_adds_share"]) == (1024, 1, 0)


def test_check_covers_codes_that_are_scaled_at_load(cli, tmp_path):
    onnx.save(scaled_codes(), tmp_path / "q.onnx")
    assert cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens", "--update").status == 0
    onnx.save(scaled_codes(shift=5), tmp_path / "q.onnx")
    assert cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens").status == 1


@pytest.mark.parametrize(("weights", "status"), [("int8", 0), ("int4", 1)])
def test_check_allows_a_step_only_where_that_is_small(cli, tmp_path, weights, status):
    model = calibrant.quantize(mlp(), weights=weights, activations="none", verify=False).model
    onnx.save(model, tmp_path / "q.onnx")
    cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens", "--update")
    tensor = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    codes = onnx.numpy_helper.to_array(tensor)
    moved = codes.astype(int)
    moved.flat[moved.argmax()] -= 1
    tensor.CopyFrom(onnx.numpy_helper.from_array(moved.astype(codes.dtype), tensor.name))
    onnx.save(model, tmp_path / "q.onnx")
    assert cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens").status == status
