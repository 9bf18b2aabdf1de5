"""The steps under "Adding something" in docs/architecture.md, carried out."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import calibrant
from calibrant import CalibrantWarning
from calibrant.core.numerics import FORMATS
from calibrant.core.numerics.formats import FloatFormat
from calibrant.graph.targets import ONNXRUNTIME, TARGETS, TENSORRT
from tests.support import build, cnn, decibels, feeds, initializers, mlp, optimized_operators, token_feeds, transformer


@pytest.fixture
def add_target(monkeypatch):
    def add(target):
        monkeypatch.setitem(TARGETS, target.name, target)
        return target.name

    return add


def test_a_renamed_target_runs_what_it_reports(add_target, tmp_path):
    result = calibrant.quantize(mlp(), activations="dynamic", target=add_target(replace(ONNXRUNTIME, name="copy")))
    assert optimized_operators(result.model, tmp_path)["DynamicQuantizeMatMul"] == 3
    assert [kernel.integer for kernel in result.comparison.kernels] == [True] * 3


@pytest.mark.parametrize("name", [name for name in TARGETS if TARGETS[name].backend == ONNXRUNTIME.backend])
@pytest.mark.parametrize(("model", "data"), [(cnn(), feeds(8, 3, 12, 12)), (transformer(), token_feeds())], ids="ct")
def test_a_target_is_its_fields_and_not_its_name(add_target, name, model, data):
    copy = add_target(replace(TARGETS[name], name="copy"))
    original, renamed = (calibrant.quantize(model, data, target=target, verify=False) for target in (name, copy))
    assert renamed.model == original.model
    assert calibrant.quantize(model, plan=renamed.plan, verify=False).model == original.model


@pytest.mark.parametrize("name", [name for name in TARGETS if TARGETS[name].backend != ONNXRUNTIME.backend])
def test_a_target_for_another_kind_of_file_says_what_it_takes(name):
    with pytest.raises(calibrant.CalibrantError, match=r"another kind of file|Give the checkpoint's folder"):
        calibrant.quantize(cnn(), feeds(8, 3, 12, 12), target=name)


def test_the_static_check_follows_the_table(add_target):
    partly_quantized = calibrant.quantize(mlp(), feeds(16, 32), exclude="m_node", verify=False).model
    target = add_target(replace(TENSORRT, name="copy"))
    with pytest.warns(CalibrantWarning, match="copy needs int8 or fp8 activations"):
        calibrant.quantize(partly_quantized, feeds(16, 32), target=target, verify=False)


@pytest.mark.parametrize("with_data", [False, True])
def test_a_new_number_format_is_written_as_itself(add_target, monkeypatch, with_data, tmp_path):
    monkeypatch.setitem(FORMATS, "fp4", FloatFormat("fp4", ml_dtypes.float4_e2m1fn, opset=23))
    target = add_target(replace(TENSORRT, name="copy", weights=(*TENSORRT.weights, "fp4")))
    model = build("(float[N, 64] x) => (float[N, 8] y) { y = MatMul(x, w) }", opset=23, ir_version=11, w=(64, 8))
    data = feeds(64, 64)
    result = calibrant.quantize(model, data if with_data else None, target=target, weights="fp4", verify=False)

    (codes,) = (tensor for tensor in result.model.graph.initializer if tensor.name == "w_quantized")
    assert (codes.data_type, len(codes.raw_data)) == (onnx.TensorProto.FLOAT4E2M1, 64 * 8 // 2)
    weight = initializers(model)["w"]
    step = np.abs(weight).max(axis=0) / 6
    nearest = (weight / step).astype(ml_dtypes.float4_e2m1fn).astype("f") * step
    (got,) = ReferenceEvaluator(result.model).run(None, data[0])
    assert decibels(data[0]["x"] @ (weight if with_data else nearest), got) > (17 if with_data else 100)

    result.plan.save(tmp_path / "plan")
    assert calibrant.quantize(model, plan=tmp_path / "plan", verify=False).model == result.model
