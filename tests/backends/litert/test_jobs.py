"""quantize, calibrate, compare and inspect on .tflite files."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import calibrant
from calibrant import CalibrantError
from calibrant.backends.litert.backend import LITERT
from calibrant.core.stats import Collector
from calibrant.data import Data, batches
from calibrant.graph.planning.needs import Needs
from calibrant.graph.targets.litert import LITERT as TARGET
from tests.backends.litert.building import (
    RELU,
    Net,
    classifier,
    codes,
    interpreter,
    operators,
    packed,
    run,
    unpacked,
    worst_sqnr,
)
from tests.support import normal


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    net = classifier()
    path = net.save(tmp_path_factory.mktemp("job"))
    feeds = net.feeds(12)
    return SimpleNamespace(path=path, feeds=feeds, result=calibrant.quantize(path, feeds, eval_data=feeds))


def uneven():
    """Its inner channels differ a thousandfold in size, which one grid cannot hold."""
    net = Net()
    sizes = np.geomspace(1, 1000, 8).astype(np.float32)
    inner = net.conv(
        net.input(1, 8, 8, 3), 8, act=RELU, weight=net.random(8, 3, 3, 3) * sizes[:, None, None, None], name="inner"
    )
    return net.gives(net.conv(inner, 4, weight=net.random(4, 3, 3, 8) / sizes, name="outer"))


def test_the_default_is_full_integer_behind_float_edges(job):
    layers = "CONV_2D DEPTHWISE_CONV_2D CONV_2D ADD MAX_POOL_2D CONV_2D MEAN FULLY_CONNECTED SOFTMAX"
    assert codes(job.result.model) == ["QUANTIZE", *layers.split(), "DEQUANTIZE"]
    assert [operator.version for operator in operators(job.result.model)] == [1, 3, 3, 3, 2, 2, 3, 2, 4, 2, 2]
    comparison = job.result.comparison
    assert comparison.sqnr_db == pytest.approx(worst_sqnr(job.path, job.result.model, job.feeds), abs=0.1)
    assert comparison.sqnr_db > 30
    assert [kernel.integer for kernel in comparison.kernels] == [True] * 5
    assert comparison.quantized_latency_ms
    assert "LiteRT" in str(job.result)


def test_equal_zero_points_are_stored_once(tmp_path):
    net = Net()
    net.gives(net.dense(net.dense(net.input(1, 4), 1000), 4))
    content = calibrant.quantize(net.save(tmp_path), net.feeds(), method="minmax", verify=False).model
    assert content.count((1000).to_bytes(4, "little") + bytes(8000)) == 1


def test_constants_are_aligned(job):
    start = np.frombuffer(job.result.model, np.uint8).ctypes.data
    buffers = [buffer.data for buffer in unpacked(job.result.model).buffers if buffer.data is not None]
    assert {(data.ctypes.data - start) % 16 for data in buffers} == {0}


def test_the_command_line_quantizes_photos_and_reports(cli, tmp_path):
    model = classifier(free=True).save(tmp_path)
    (tmp_path / "photos").mkdir()
    for index in range(12):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 20, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.png")
    output = tmp_path / "model.int8.tflite"
    report = tmp_path / "report.html"
    photos = "--data", tmp_path / "photos", "--preprocessor", "imagenet"
    done = cli("quantize", model, *photos, "-o", str(output), "--report", str(report))
    assert done.status == 0, done.err
    assert "pointwise" in report.read_text()
    assert interpreter(output.read_bytes()).get_input_details()[0]["shape_signature"].tolist() == [-1, 12, 12, 3]
    inspected = json.loads(cli("inspect", str(output), "--json").out)
    assert [layer["quantized"] for layer in inspected["layers"]] == [True] * 5
    assert cli("compare", str(model), str(output), *photos).status == 0


def test_statistics_and_plans_give_the_same_file(job, tmp_path):
    calibrant.calibrate(job.path, job.feeds).save(tmp_path / "model.calib")
    assert calibrant.quantize(job.path, stats=tmp_path / "model.calib").model == job.result.model
    job.result.plan.save(tmp_path / "model.plan")
    assert calibrant.quantize(job.path, plan=tmp_path / "model.plan").model == job.result.model
    with pytest.raises(CalibrantError, match="another model"):
        calibrant.quantize(uneven().save(tmp_path), plan=job.result.plan)


def test_an_observer_survives_the_way_to_a_worker(job):
    model = LITERT.prepare(LITERT.load(job.path), None, None)
    collector = Collector("")
    with model.observer(Needs(frozenset({"scores"}))) as observer:
        pickle.loads(pickle.dumps(observer)).observe(next(batches(Data.of(job.feeds), model.inputs)), collector)
    assert collector.statistics()["scores"].max_val == pytest.approx(run(job.path.read_bytes(), job.feeds[:1])[0].max())


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_inputs_and_outputs(job, dtype, tmp_path):
    result = calibrant.quantize(job.path, job.feeds, plan=job.result.plan, input_type=dtype, output_type=dtype)
    loaded = interpreter(result.model)
    edges = [*loaded.get_input_details(), *loaded.get_output_details()]
    assert [(edge["name"], edge["dtype"]) for edge in edges] == [("x", np.dtype(dtype)), ("scores", np.dtype(dtype))]
    np.testing.assert_allclose(run(result.model, job.feeds), run(job.result.model, job.feeds), atol=0.01)
    assert result.comparison.sqnr_db > 30
    result.plan.save(tmp_path / "typed.plan")
    assert calibrant.quantize(job.path, plan=tmp_path / "typed.plan").model == result.model


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_type": "int16"}, "needs int16 activations"),
        ({"output_type": "int8", "activations": "none"}, "needs int8 activations"),
        ({"input_type": "int8,int8"}, "2 input types"),
        ({"input_type": "fp8"}, "Unknown input type"),
        ({"granularity": "block"}, "in blocks"),
        ({"symmetric_weights": False}, "symmetric weights"),
        ({"weights": "int4"}, "no int4 weights"),
        ({"providers": ["CPUExecutionProvider"]}, "providers"),
        ({"target": "qnn"}, "another kind of file"),
    ],
)
def test_what_litert_cannot_honour_is_refused(job, settings, message):
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(job.path, job.feeds, **settings)


def test_weights_only_needs_no_data_and_rounds_no_activation(job):
    content = calibrant.quantize(job.path, activations="none").model
    conversions = [operator for operator in operators(content) if operator.code.endswith("QUANTIZE")]
    assert [(op.code, op.inputs[0].values.dtype, op.version) for op in conversions] == [("DEQUANTIZE", np.int8, 2)] * 5
    assert worst_sqnr(job.path, content, job.feeds) > 40


def test_int16_has_64_bit_biases(job):
    content = calibrant.quantize(job.path, job.feeds, activations="int16", verify=False).model
    layers = [operator for operator in operators(content) if len(operator.inputs) == 3]
    assert [[tensor.type for tensor in layer.inputs] for layer in layers] == [["int16", "int8", "int64"]] * 5
    assert worst_sqnr(job.path, content, job.feeds) > job.result.comparison.sqnr_db + 5


def test_auto_equalizes_channels_and_the_report_knows(tmp_path):
    net = uneven()
    path = net.save(tmp_path)
    feeds = net.feeds()
    plain = calibrant.quantize(path, feeds, method="minmax", verify=False)
    result = calibrant.quantize(path, feeds, output=tmp_path / "auto.tflite", verify=False)
    assert codes(result.model) == codes(plain.model) == ["QUANTIZE", "CONV_2D", "CONV_2D", "DEQUANTIZE"]
    assert worst_sqnr(path, result.model, feeds) > worst_sqnr(path, plain.model, feeds) + 15

    source = LITERT.load(path)
    samples = list(batches(Data.of(feeds), source.specs))
    inner, outer = LITERT.analyse(source, LITERT.load(tmp_path / "auto.tflite"), samples).steps
    assert (inner.tensor, outer.tensor, outer.reads) == ("inner", "outer", ["inner"])
    assert inner.accumulated.sqnr_db > 25
    assert outer.own.sqnr_db > outer.accumulated.sqnr_db > 25


def test_a_budget_takes_a_model_off_integers(tmp_path):
    net = uneven()
    path = net.save(tmp_path)
    feeds = net.feeds()
    recipe = calibrant.Recipe(equalization=False)
    fainter = [tuple(0.9 * array for array in feed) for feed in feeds]
    result = calibrant.quantize(path, feeds, recipe=recipe, eval_data=fainter, min_sqnr=35)
    assert result.budget_met
    assert worst_sqnr(path, result.model, feeds) >= 35
    assert any("budget" in kernel.reason for kernel in result.comparison.kernels)


@pytest.mark.parametrize("settings", [{}, {"activations": "int8"}, {"input_type": "int8"}], ids=str)
def test_a_model_that_collapses_leaves_integers_unless_those_were_asked_for(settings, tmp_path):
    net = uneven()
    path = net.save(tmp_path)
    recipe = calibrant.Recipe(equalization=False, activations=settings.get("activations", "auto"))
    result = calibrant.quantize(path, net.feeds(), recipe=recipe, input_type=settings.get("input_type"), verify=False)
    assert ([layer.mode for layer in result.plan.layers] == ["static"] * 2) == bool(settings)
    assert (worst_sqnr(path, result.model, net.feeds(seed=1)) > 20) == (not settings)


def test_a_budget_finds_a_head_that_gets_one_row_from_each_sample(tmp_path):
    net = Net()
    weight = net.random(8, 32, scale=0.01)
    weight[:, 0] = 3  # it meets an input that is next to zero, and sets the scale
    quiet = net.random(32, 16)
    quiet[0] = 1e-6
    x = net.input(1, 16)
    heads = (
        net.dense(x, 8),
        net.dense(net.dense(x, 32, weight=quiet, bias=False), 8, weight=weight, bias=False, name="head"),
    )
    path = net.gives(*heads).save(tmp_path)
    recipe = calibrant.Recipe(smoothing=False, equalization=False)
    assert calibrant.quantize(path, net.feeds(90), recipe=recipe, min_sqnr=22, task="generic").budget_met


def test_a_bias_is_corrected_from_a_few_rows(tmp_path):
    net = Net()
    path = net.gives(net.dense(net.input(1, 16), 8)).save(tmp_path)
    (layer,) = calibrant.quantize(path, net.feeds(20), verify=False).plan.layers
    assert layer.reason == "nearest rounding, bias correction"


def test_auto_leaves_in_float_what_a_logarithm_magnifies(tmp_path):
    net = Net()
    power = net.add(net.op("SQUARE", net.conv(net.input(1, 12, 12, 3), 4, name="filters")), np.float32(1e-9))
    path = net.gives(net.conv(net.op("LOG", power), 4, name="head")).save(tmp_path)
    result = calibrant.quantize(path, net.feeds(), verify=False)
    assert result.plan.layers[0].mode.has_float_input
    assert worst_sqnr(path, result.model, net.feeds()) > 25


def test_a_metric_gets_an_interpreter(job):
    types = set()

    def metric(loaded):
        types.update(details["dtype"] for details in loaded.get_tensor_details())
        return 1.0

    assert calibrant.quantize(job.path, job.feeds, metric=metric, max_drop=0.1, verify=False).budget_met
    assert np.int8 in types


def test_breaches_of_the_specification_are_named(job, tmp_path):
    model = unpacked(job.result.model)
    graph = model.subgraphs[0]
    for position in (5, 9):  # the pool and the softmax
        quantization = graph.tensors[graph.operators[position].outputs[0]].quantization
        quantization.scale = quantization.scale * 2
    (tmp_path / "broken.tflite").write_bytes(packed(model))
    messages = " ".join(LITERT.broken_rules(LITERT.load(tmp_path / "broken.tflite"), TARGET))
    for rule in ("one grid for all tensors of MAX_POOL_2D", "fixed grid after SOFTMAX", "a bias on the product"):
        assert rule in messages


def test_embedding_tables_are_stored_as_integers(tmp_path):
    net = Net()
    table = net.random(300, 32) * np.geomspace(1, 4, 32, dtype=np.float32)
    rows = net.op("GATHER", table, net.input(1, 6, dtype="int32"), table="Gather")
    path = net.gives(net.dense(rows, 4)).save(tmp_path)
    feeds = [(np.random.default_rng(seed).integers(0, 300, (1, 6), np.int32),) for seed in range(12)]
    for activations in ("int8", "none"):
        content = calibrant.quantize(path, feeds, activations=activations, verify=False).model
        assert len(content) < 0.45 * path.stat().st_size
        assert worst_sqnr(path, content, feeds) > 28
        assert ("CAST" in codes(content)) == (activations == "none")


def test_another_tools_file_is_compared(shared):
    folder = shared / "data" / "tflite_models"
    photos = [np.abs(normal(1, 96, 96, 3, seed=seed, scale=0.3)).clip(0, 1) for seed in range(3)]
    comparison = calibrant.compare(folder / "vww_96_float.tflite", folder / "vww_96_int8.tflite", photos)
    expected = worst_sqnr(
        folder / "vww_96_float.tflite", (folder / "vww_96_int8.tflite").read_bytes(), [(x,) for x in photos]
    )
    assert comparison.sqnr_db == pytest.approx(expected, abs=0.1)
    assert sum(kernel.integer for kernel in comparison.kernels) == 28
