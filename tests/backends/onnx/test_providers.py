"""Providers other than the CPU's. The CPU build has none that acts so, so the runtime's answers are stood in for."""

import onnxruntime
import pytest

import calibrant
from calibrant.errors import CalibrantError
from tests.support import feeds, mlp


def test_a_provider_that_did_not_start_is_an_error(monkeypatch):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, options, *_, **__: real(path, options, ["CPUExecutionProvider"])
    )
    with pytest.raises(CalibrantError, match="CUDAExecutionProvider did not start"):
        calibrant.quantize(mlp(), feeds(4, 32), providers=["CUDAExecutionProvider"])


def test_the_kernels_of_a_compiled_graph_are_predicted(monkeypatch):
    real = onnxruntime.InferenceSession

    def compiling(path, options, *arguments, **settings):
        if options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes.")
        return real(path, options, *arguments, **settings)

    monkeypatch.setattr(onnxruntime, "InferenceSession", compiling)
    comparison = calibrant.quantize(mlp(), feeds(4, 32)).comparison
    assert (comparison.fusion, comparison.sqnr_db > 20) == ("predicted", True)
