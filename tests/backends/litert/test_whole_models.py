"""What real files have beside plain layers: sparse weights, fused LSTMs, custom operators and detectors' heads."""

import struct

import numpy as np
import pytest

import calibrant
from calibrant.errors import CalibrantError, CalibrantWarning
from tests.backends.litert.building import RELU, Net, codes, operators, run, schema, unpacked, with_lstm, worst_sqnr


def sparse(net, weight, block):
    """The weight behind a DENSIFY, in blocks along its last axis, whose rows are stored as a CSR matrix."""
    blocks = weight.reshape(-1, weight.shape[-1] // block, block)
    rows, columns = np.nonzero(blocks.any(axis=2))
    segments = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=len(blocks)))])
    segments, columns = segments.astype(np.int32), columns.astype(np.int32)
    vector = schema.SparseIndexVector.Int32Vector
    listed = schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR, 0, vector, schema.Int32VectorT(segments), vector, schema.Int32VectorT(columns)
    )
    levels = [*(schema.DimensionMetadataT(denseSize=size) for size in weight.shape[:-1]), listed]
    pattern = schema.SparsityParametersT(list(range(weight.ndim)), None, levels)
    if block > 1:
        levels.append(schema.DimensionMetadataT(denseSize=block))
        pattern = schema.SparsityParametersT(list(range(weight.ndim + 1)), [weight.ndim - 1], levels)
    stored = net.constant(blocks[rows, columns].ravel())
    net.graph.tensors[stored].shape = list(weight.shape)
    net.graph.tensors[stored].sparsity = pattern
    return net.op("DENSIFY", stored, shapes=[weight.shape])


def pruned(block):
    net = Net()
    weight = net.random(64, 1, 1, 64, scale=0.2) * np.repeat(net.random(64, 1, 1, 64 // block) > 0.6, block, axis=3)
    stem = net.conv(net.input(1, 8, 8, 3), 64, act=RELU)
    options = {"table": "Conv2D", "strideH": 1, "strideW": 1}
    return net.gives(net.op("CONV_2D", stem, sparse(net, weight, block), net.random(64), **options)), weight


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("activations", ["int8", "none"])
def test_sparse_weights_become_integers_and_stay_sparse(block, activations, tmp_path):
    net, weight = pruned(block)
    path = net.save(tmp_path)
    result = calibrant.quantize(path, net.feeds(), activations=activations)
    model = unpacked(result.model)
    (stored,) = [tensor for tensor in model.subgraphs[0].tensors if tensor.sparsity]
    assert (stored.type, model.buffers[stored.buffer].data.size) == (schema.TensorType.INT8, np.count_nonzero(weight))
    assert "error-feedback" in result.plan.layers[-1].reason
    assert worst_sqnr(path, result.model, net.feeds(seed=1)) > 30
    assert result.comparison.weights.integer_bytes_share == 1


def test_float_weights_behind_densify_count_as_float(tmp_path):
    net, _ = pruned(1)
    path = net.save(tmp_path)
    comparison = calibrant.compare(path, path, net.feeds(2))
    assert (len(comparison.kernels), len(comparison.weights.in_float)) == (2, 2)


def test_a_damaged_sparse_weight_is_refused(tmp_path):
    net, _ = pruned(1)
    (stored,) = [tensor for tensor in net.graph.tensors if tensor.sparsity]
    stored.sparsity.dimMetadata[-1].arrayIndices.values[-1] = 1 << 20
    with pytest.raises(CalibrantError, match="is damaged"):
        calibrant.quantize(net.save(tmp_path), activations="none")


@pytest.mark.parametrize("cell_clip", [0.0, 10.0])
def test_a_fused_lstm_runs_on_integers(cell_clip, tmp_path):
    net = with_lstm(cell_clip)
    path = net.save(tmp_path)
    result = calibrant.quantize(path, net.feeds(200))
    assert "DEQUANTIZE" not in codes(result.model)[:-1]
    (lstm,) = [op for op in operators(result.model) if "LSTM" in op.code]
    assert [tensor.type for tensor in lstm.inputs] == ["int8"] * 9 + ["int32"] * 4 + ["int8", "int16"]
    assert worst_sqnr(path, result.model, net.feeds(48, seed=1)) > 28
    assert all(kernel.integer for kernel in result.comparison.kernels)


@pytest.mark.parametrize("padding", [1, 2])
def test_mediapipes_transposed_convolution_becomes_a_builtin_one(padding, tmp_path):
    net = Net()
    stem = net.conv(net.input(1, 6, 4, 3), 8)
    shape = (1, 12, 8, 2) if padding == 1 else (1, 13, 9, 2)
    constants = net.random(2, 3, 3, 8), net.random(2)
    net.gives(
        net.custom("Convolution2DTransposeBias", struct.pack("<3i", padding, 2, 2), stem, *constants, shapes=[shape])
    )
    path = net.save(tmp_path)
    result = calibrant.quantize(path, net.feeds())
    assert codes(result.model) == ["QUANTIZE", "CONV_2D", "TRANSPOSE_CONV", "DEQUANTIZE"]
    assert worst_sqnr(path, result.model, net.feeds()) > 30
    result.report(tmp_path / "report.html")


def test_layers_around_mediapipes_pools_are_quantized(tmp_path):
    net = Net()
    stem = net.conv(net.input(1, 8, 8, 3), 8)
    window = struct.pack("<6i", 2, 2, 2, 2, 2, 0) + bytes(16)
    pooled, places = net.custom("MaxPoolingWithArgmax2D", window, stem, shapes=[(1, 4, 4, 8)] * 2)
    spread = net.custom("MaxUnpooling2D", window, net.conv(pooled, 8), places, shapes=[(1, 8, 8, 8)])
    path = net.gives(net.conv(spread, 4)).save(tmp_path)
    result = calibrant.quantize(path, net.feeds(), activations="int8")
    assert [op.inputs[0].type for op in operators(result.model) if op.code == "CONV_2D"] == ["int8"] * 3
    assert worst_sqnr(path, result.model, net.feeds()) > 12  # a close call moves a value within its window


def test_a_detector_whose_scores_are_joined_with_boxes_in_pixels_keeps_them(tmp_path):
    net = Net()
    features = net.conv(net.conv(net.input(1, 32, 32, 3), 16, stride=2, act=RELU), 16, act=RELU)
    cells = np.mgrid[:16, :16].reshape(2, -1).T * 40.0 + 20
    anchors = np.hstack([cells, np.full((256, 2), 30.0)])
    boxes = net.add(net.op("RESHAPE", net.conv(features, 4), [1, 256, 4]), anchors[None])
    logits = net.add(net.conv(features, 3, weight=net.random(3, 3, 3, 16, scale=0.25)), np.float32(-4))
    scores = net.op("LOGISTIC", net.op("RESHAPE", logits, [1, 256, 3]))
    path = net.gives(net.op("TRANSPOSE", net.concat(boxes, scores), [0, 2, 1])).save(tmp_path)

    with pytest.warns(CalibrantWarning, match="loses its answers on integers"):
        result = calibrant.quantize(path, net.feeds(24), verify=False)
    unseen = net.feeds(16, seed=1)
    want, got = (run(content, unseen)[0].reshape(-1, 7, 256)[:, 4:] for content in (path.read_bytes(), result.model))
    assert np.sum(want > 0.3) > 50
    assert np.mean(got[want > 0.3] > 0.25) > 0.95
    assert any(layer.mode == "static" for layer in result.plan.layers)
