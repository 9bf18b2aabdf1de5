"""The runtimes that an ONNX model is verified on: one file for each."""

from importlib.util import find_spec

from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.runnable import OnnxRunnable
from calibrant.backends.onnx.runtimes.openvino import OpenVinoRunnable
from calibrant.backends.onnx.runtimes.qnn import QnnRunnable
from calibrant.backends.onnx.runtimes.tensorrt import TensorRtRunnable
from calibrant.backends.onnx.runtimes.vendor import VendorRunnable
from calibrant.backends.onnx.session import Providers
from calibrant.graph.planning.target import Target

# By `Target.runtime`, which is also the name of the extra that installs it.
RUNTIMES: dict[str, type[VendorRunnable]] = {
    "openvino": OpenVinoRunnable,
    "qnn": QnnRunnable,
    "tensorrt": TensorRtRunnable,
}


def runnable_for(loaded: LoadedModel, target: Target | None, providers: Providers = None) -> OnnxRunnable:
    """The model on its target's own runtime if that is installed, and otherwise simulated by ONNX Runtime.

    Args:
        loaded: The model.
        target: What it is meant for. None for the float model that others are judged against.
        providers: ONNX Runtime's execution providers.
    """
    if target is None or target.runs_on_onnxruntime:
        return OnnxRunnable(loaded, providers)
    vendor = RUNTIMES.get(target.runtime)
    if vendor is None:
        return OnnxRunnable(loaded, providers, simulated=True)
    if find_spec(vendor.module) is None:
        advice = (
            f"To check it with {vendor.title}, install Calibrant's '{target.runtime}' extra: "
            f"pip install '.[{target.runtime}]' in its source folder."
        )
        return OnnxRunnable(loaded, providers, simulated=True, advice=advice)
    return vendor(loaded, providers, simulated=True)
