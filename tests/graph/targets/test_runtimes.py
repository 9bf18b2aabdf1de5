"""Verification on the targets themselves: it says where it ran, and what Calibrant predicts is what they do."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.runnable import OnnxRunnable
from calibrant.backends.onnx.runtimes import RUNTIMES, runnable_for
from calibrant.data import Data, batches
from calibrant.evaluate.runtime import Execution
from calibrant.graph.targets import TARGETS
from tests.backends.onnx.random_graphs import graph_of, random_graphs
from tests.graph.targets.running import on_htp, on_openvino, simulated_decibels, worst_decibels
from tests.support import build, cnn, decibels, feeds, mlp, strict_json, token_feeds, transformer

EXECUTIONS = {"openvino": "run", "qnn": "simulator", "tensorrt": "built"}


@pytest.fixture(params=EXECUTIONS, scope="module")
def target(request):
    if request.param == "tensorrt":
        pytest.importorskip("tensorrt_rtx_libs")
    pytest.importorskip(RUNTIMES[request.param].module)
    return request.param


@pytest.mark.parametrize(("model", "data"), [(cnn(), feeds(2, 3, 12, 12)), (transformer(), token_feeds())], ids="ct")
def test_the_result_says_what_it_ran_on(target, model, data):
    comparison = calibrant.quantize(model, data, target=target, workers=1).comparison
    runtime = comparison.to_dict()["runtime"]
    assert runtime["execution"] == EXECUTIONS[target]
    assert runtime["name"] in str(comparison)
    assert ("but not run" in str(comparison)) == (target == "tensorrt")
    assert comparison.fusion == ("predicted" if target == "tensorrt" else "observed")
    assert (comparison.speedup is not None) == (target == "openvino")
    assert {kernel.integer for kernel in comparison.kernels} == {True}
    assert comparison.sqnr_db > 28


def test_without_the_package_it_is_simulated_and_says_what_to_install(monkeypatch):
    for name, vendor in RUNTIMES.items():
        monkeypatch.setitem(sys.modules, vendor.module, None)
        comparison = calibrant.quantize(mlp(), feeds(16, 32), target=name, workers=1).comparison
        assert comparison.to_dict()["runtime"]["execution"] == "simulated"
        assert (comparison.fusion, comparison.speedup) == ("predicted", None)
        assert f"pip install '.[{name}]'" in str(comparison)


def test_a_model_that_the_runtime_refuses_is_simulated_with_a_warning(target):
    model = build("(float[4, 8, 8] x) => (float[4] y) { y = Det(x) }")
    with pytest.warns(calibrant.CalibrantWarning, match="REFUSED BY"):
        comparison = calibrant.compare(model, model, feeds(4, 8, 8, count=2), target=target)
    assert comparison.to_dict()["runtime"]["execution"] == "simulated"
    assert (comparison.fusion, comparison.speedup) == ("predicted", None)


def test_an_excluded_layer_is_found_in_float(target):
    recipe = calibrant.Recipe().exclude("m_node")
    kernels = calibrant.quantize(mlp(), feeds(16, 32), target=target, recipe=recipe, workers=1).comparison.kernels
    assert [kernel.integer for kernel in kernels] == [True, False, True]
    assert "exclude" in kernels[1].reason


def test_the_accuracy_is_the_runtimes_own():
    """Each model is one that the runtime computes otherwise than ONNX defines it."""
    model = build("(float[1, 4, 8, 8] x) => (float[1, 16, 4, 4] y) { y = SpaceToDepth <blocksize = 2> (x) }")
    feed = feeds(1, 4, 8, 8)[0]
    real = worst_decibels(model, feed, on_htp(model).run(None, feed))
    assert real < 90
    assert calibrant.compare(model, model, [feed], target="qnn").sqnr_db == pytest.approx(real, abs=0.5)

    model = build("(float[1, 64] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=np.ones((64, 8), "f"))
    feed = {"x": np.ones((1, 64), "f")}
    quantized = calibrant.quantize(model, [feed], target="openvino", reduce_range=False, verify=False).model
    real = decibels(np.full((1, 8), 64), on_openvino(quantized)(feed)[0])  # it overflows, unless the CPU has VNNI
    reported = calibrant.compare(model, quantized, [feed], target="openvino").sqnr_db
    assert min(reported, 60) == pytest.approx(min(real, 60), abs=0.5)


@settings(max_examples=20, phases=[Phase.generate])  # shrinking would compile hundreds of models
@given(random_graphs(), st.booleans())
def test_random_graphs_run_as_predicted(target, model, other_format):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 2  # with a free size, OpenVINO runs ConvTranspose in float
    formats = {"openvino": "int8", "qnn": "uint8", "tensorrt": "fp8"}
    activations = formats[target] if other_format else "auto"
    data = feeds(2, 8, 8, 8, count=3, name="t0")
    quantized = calibrant.quantize(model, data, target=target, activations=activations, verify=False, workers=1).model
    loaded = load(quantized)
    batch = next(batches(Data(data), loaded.specs))
    runnable = runnable_for(loaded, TARGETS[target])
    audit = runnable.kernels({}, batch)
    # Where the QNN provider moves a Transpose through an Add, it may hand both to the CPU. That is only observed.
    assert all(target == "qnn" and "Transpose" in warning for warning in audit.warnings)
    assert (audit.runtime or runnable.runtime).execution is Execution(EXECUTIONS[target])
    predicted = OnnxRunnable(loaded, simulated=True).kernels({}, None).kernels
    assert [kernel.integer for kernel in audit.kernels] == [kernel.integer for kernel in predicted]
    real = worst_decibels(model, batch.feed, list(runnable.start()(batch.feed, "").values()))
    assert real > min(simulated_decibels(model, quantized, batch.feed), 45) - 3


def test_a_layer_is_found_on_openvino_although_its_name_is_lost_with_its_bias():
    pytest.importorskip("openvino")
    model = graph_of([("transposed", 0), ("scale", 1), ("pool", 2)], shown=2)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 2
    (kernel,) = calibrant.quantize(model, feeds(2, 8, 8, 8, name="t0"), target="openvino").comparison.kernels
    assert (kernel.kernel, kernel.integer) == ("Deconvolution", True)


def test_the_runtimes_print_nothing_beside_the_json_and_report_to_nobody(case):
    pytest.importorskip("onnxruntime_qnn")
    pytest.importorskip("openvino")
    script = """if True:
        import sys
        from calibrant.backends.onnx.runtimes.openvino import import_openvino
        from calibrant.cli import main
        sys.modules["openvino_telemetry"] = None  # so that even a failing test sends nothing
        import_openvino()
        import os
        assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
        main(sys.argv[1:])
    """
    arguments = ["quantize", case.model, "--data", case.data, "--target", "qnn", "-o", case.out, "--json"]
    unset = ("OPENVINO_TELEMETRY_OPTOUT", "PYTHONUNBUFFERED")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert strict_json(done.stdout)["runtime"]["execution"] == "simulator"
