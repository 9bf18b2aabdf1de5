"""Runs one peer on one model, as a whole process: python -m benchmarks.peers PEER MODEL DATA OUTPUT."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.datasets import read_folder
from benchmarks.models import MODELS, onnx_path

BLOCK = 64
CONVOLUTIONAL = ("resnet50", "yolov5n", "efficientnet", "basic-pitch", "faces")


class Reader:
    def __init__(self, folder):
        self.folder, self.read = folder, 0

    def get_next(self):
        self.read += 1
        files = sorted(Path(self.folder).glob("*.npz"))[self.read - 1 :]
        return dict(np.load(files[0])) if files else None

    def __iter__(self):
        return read_folder(self.folder)


def _preprocessed(name, scratch):
    from onnxruntime.quantization import quant_pre_process

    path = Path(scratch, "preprocessed.onnx")
    quant_pre_process(_unfused(name, scratch), path, skip_symbolic_shape=True)
    return path


def _unfused(name, scratch):
    """The peers know no FusedConv, nor opsets without per-channel scales, so they get the face detector without."""
    import onnx

    if name != "faces":
        return onnx_path(name)
    model, nodes = onnx.load(onnx_path(name)), []
    for node in model.graph.node:
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        if node.op_type == "FusedConv":
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            activation, bounds = attributes.pop("activation").decode(), attributes.pop("activation_params", [])
            names = [f"{node.output[0]}_bound_{index}" for index in range(len(bounds))]
            model.graph.initializer.extend(map(onnx.numpy_helper.from_array, map(np.array, np.float32(bounds)), names))
            nodes[-1] = onnx.helper.make_node("Conv", node.input, [f"{node.output[0]}_conv"], **attributes)
            nodes.append(onnx.helper.make_node(activation, [nodes[-1].output[0], *names], node.output))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    path = Path(scratch, "unfused.onnx")
    onnx.save(onnx.version_converter.convert_version(model, 13), path)
    return path


def _ort_static(name, data, output, **options):
    from onnxruntime.quantization import quantize_static

    with tempfile.TemporaryDirectory() as scratch:
        quantize_static(_preprocessed(name, scratch), output, Reader(data), **options)


def saturates():
    """Whether this CPU overflows on full-range weights. The tuned peers then get their remedy, 7-bit weights."""
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        g (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] y) { y = MatMulInteger(a, b) }"""
    )
    feed = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    return bool(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0][0, 0] != 4 * 255 * 127)


def _per_channel():
    from onnxruntime.quantization import QuantType

    return {"per_channel": True, "activation_type": QuantType.QUInt8, "reduce_range": saturates()}


def ort_defaults(name, data, output):
    _ort_static(name, data, output)


def ort_tuned(name, data, output):
    """Per channel with uint8 activations; on transformers, only the inputs of weighted MatMul and Gemm."""
    linear = ["MatMul", "Gemm"]
    extra = {"OpTypesToExcludeOutputQuantization": linear, "MatMulConstBOnly": True}
    only_linear = {} if name in CONVOLUTIONAL else {"op_types_to_quantize": linear, "extra_options": extra}
    _ort_static(name, data, output, **_per_channel(), **only_linear)


def ort_percentile(name, data, output):
    from onnxruntime.quantization import CalibrationMethod

    _ort_static(name, data, output, **_per_channel(), calibrate_method=CalibrationMethod.Percentile)


def dynamic_options():
    """Its integer convolutions are several times slower than float, so it is spared those."""
    return {"op_types_to_quantize": ["MatMul", "Gather"], "per_channel": True, "reduce_range": saturates()}


def ort_dynamic(name, data, output):
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch:
        quantize_dynamic(_preprocessed(name, scratch), output, **dynamic_options())


def nncf_int8(name, data, output):
    import nncf
    import onnx

    kind = None if name in CONVOLUTIONAL else nncf.ModelType.TRANSFORMER
    batches = list(read_folder(data))
    remedy = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE) if saturates() else None
    options = {"model_type": kind, "subset_size": len(batches), "advanced_parameters": remedy}
    onnx.save(nncf.quantize(onnx.load(onnx_path(name)), nncf.Dataset(batches), **options), output)


def _with_plain_matmuls(name):
    """Both peers quantize only MatMul with a stored weight, so Gemm and the tied head are first put in that form."""
    import onnx
    from onnx import helper, numpy_helper

    assert MODELS[name][1] == "wikitext"
    model = onnx.load(onnx_path(name))
    stored, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type == "Transpose" and node.input[0] in stored:
            values = np.ascontiguousarray(numpy_helper.to_array(stored[node.input[0]]).T)
            model.graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        elif node.op_type == "Gemm":
            assert not any(attribute.name.startswith("trans") and attribute.i for attribute in node.attribute)
            product = f"{node.name}_product"
            nodes.append(helper.make_node("MatMul", node.input[:2], [product], node.name))
            nodes.append(helper.make_node("Add", [product, node.input[2]], node.output, f"{node.name}_bias"))
        else:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _ort_int4(name, output, config):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": BLOCK, "is_symmetric": False, "accuracy_level": 4, "algo_config": config}
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(_with_plain_matmuls(name), f"{scratch}/float.onnx")
        quantizer = MatMulNBitsQuantizer(f"{scratch}/float.onnx", **options)
        quantizer.process()
        onnx.save(quantizer.model.model, output)


def ort_int4_nearest(name, data, output):
    _ort_int4(name, output, None)


def ort_int4_gptq(name, data, output):
    from onnxruntime.quantization.matmul_nbits_quantizer import GPTQWeightOnlyQuantConfig

    _ort_int4(name, output, GPTQWeightOnlyQuantConfig(Reader(data), block_size=BLOCK, actorder=True))


def ort_int4_k_quant(name, data, output):
    from onnxruntime.quantization.matmul_nbits_quantizer import KQuantWeightOnlyQuantConfig

    _ort_int4(name, output, KQuantWeightOnlyQuantConfig())


def nncf_int4(name, data, output):
    import nncf
    import onnx

    batches = list(read_folder(data))
    options = {"group_size": BLOCK, "ratio": 1.0, "all_layers": True, "awq": True, "scale_estimation": True}
    model = _with_plain_matmuls(name)
    model.opset_import[0].version = 21  # below it, NNCF writes MatMulNBits nodes that ONNX Runtime refuses
    compressed = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        dataset=nncf.Dataset(batches),
        subset_size=len(batches),
        ignored_scope=nncf.IgnoredScope(types=["Gather"]),
        **options,
    )
    onnx.save(compressed, output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
