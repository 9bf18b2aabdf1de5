"""The runtimes that an ONNX model is verified on: one file for each."""

from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.runnable import OnnxRunnable
from calibrant.backends.onnx.session import Providers
from calibrant.planning.target import Target


def runnable_for(loaded: LoadedModel, target: Target | None, providers: Providers = None) -> OnnxRunnable:
    """The model on its target's own runtime if that is installed, and otherwise simulated by ONNX Runtime.

    Args:
        loaded: The model.
        target: What it is meant for. None for the float model that others are judged against.
        providers: ONNX Runtime's execution providers.
    """
    if target is None or target.runs_on_onnxruntime:
        return OnnxRunnable(loaded, providers)
    return OnnxRunnable(loaded, providers, simulated=True)
