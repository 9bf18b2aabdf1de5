"""`compare`: any tool's quantized model against the float one."""

from typing import Any

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.session import Providers
from calibrant.data import Data, batches
from calibrant.errors import warn
from calibrant.measure.comparison import Comparison
from calibrant.pipeline.opening import open_model
from calibrant.pipeline.verification import Verifier
from calibrant.targets import as_target


def compare(
    float_model: Any,
    quantized_model: Any,
    data: Any,
    *,
    target: str = "onnxruntime",
    batch_size: int | None = None,
    providers: Providers = None,
) -> Comparison:
    """Run both models on all of `data`, and measure accuracy, size, latency and kernels."""
    source, samples, module = open_model(float_model, Data.of(data, batch_size))
    assert samples
    quantized = load(getattr(quantized_model, "_model", quantized_model))
    verifier = Verifier(source, as_target(target), providers, module)
    comparison = verifier.compare(quantized, batches(samples, source.specs), "given", {})
    for message in comparison.warnings:
        warn(message)
    return comparison
