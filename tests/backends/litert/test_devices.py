"""The same files on TFLite Micro, through Arm's Vela compiler, and before old runtimes."""

import re
import subprocess
import sys

import numpy as np
import pytest

import calibrant
from tests.backends.litert.building import (
    KERNELS,
    RELU,
    RELU_N1_TO_1,
    Net,
    classifier,
    codes,
    operators,
    packed,
    ring_buffer,
    run,
    schema,
    unpacked,
    with_lstm,
    worst_sqnr,
)
from tests.backends.litert.graphs import FLOAT_STEPS, INTEGER_STEPS
from tests.support import decibels

NOT_ON_MICRO = ("gelu", "relu to 1", "tile")  # not even in float


@pytest.fixture(scope="module")
def micro():
    runtime = pytest.importorskip("tflite_micro", reason="needs the micro extra").runtime

    def run_on_micro(content, feeds):
        loaded = runtime.Interpreter.from_bytes(content, arena_size=1 << 22)
        results = []
        for (x,) in feeds:
            loaded.set_input(x, 0)
            loaded.invoke()
            results.append(
                [loaded.get_output(index).ravel() for index in range(len(unpacked(content).subgraphs[0].outputs))]
            )
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    return run_on_micro


def uneven_channels():
    net = Net()
    sizes = np.geomspace(0.1, 1, 8).astype(np.float32)[:, None, None, None]
    inner = net.conv(net.input(1, 8, 8, 3), 8, act=RELU, weight=sizes * net.random(8, 3, 3, 3))
    return net.gives(net.dense(net.transposed(net.depthwise(inner), 4), 6))


@pytest.mark.parametrize("activations", ["int8", "int16", "none"])
def test_every_operator_that_micro_has_in_float_is_as_accurate_there(activations, micro, tmp_path):
    steps = {name: step for name, step in (INTEGER_STEPS | FLOAT_STEPS).items() if name not in NOT_ON_MICRO}
    net = Net()
    stem = net.conv(net.input(1, 6, 6, 3), 4)
    path = net.gives(*(net.conv(step(net, stem), 4, kernel=1) for step in steps.values())).save(tmp_path)
    feeds = net.feeds(2)
    content = calibrant.quantize(path, feeds, activations=activations, method="minmax", verify=False).model
    outputs = zip(steps, run(path.read_bytes(), feeds), run(content, feeds), micro(content, feeds), strict=True)
    assert not [name for name, want, here, there in outputs if decibels(want, there) < decibels(want, here) - 1.5]


@pytest.mark.parametrize("activations", ["int8", "int16", "none"])
@pytest.mark.parametrize("make", [uneven_channels, ring_buffer, with_lstm])
def test_a_stream_is_as_accurate_on_micro(make, activations, micro, tmp_path):
    net = make()
    path = net.save(tmp_path)
    feeds = net.feeds(24)
    content = calibrant.quantize(path, feeds, activations=activations, verify=False).model
    (want,), (here,), (there,) = run(path.read_bytes(), feeds), run(content, feeds), micro(content, feeds)
    assert decibels(want, there) > max(decibels(want, here) - 1, 25)


@pytest.mark.parametrize("use", ["affine weight", "table", "scales along the inputs"])
def test_another_tools_dequantize_keeps_its_values(use, tmp_path):
    net = Net()
    stored = net.constant((30 * net.random(16, 16)).clip(-127, 127).astype(np.int8))
    net.graph.tensors[stored].quantization = schema.QuantizationParametersT(
        scale=np.geomspace(0.001, 0.02, 16).astype(np.float32),
        zeroPoint=np.full(16, 40 if use == "affine weight" else 0, np.int64),
        quantizedDimension=int(use == "scales along the inputs"),
    )
    floats = net.op("DEQUANTIZE", stored)
    x = net.dense(net.input(16, 16), 16)
    path = net.gives(net.mul(floats, x) if use == "table" else net.dense(x, 16, weight=floats)).save(tmp_path)
    content = calibrant.quantize(path, activations="none").model
    feeds = net.feeds()
    outputs = (run(each, feeds, KERNELS.BUILTIN_REF)[0] for each in (path.read_bytes(), content))
    assert decibels(*outputs) > 35


def test_a_bias_that_dwarfs_its_weights_is_added_after_their_scale(tmp_path):
    net = Net()
    weight = net.random(4, 3, 3, 3)
    weight[0] *= 1e-9
    path = net.gives(net.conv(net.input(1, 6, 6, 3), 4, weight=weight, act=RELU)).save(tmp_path)
    content = calibrant.quantize(path, activations="none").model
    assert codes(content) == ["DEQUANTIZE", "CONV_2D", "MUL", "ADD"]
    assert worst_sqnr(path, content, net.feeds()) > 40


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_clip_that_micro_knows_only_as_an_option_never_stands_alone(activations, micro, tmp_path):
    net = Net()
    clipped = net.conv(net.input(1, 6, 6, 3), 4, act=RELU_N1_TO_1)
    path = net.gives(net.conv(net.op("SIN", clipped), 4)).save(tmp_path)
    content = calibrant.quantize(path, net.feeds(), activations=activations, method="minmax", verify=False).model
    assert decibels(run(path.read_bytes(), net.feeds())[0], micro(content, net.feeds())[0]) > 25


def test_the_result_says_what_micro_needs_or_why_it_refuses(micro, tmp_path):
    net = classifier()
    path = net.save(tmp_path)
    assert "runs, with an arena of " in dict(calibrant.quantize(path, net.feeds()).comparison.facts)["TFLite Micro"]
    refused = calibrant.quantize(path, net.feeds(), activations="dynamic").comparison
    assert dict(refused.facts)["TFLite Micro"].startswith("does not run there: Input type: FLOAT32")


def test_a_batch_is_run_on_micro_row_by_row(micro, tmp_path):
    net = Net()
    path = net.gives(net.dense(net.input(1, 16, free=True), 8)).save(tmp_path)
    row = dict(calibrant.quantize(path, net.random(200, 16)).comparison.facts)["TFLite Micro"]
    there, here = map(float, re.findall(r"([\d.]+) dB", row))
    assert there == pytest.approx(here, abs=0.5) and here > 25


def test_a_file_that_micro_gets_wrong_is_not_called_close(micro, tmp_path):
    net = Net()
    weight = np.geomspace(0.05, 1, 8).astype(np.float32)[:, None] * net.random(8, 16)
    path = net.gives(net.dense(net.input(1, 16), 8, bias=False, weight=weight, name="y")).save(tmp_path)

    other = Net()
    scales = np.abs(weight).max(axis=1) / 127
    stored = other.constant(np.rint(weight / scales[:, None]).astype(np.int8))
    other.graph.tensors[stored].quantization = schema.QuantizationParametersT(
        scale=scales, zeroPoint=np.zeros(8, np.int64)
    )
    other.gives(other.dense(other.input(1, 16), 8, bias=False, weight=other.op("DEQUANTIZE", stored), name="y"))
    (tmp_path / "other.tflite").write_bytes(packed(other.model))

    comparison = calibrant.compare(path, tmp_path / "other.tflite", net.feeds(40))
    assert comparison.sqnr_db > 40
    assert (comparison.verdict, comparison.findings[0].cause[:15]) == ("different", "on TFLite Micro")


@pytest.mark.parametrize(
    ("make", "dtype"), [(classifier, "int8"), (classifier, "int16"), (uneven_channels, "int8"), (with_lstm, "int8")]
)
def test_vela_compiles_full_integer_results_for_the_npu(make, dtype, tmp_path):
    pytest.importorskip("ethosu.vela", reason="needs the vela extra")
    net = make()
    settings = {"activations": dtype, "input_type": dtype, "output_type": dtype, "verify": False}
    calibrant.quantize(net.save(tmp_path), net.feeds(), output=tmp_path / "small.tflite", **settings)
    command = [sys.executable, "-m", "ethosu.vela", "small.tflite", "--accelerator-config", "ethos-u55-128"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert codes((tmp_path / "output" / "small_vela.tflite").read_bytes()) == ["CUSTOM"], done.stdout


@pytest.mark.parametrize(
    ("settings", "noted", "version", "runtime"),
    [
        ({"activations": "int16"}, b"1.5.0", 11, b"2.15.0"),
        ({"activations": "dynamic"}, b"1.5.0", 12, b"2.17.0"),
        ({}, b"1.5.0", 4, b"2.5.0"),
        ({}, b"2.19.0", 4, b"2.19.0"),
    ],
)
def test_versions_make_an_old_runtime_refuse(settings, noted, version, runtime, tmp_path):
    net = Net()
    net.gives(net.dense(net.input(1, 6, 16), 8)).note("min_runtime_version", noted.ljust(16, b"\0"))
    content = calibrant.quantize(net.save(tmp_path), net.feeds(), verify=False, **settings).model
    assert [op.version for op in operators(content) if op.code == "FULLY_CONNECTED"] == [version]
    model = unpacked(content)
    (entry,) = model.metadata
    assert model.buffers[entry.buffer].data.tobytes() == runtime.ljust(16, b"\0")
