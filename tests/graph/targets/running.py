"""Drives the vendors' runtimes without Calibrant."""

import onnxruntime as ort
import pytest

from tests.support import decibels, session


def on_openvino(model):
    openvino = pytest.importorskip("openvino")
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)


def on_htp(model):
    qnn = pytest.importorskip("onnxruntime_qnn")
    if qnn.EP_NAME not in ort.get_available_providers():
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", "soc_model": "57"}
    options.add_provider_for_devices(devices, settings)
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def left_to_the_cpu(htp):
    parts = [part for part in htp.get_provider_graph_assignment_info() if "CPU" in part.ep_name]
    return {node.op_type for part in parts for node in part.get_nodes()} - {"QuantizeLinear", "DequantizeLinear"}


def worst_decibels(model, feed, outputs):
    """Of these outputs, against the model's own when it is computed just as it is written."""
    wanted = session(model, optimize=False).run(None, feed)
    return min(decibels(want, outputs[index]) for index, want in enumerate(wanted))


def simulated_decibels(model, quantized, feed):
    return worst_decibels(model, feed, session(quantized, optimize=False).run(None, feed))
