"""Other runtimes: Calibrant beside NNCF on OpenVINO, and beside ONNX Runtime's QNN preset on the HTP's simulator.

"openvino" or "qnn" among the arguments runs only that table.
"""

import math
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

import calibrant
from benchmarks import datasets, peers, scores
from benchmarks.measuring import THREADS, median_seconds, outputs, print_table, session, shown
from benchmarks.models import onnx_path

# name: (samples to calibrate on, to judge on OpenVINO, and to judge on the simulator, which is slow)
SAMPLES = {"resnet50": (32, 64, 4), "yolov5n": (16, 16, 2), "minilm": (128, 256, 16)}
MULTIPLYING = ("Convolution", "FullyConnected")
COPY_NOTHING = ("Const", "Input", "Output", "Reshape")


def evaluation(name, count):
    """One sample a batch, all of one shape."""
    if name == "minilm":
        texts = list(singly(datasets.evaluation(name)[0]))
        return [padded(text) for text in texts[:: len(texts) // count][:count]]
    return list(singly(datasets.photos(name, datasets.table("photos/labels.tsv")[-count:])))


def padded(batch):
    return {key: np.pad(value, ((0, 0), (0, datasets.TOKENS - value.shape[1]))) for key, value in batch.items()}


def singly(batches):
    for batch in batches:
        for row in range(len(next(iter(batch.values())))):
            yield {key: value[row : row + 1] for key, value in batch.items()}


def calibrant_model(target, name, data, output, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", calibrant.CalibrantWarning)
        calibrant.quantize(onnx_path(name), data, target=target, verify=False, **options).save(output)


def on_openvino(path):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    return openvino.Core().compile_model(path, "CPU", settings)


def kernels(compiled):
    """How many layers multiply integers, of how many; and how many other steps there are."""
    steps = compiled.get_runtime_model().get_ordered_ops()
    kinds = [step.get_rt_info()["layerType"].astype(str) for step in steps]
    layers = [step for step, kind in zip(steps, kinds, strict=True) if kind in MULTIPLYING]
    integer = sum(step.input(0).get_element_type().is_integral() for step in layers)
    return f"{integer} of {len(layers)}", sum(kind not in MULTIPLYING + COPY_NOTHING for kind in kinds)


def openvino_rows(name, scratch):
    calibration, judged, _ = SAMPLES[name]
    data = datasets.calibration_folder(name, calibration)
    paths = {"float": onnx_path(name)}
    for tool, make in {"Calibrant": partial(calibrant_model, "openvino"), "NNCF": peers.nncf_int8}.items():
        paths[tool] = scratch / f"{tool}.onnx"
        make(name, data, paths[tool])

    batches = evaluation(name, judged)
    reference = outputs(session(onnx_path(name)), batches)
    models = {tool: on_openvino(path) for tool, path in paths.items()}
    feed = datasets.latency_feed(name)
    times = median_seconds([partial(model, feed) for model in models.values()], turns=25, repeats=2)
    for (tool, model), seconds in zip(models.items(), times, strict=True):
        sqnr = None
        if tool != "float":
            sqnr = scores.worst_sqnr(name, reference, [np.concatenate([model(batch)[0] for batch in batches])])
        yield [name, tool, shown(sqnr), shown(1000 * seconds), *kernels(model)]


def qnn_preset(name, data, output):
    """With 16-bit activations and a scale for each channel. It is spared the attention mask, which has no range."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    class Reader(CalibrationDataReader):
        def __init__(self):
            self.batches = singly(datasets.read_folder(data))

        def get_next(self):
            return next(self.batches, None)

    fixed = output.with_suffix(".fixed.onnx")
    shapes = [(key, ",".join(map(str, value.shape))) for key, value in Reader().get_next().items()]
    model = onnx.load(onnx_path(name))
    del model.metadata_props[:]  # its preprocessing fails on a model that has any
    qnn_preprocess_model(model, fixed, dynamic_input_shapes=shapes)
    options = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt8, "per_channel": True}
    quantize(fixed, output, get_qnn_qdq_config(fixed, Reader(), nodes_to_exclude=masking_nodes(fixed), **options))


def masking_nodes(path):
    """Those that a huge constant passes on its way into a Softmax."""
    graph = onnx.load(path).graph
    scalars = [tensor for tensor in graph.initializer if math.prod(tensor.dims) == 1]
    floats = [tensor for tensor in scalars if tensor.data_type == onnx.TensorProto.FLOAT]
    masked = {tensor.name for tensor in floats if onnx.numpy_helper.to_array(tensor).item() < -1e30}
    names = []
    for node in graph.node:
        if masked.intersection(node.input):
            names.append(node.name)
            masked.update(node.output if node.op_type != "Softmax" else ())
    return names


def on_htp(path):
    import onnxruntime_qnn as qnn

    if qnn.EP_NAME not in ort.get_available_providers():
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", "soc_model": "57"}
    options.add_provider_for_devices([each for each in ort.get_ep_devices() if each.ep_name == qnn.EP_NAME], settings)
    return ort.InferenceSession(path, options, enable_fallback=False)


def qnn_rows(name, scratch):
    calibration, _, judged = SAMPLES[name]
    data = datasets.calibration_folder(name, calibration)
    batches = evaluation(name, judged)
    reference = outputs(session(onnx_path(name)), batches)
    for tool, make in {"Calibrant": partial(calibrant_model, "qnn", batch_size=1), "ORT preset": qnn_preset}.items():
        path = scratch / f"{tool}.onnx"
        make(name, data, path)
        try:
            model = on_htp(path)
        except EPFail as error:
            yield [name, tool, f"does not load: {' '.join(str(error).split())}", "", "", ""]
            continue
        on_cpu = [part for part in model.get_provider_graph_assignment_info() if "CPU" in part.ep_name]
        sqnr = scores.worst_sqnr(name, reference, outputs(model, batches))
        size = path.stat().st_size / onnx_path(name).stat().st_size
        yield [name, tool, shown(sqnr), sum(len(part.get_nodes()) for part in on_cpu), f"{size:.1%}", judged]


TABLES = {
    "openvino": ("On OpenVINO", ["SQNR, dB", "ms", "integer layers", "other steps"], openvino_rows),
    "qnn": ("On the simulator of Qualcomm's HTP", ["SQNR, dB", "nodes on the CPU", "size", "samples"], qnn_rows),
}


def run(*arguments):
    names = [argument for argument in arguments if argument not in TABLES] or SAMPLES
    for target in [argument for argument in arguments if argument in TABLES] or TABLES:
        title, columns, rows_of = TABLES[target]
        with tempfile.TemporaryDirectory() as scratch:
            rows = (row for name in names for row in rows_of(name, Path(scratch)))
            print_table(title, ["model", "tool", *columns], rows)
