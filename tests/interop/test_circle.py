"""Circle models from `one run` and from `quantize`, held against NumPy's computation of the files."""

import json

import h5py
import numpy as np
import pytest

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.interop import one
from tests.backends.litert import building as litert
from tests.interop.circles import RELU, VALID, Circle, computed, image_model, opened, table, text_model
from tests.support import cnn, decibels, feeds, normal

IMAGES = [normal(1, 4, 4, 3, seed=seed) for seed in range(24)]
IDS = list(np.random.default_rng(0).integers(0, 40, (24, 1, 6), np.int32))
WHOLE_RANGE = {"min_percentile": 0, "max_percentile": 100}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return image_model(tmp_path_factory.mktemp("image") / "float.circle")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text") / "float.circle")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.circle"


def true_sqnr(model, quantized, data):
    return decibels(computed(model, data), computed(quantized, data))


def write_config(folder, *names):
    path = folder / "qconf.json"
    path.write_text(json.dumps({"layers": [{"names": names, "dtype": "int16", "granularity": "channel"}]}))
    return path


@pytest.mark.parametrize(("dtype", "least"), [("uint8", 22), ("int16", 60)])
def test_ones_model_computes_what_the_float_one_does_and_compare_says_how_well(image, text, out, dtype, least):
    for model, data in ((image, IMAGES), (text, IDS)):
        one.run(model, "quantization", dtype=dtype, granularity="channel", data=data, output=out, **WHOLE_RANGE)
        assert opened(out).codes == opened(model).codes
        assert "float32" not in {tensor.type for tensor in opened(out).tensors.values()}
        truth = true_sqnr(model, out, data)
        assert truth > least
        assert calibrant.compare(model, out, data).sqnr_db == pytest.approx(truth, abs=0.5)


def test_a_fused_function_hides_the_value_before_it_and_a_separate_one_does_not(image):
    ranges = one.run(image, "record_minmax", data=IMAGES)
    assert ranges.keys() == opened(image).tensors.keys()
    assert (ranges["stem"]["min"], ranges["active"]["min"]) == (0, 0)
    assert ranges["inner"]["min"] < 0


def test_a_pools_fused_function_stays_fused_and_names_its_layer(tmp_path, out):
    net = Circle()
    window = {"padding": VALID, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    given = [net.input("x", [1, 4, 4, 3])]
    net.op("AVERAGE_POOL_2D", given, {"y": [1, 2, 2, 3]}, "Pool2D", fusedActivationFunction=RELU, **window)
    model = net.save(tmp_path / "float.circle", "y")
    one.run(model, "mixed_quantization", data=IMAGES, config=write_config(tmp_path, "y"), output=out)
    _, pool, _ = opened(out).operators
    assert (pool.options.fusedActivationFunction, pool.inputs[0].type, pool.outputs[0].type) == (RELU, "int16", "int16")


def test_edges_have_the_default_type_or_the_one_given(image, out, cli, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(IMAGES))
    command = ["one", "run", image, "--stage", "quantization", "--data", tmp_path / "x.npy", "-o", out]
    cases = {
        (): ("uint8", "y", "uint8"),
        ("--input_type", "float32", "--output_type", "float32"): ("float32", "y_Dequantize", "float32"),
        ("--input-type", "int16", "--output-type", "int16"): ("int16", "y_Quantize", "int16"),
    }
    for flags, expected in cases.items():
        assert cli(*command, *flags).status == 0
        model = opened(out)
        assert (model.inputs[0].type, model.outputs[0].name, model.outputs[0].type) == expected
        assert (model.inputs[0].name, model.tensors["y"].type, "x_Quantize" in model.tensors) == (
            "x",
            "uint8",
            bool(flags),
        )
        assert calibrant.compare(image, out, IMAGES).sqnr_db == pytest.approx(true_sqnr(image, out, IMAGES), abs=0.5)
    recorded = one.run(image, "record_minmax", data=IMAGES)["x"]
    assert model.inputs[0].scale == pytest.approx(max(-recorded["min"], recorded["max"]) / 32767, rel=1e-5)


def test_conversions_in_a_row_become_one(image, out, tmp_path):
    config = write_config(tmp_path, "stem")
    one.run(image, "mixed_quantization", data=IMAGES, config=config, input_type="float32", output=out)
    model = opened(out)
    assert model.codes[:4] == ["QUANTIZE", "CONV_2D", "QUANTIZE", "INSTANCE_NORM"]
    types = [model.tensors[name].type for name in ("x_Quantize", "stem/bias", "stem", "stem_Quantize")]
    assert types == ["int16", "int64", "int16", "uint8"]


def test_an_input_that_is_no_float_keeps_its_type(text, out):
    one.run(text, "quantization", data=IDS, input_type="int32", output=out)
    assert opened(out).inputs[0].type == "int32"
    with pytest.raises(CalibrantError, match="'ids' is int32, and stays so"):
        one.run(text, "quantization", data=IDS, input_type="uint8")


def test_rounded_weights_carry_the_grid_that_ones_last_step_reuses(image, out):
    one.run(image, "fake_quantization", granularity="channel", output=out)
    weight = opened(out).tensors["stem/weight"]
    codes = (weight.weights.reshape(8, 3) - weight.min[:, None]) / weight.scale[:, None]
    quantized = one.run(image, "quantization", granularity="channel", data=IMAGES)["stem/weight"]["weights"]
    np.testing.assert_allclose(codes, quantized.reshape(8, 3), atol=1e-3)
    np.testing.assert_allclose(weight.max - weight.min, 255 * weight.scale, rtol=1e-5)


def test_a_layer_reads_its_own_codes_when_only_weights_are_quantized(image, out):
    one.run(image, "weights_only_quantization", output=out)
    model = opened(out)
    assert model.codes == opened(image).codes
    assert [tensor.type for tensor in model.operators[0].inputs] == ["float32", "int8", "float32"]
    comparison = calibrant.compare(image, out, IMAGES)
    assert comparison.sqnr_db == pytest.approx(true_sqnr(image, out, IMAGES), abs=0.1)
    assert not any(kernel.integer for kernel in comparison.kernels)
    codes = one.run(image, "weights_only_quantization", dtype="int4")["stem/weight"]["weights"]
    assert (codes.dtype, codes.shape, np.abs(codes).max()) == (np.int8, (8, 1, 1, 3), 7)


def test_a_tflite_model_goes_by_the_names_in_its_file(tmp_path, out):
    net = litert.classifier().sign("serving_default", ["image"], ["probabilities"])
    model = net.save(tmp_path)
    data = [feed[0] for feed in net.feeds()]
    config = write_config(tmp_path, "scores")
    one.run(model, "mixed_quantization", data=data, config=config, output=tmp_path / "dump.h5")
    with h5py.File(tmp_path / "dump.h5") as dump:
        assert dump["scores/scale"][0] == np.float32(1 / 32767)
        assert dump["x/scale"].shape == (1,)
    one.run(model, "mixed_quantization", data=data, config=config, output=out)
    assert calibrant.compare(model, out, data).sqnr_db > 25


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"stage": "record_minmax", "input_type": "uint8"}, "still takes and gives floats"),
        ({"stage": "quantization", "input_type": "int8"}, "Unknown input type 'int8'"),
        ({"stage": "quantization", "output_type": "uint8,uint8"}, "2 output types were given"),
        ({"stage": "quantization", "output": "out.tflite"}, r"\.circle or \.h5"),
    ],
)
def test_what_one_run_refuses(image, arguments, problem):
    with pytest.raises(CalibrantError, match=problem):
        one.run(image, data=IMAGES, **arguments)


def test_a_quantized_model_is_not_quantized_again(image, out):
    one.run(image, "weights_only_quantization", output=out)
    with pytest.raises(CalibrantError, match="quantized already"):
        one.run(out, "quantization", data=IMAGES)


def test_an_onnx_model_still_gives_only_a_dump(out):
    with pytest.raises(CalibrantError, match="only a dump"):
        one.run(cnn(), "quantization", data=feeds(1, 3, 12, 12), input_type="uint8")
    with pytest.warns(CalibrantWarning, match="is an HDF5 dump"):
        one.run(cnn(), "fake_quantization", output=out)
    assert h5py.is_hdf5(out)


@pytest.mark.parametrize(
    ("activations", "types", "least"),
    [("auto", ["uint8", "uint8"], 22), ("int16", ["int16", "int16"], 60), ("none", ["float32", "int8"], 35)],
)
def test_quantize_writes_ones_types_and_reports_the_true_error(image, text, out, activations, types, least):
    for model, data in ((image, IMAGES), (text, IDS)):
        result = calibrant.quantize(model, data, eval_data=data, activations=activations, output=out)
        written = opened(out)
        layer = next(operator for operator in written.operators if operator.code == "FULLY_CONNECTED")
        assert [tensor.type for tensor in layer.inputs[:2]] == types
        assert all(tensor.scale is None or tensor.scale.min() > 0 for tensor in written.tensors.values())
        assert not {"QUANTIZE", "DEQUANTIZE"}.intersection(written.codes[1:-1])
        truth = true_sqnr(model, out, data)
        assert truth > least
        assert result.comparison.sqnr_db == pytest.approx(truth, abs=0.5)
        assert "not run on the target" in str(result)
        assert result.comparison.quantized_latency_ms is None


def test_a_budget_widens_layers_to_int16_with_the_operators_between_them(image, out):
    fainter = [0.9 * array for array in IMAGES]
    result = calibrant.quantize(image, IMAGES, eval_data=fainter, min_sqnr=55, output=out)
    assert result.budget_met
    assert true_sqnr(image, out, IMAGES) > 55
    assert opened(out).tensors["norm"].type == "int16"


def test_statistics_and_plans_give_the_same_file_and_the_report_has_each_step(image, out, cli):
    stats = calibrant.calibrate(image, IMAGES)
    result = calibrant.quantize(image, stats=stats, eval_data=IMAGES, input_type="uint8", output=out)
    assert opened(out).inputs[0].type == "uint8"
    assert calibrant.quantize(image, plan=result.plan, input_type="uint8", verify=False).model == out.read_bytes()
    steps = result.comparison.analyse().steps
    assert {"stem", "norm", "pooled", "y"} <= {step.tensor for step in steps}
    inspected = json.loads(cli("inspect", out, "--json").out)
    assert (inspected["format"], [layer["quantized"] for layer in inspected["layers"]]) == ("Circle", [True] * 3)


def test_tflite_becomes_circle(tmp_path, out):
    net = litert.classifier()
    result = calibrant.quantize(net.save(tmp_path), [feed[0] for feed in net.feeds(24)], output=out)
    assert opened(out).tensors["stem"].type == "uint8"
    assert result.comparison.sqnr_db > 30


@pytest.mark.filterwarnings("ignore:The model is not full-integer")
def test_circle_becomes_tflite_which_litert_runs(image, text, tmp_path):
    for model, data in ((image, IMAGES), (text, IDS)):
        result = calibrant.quantize(model, data, output=tmp_path / "out.tflite")
        (got,) = litert.run(result.model, [(feed,) for feed in data])
        assert decibels(computed(model, data).ravel(), got) > 20


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"weights": "int8", "activations": "uint8"}, "no int8 weights with activations of uint8"),
        ({"activations": "int8"}, "no int8 activations"),
        ({"activations": "int16", "granularity": "tensor"}, "per channel only"),
        ({"activations": "none", "input_type": "uint8"}, "needs integer activations"),
    ],
)
def test_quantize_refuses_what_one_lacks(image, settings, problem):
    with pytest.raises(CalibrantError, match=problem):
        calibrant.quantize(image, IMAGES, **settings)


def test_an_operator_without_an_integer_form_stays_float_and_is_named(tmp_path, out):
    net = Circle()
    cast = net.op("CAST", [net.input("ids", [1, 6], "int32")], {"numbers": [1, 6]})
    model = net.save(tmp_path / "float.circle", net.dense("y", net.op("RELU", [cast], {"active": [1, 6]}), 3))
    with pytest.warns(CalibrantWarning, match="stay in float.*'numbers'"):
        one.run(model, "quantization", data=IDS, output=out)
    assert [opened(out).tensors[name].type for name in ("numbers", "y")] == ["float32", "uint8"]


def test_an_operator_that_only_one_can_run_is_named_and_weights_need_no_run(tmp_path, out):
    net = Circle()
    given = [net.pointwise("stem", net.input("x", [1, 4, 4, 3]), 8), net.random("sin", 8), net.random("cos", 8)]
    model = net.save(tmp_path / "float.circle", net.op("ROPE", given, {"y": [1, 4, 4, 8]}, "RoPE"))
    with pytest.raises(CalibrantError, match="'y' is a ROPE"):
        one.run(model, "quantization", data=IMAGES)
    one.run(model, "weights_only_quantization", output=out)
    assert opened(out).codes == ["CONV_2D", "ROPE"]


def test_tables_of_operator_numbers_are_left_out_with_a_warning(tmp_path, out):
    net = Circle()
    net.model.metadata = [table("Metadata", name=name, buffer=net.buffer(b"1234")) for name in ("ONE_op_table", "own")]
    model = net.save(tmp_path / "float.circle", net.pointwise("y", net.input("x", [1, 4, 4, 3]), 8))
    with pytest.warns(CalibrantWarning, match="ONE_op_table"):
        one.run(model, "quantization", data=IMAGES, output=out)
    assert opened(out).metadata == [b"own"]


def test_a_damaged_file_is_refused(image, tmp_path):
    net = Circle()
    net.op("INSTANCE_NORM", [net.input("x", [1, 4, 4, 3])], {"y": [1, 4, 4, 3]}, "InstanceNorm")
    damaged = net.save(tmp_path / "damaged.circle", "y")
    content = image.read_bytes()
    for broken in (damaged.read_bytes(), content[: len(content) // 2], content.replace(b"CIR0", b"TFL3"), b""):
        damaged.write_bytes(broken)
        with pytest.raises(CalibrantError, match="damaged, truncated or not a Circle model"):
            one.run(damaged, "fake_quantization")
