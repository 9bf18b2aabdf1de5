"""What a file may hold besides one float graph, and what happens to a damaged one."""

import io
import struct
import zipfile

import numpy as np
import pytest

import calibrant
from calibrant import CalibrantError
from calibrant.backends.litert import guard, limits
from tests.backends.litert.building import (
    Net,
    classifier,
    codes,
    interpreter,
    operators,
    packed,
    schema,
    unpacked,
    worst_sqnr,
)


def looping(turns=3, step=1):
    """Applies one layer several times."""
    net = Net()
    x = net.dense(net.input(4, 16), 16)
    condition = net.subgraph()
    count = condition.input(1, dtype="int32", name="count")
    condition.input(4, 16)
    condition.gives(condition.op("LESS", count, [turns], dtype="bool"))
    body = net.subgraph()
    count = body.add(body.input(1, dtype="int32", name="count"), [step], dtype="int32")
    body.gives(count, body.mul(body.dense(body.input(4, 16), 16, name="inner"), np.float32(3)))
    options = {"table": "While", "condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    _, y = net.op("WHILE", [0], x, dtype=["int32", "float32"], shapes=[(1,), (4, 16)], **options)
    return net.gives(y)


def test_signatures_metadata_and_attached_files_are_kept(tmp_path):
    net = Net()
    first = net.input(1, 16, name="serving_default_b:0")
    second = net.input(1, 8, name="serving_default_a:0")
    net.gives(net.add(net.dense(first, 4), net.dense(second, 4), name="Call:0"))
    path = net.sign("predict", ["b", "a"], ["logits"]).note("TFLITE_METADATA", b"\1\2\3").save(tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    data = [{"a": a, "b": b} for b, a in net.feeds()]
    result = calibrant.quantize(path, data)

    assert [output.name for output in result.comparison.outputs] == ["logits"]
    want, got = (interpreter(content) for content in (path.read_bytes(), result.model))
    assert [edge["name"] for edge in got.get_input_details()] == ["serving_default_b:0", "serving_default_a:0"]
    assert got.get_output_details()[0]["name"] == "Call:0"
    logits = [loaded.get_signature_runner("predict")(**data[0])["logits"] for loaded in (want, got)]
    np.testing.assert_allclose(*logits, atol=0.1)
    model = unpacked(result.model)
    assert bytes(model.buffers[model.metadata[0].buffer].data) == b"\1\2\3"
    assert (model.metadata[0].name, model.description) == (b"TFLITE_METADATA", b"built for a test")
    assert zipfile.ZipFile(io.BytesIO(result.model)).read("labels.txt") == b"cat\ndog"


def test_joined_names_are_cut_unless_a_report_needs_them(tmp_path):
    net = Net()
    wave = net.op("SIN", net.input(1, 6, 6, 3), name="model/sine;and;more")
    net.gives(net.op("SIN", net.conv(net.op("COS", wave), 4, name="layer;bias")))
    content = calibrant.quantize(net.save(tmp_path), net.feeds(), verify=False).model
    assert {"sine", "layer;bias"} <= {op.outputs[0].name for op in operators(content)}


def test_a_quantized_file_is_called_that(tmp_path):
    net = classifier()
    calibrant.quantize(net.save(tmp_path), net.feeds(), input_type="int8", output=tmp_path / "small.tflite")
    with pytest.raises(CalibrantError, match="is already quantized"):
        calibrant.quantize(tmp_path / "small.tflite", net.feeds())


def test_a_stale_memory_plan_is_dropped_with_a_warning(tmp_path):
    path = classifier().note("OfflineMemoryAllocation", bytes(12)).save(tmp_path)
    with pytest.warns(calibrant.CalibrantWarning, match="memory plan"):
        metadata = unpacked(calibrant.quantize(path, activations="none").model).metadata
    assert [entry.name for entry in metadata] == [b"min_runtime_version"]


def test_float16_weights_and_nameless_tensors(tmp_path):
    net = Net()
    x = net.input(1, 6, 6, 3)
    weight, bias = (net.op("DEQUANTIZE", net.random(*shape).astype(np.float16)) for shape in ((4, 3, 3, 3), (4,)))
    net.gives(net.op("CONV_2D", x, weight, bias, table="Conv2D", strideH=1, strideW=1))
    for tensor in net.graph.tensors:
        tensor.name = None
    path = net.save(tmp_path)
    content = calibrant.quantize(path, net.feeds(), verify=False).model
    assert codes(content) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    assert worst_sqnr(path, content, net.feeds()) > 30


def test_weights_behind_the_flatbuffer_are_read(tmp_path):
    net = Net()
    path = net.gives(net.dense(net.input(1, 16), 8)).save(tmp_path)
    buffer = net.model.buffers[1]
    weight = buffer.data.tobytes()
    net.model.buffers[1] = schema.BufferT(None, 4096, len(weight))
    (tmp_path / "large.tflite").write_bytes(packed(net.model).ljust(4096, b"\0") + weight)
    models = (calibrant.quantize(file, activations="none").model for file in (path, tmp_path / "large.tflite"))
    assert len(set(models)) == 1


def test_every_turn_of_a_loop_is_observed(tmp_path):
    net = looping()
    path = net.save(tmp_path)
    feeds = net.feeds()
    result = calibrant.quantize(path, feeds, eval_data=feeds, method="minmax")
    assert result.stats["inner"].count == 3 * 4 * 16 * len(feeds)
    assert "QUANTIZE FULLY_CONNECTED DEQUANTIZE" in " ".join(codes(result.model, subgraph=2))
    assert worst_sqnr(path, result.model, feeds) > 15


def test_layers_that_the_data_never_reaches_get_integer_weights(tmp_path):
    net = Net()
    x = net.input(4, 16)
    for name in ("taken", "skipped"):
        branch = net.subgraph()
        branch.gives(branch.dense(branch.input(4, 16), 8, name=name))
    is_finite = net.op("LESS", net.op("SUM", x, [0, 1], table="Reducer"), [1e9], dtype="bool")
    net.gives(net.op("IF", is_finite, x, table="If", thenSubgraphIndex=1, elseSubgraphIndex=2, shapes=[(4, 8)]))
    path = net.save(tmp_path)

    result = calibrant.quantize(path, net.feeds())
    modes = {layer.name: layer.mode for layer in result.plan.layers if layer.kind == "Gemm"}
    assert modes == {"taken": "static", "skipped": "weights"}
    assert worst_sqnr(path, result.model, net.feeds()) > 25


def test_a_recurrent_operator_computes_in_float_from_integer_weights(tmp_path):
    net = Net()
    x = net.dense(net.input(1, 5, 8), 24)
    state = net.tensor((1, 24))
    net.graph.tensors[state].isVariable = True
    weights = net.random(24, 24, scale=0.2), net.random(24, 24, scale=0.2), net.random(24)
    options = {"table": "SequenceRNN", "fusedActivationFunction": 4, "shapes": [(1, 5, 24)]}
    path = net.gives(net.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *weights, state, **options)).save(tmp_path)
    feeds = net.feeds()
    result = calibrant.quantize(path, feeds, eval_data=feeds)
    assert operators(result.model)[-1].options.fusedActivationFunction == 4
    assert [op.inputs[0].values.shape for op in operators(result.model)[-3:-1]] == [(24, 24)] * 2
    assert worst_sqnr(path, result.model, feeds) > 30
    assert "no integer kernel for UNIDIRECTIONAL_SEQUENCE_RNN" in result.comparison.kernels[-1].reason


def _set(find, **changes):
    return lambda model: vars(find(model)).update(changes)


def _first_operator(model):
    return model.subgraphs[0].operators[0]


def _first_weight(model):
    return model.subgraphs[0].tensors[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_set(lambda model: model, subgraphs=[]), "no outputs"),
        (_set(_first_operator, inputs=[0, 999, 2]), "damaged"),
        (_set(_first_operator, inputs=[0]), "damaged"),
        (_set(_first_operator, inputs=[3, 1, 2]), "after it is used"),
        (_set(_first_operator, opcodeIndex=99), "damaged"),
        (_set(lambda model: _first_operator(model).builtinOptions, strideW=0), "strideW"),
        (_set(lambda model: model.operatorCodes[0], builtinCode=9999), "upgrade"),
        (_set(_first_weight, shape=[8, 3, 3, 4]), "its shape needs"),
        (_set(_first_weight, shape=[8, 27]), "has the shape"),
        (_set(_first_weight, buffer=999), "damaged"),
        (_set(lambda model: model.subgraphs[0].tensors[3], shape=[1, 1 << 20, 1 << 20, 8]), "limit is 2 GiB"),
        (_set(lambda model: model.subgraphs[0].tensors[0], shape=[1] * 17), "16 axes"),
    ],
)
def test_a_malformed_model_is_refused(damage, message, tmp_path):
    net = Net()
    net.gives(net.conv(net.input(1, 6, 6, 3), 8))
    damage(net.model)
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(net.save(tmp_path), activations="none")


def test_truncated_and_foreign_files_get_exit_2(cli, tmp_path):
    whole = packed(classifier().model)
    for content in (b"", b"not a model at all", whole[:40], whole[: len(whole) // 2], whole[:-30]):
        (tmp_path / "bad.tflite").write_bytes(content)
        done = cli("inspect", str(tmp_path / "bad.tflite"))
        assert done.status == 2
        assert "damaged" in done.err


def test_flipped_bytes_never_raise_anything_else(tmp_path):
    net = Net()
    net.gives(
        net.softmax(net.dense(net.pool("MAX_POOL_2D", net.conv(net.input(1, 4, 4, 1), 2, kernel=1)), 2, flatten=True))
    )
    whole = packed(net.model)
    refused = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        content = bytearray(whole)
        content[random.integers(len(content))] ^= 1 << random.integers(8)
        (tmp_path / "bad.tflite").write_bytes(content)
        try:
            calibrant.quantize(tmp_path / "bad.tflite", net.feeds(1), verify=False)
        except CalibrantError:
            refused += 1
    assert 10 < refused < 60


def test_a_small_file_cannot_unfold_into_a_huge_model(tmp_path):
    path = classifier().save(tmp_path)
    content = bytearray(path.read_bytes())
    table = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    struct.pack_into("<I", content, table.Vector(table.Offset(4)) - 4, limits.MAX_RECORDS + 1)  # its count of tensors
    path.write_bytes(content)
    with pytest.raises(CalibrantError, match="limit of 500000"):
        calibrant.quantize(path, activations="none")


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    net = looping()
    net.model.subgraphs[2].operators[0].builtinOptionsType = schema.BuiltinOptions.CallOnceOptions
    net.model.subgraphs[2].operators[0].builtinOptions = schema.CallOnceOptionsT(2)
    with pytest.raises(CalibrantError, match="levels deep"):
        calibrant.quantize(net.save(tmp_path), activations="none")


def test_a_loop_without_end_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "MAX_SECONDS", 0.5)
    net = looping(step=0)
    with pytest.raises(CalibrantError, match="longer than the limit"):
        calibrant.quantize(net.save(tmp_path), net.feeds(1))


def test_a_model_that_aborts_the_interpreter_ends_only_the_trial(tmp_path):
    net = Net()
    x = net.input(1, 8)
    path = net.gives(net.add(x, x)).save(tmp_path)
    for tensor, scale in zip(net.graph.tensors, (1, 1e-20), strict=True):  # the kernel aborts on such a ratio
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[-128])
    with pytest.raises(CalibrantError, match="crashes LiteRT's interpreter"):
        calibrant.compare(path, net.save(tmp_path, "bad.tflite"), net.feeds(1))
