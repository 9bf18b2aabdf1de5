"""`compare`: any tool's quantized model against the float one."""

from dataclasses import replace
from typing import Any

from calibrant.backends.model import Providers
from calibrant.data import Data, batches
from calibrant.errors import warn
from calibrant.measure.comparison import Comparison
from calibrant.measure.figures import SampleRole
from calibrant.pipeline.backend import load_model
from calibrant.pipeline.opening import open_model
from calibrant.pipeline.result import Result, written_model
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
    task: str | None = None,
    labels: Any = None,
) -> Comparison:
    """Run both models on all of `data`, and measure accuracy, size, latency and kernels.

    Args:
        float_model: The reference: an ONNX model (a path, ModelProto or onnx_ir.Model) or a PyTorch module.
        quantized_model: The ONNX model to judge, from any tool, or a `Result`.
        data: The samples: a path, an iterable of batches, or `Data`.
        target: The runtime that the quantized model is meant for. For any but ONNX Runtime, it is simulated.
        batch_size: Cut or join the data into batches of this many samples.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        task: What the outputs mean: "classification", "token-classification", "segmentation", "detection",
            "embedding", "ranking", "regression", "language-modelling" or "generic". By default it is recognised.
        labels: The right answers, for the task's metric, in any form that `Data` takes.
    """
    runtime = as_target(target)
    given = Data.of(data, batch_size)
    if labels is not None:
        given = replace(given, labels=labels)
    source, samples, module = open_model(float_model, given)
    assert samples is not None
    quantized = load_model(written_model(quantized_model) if isinstance(quantized_model, Result) else quantized_model)
    verifier = Verifier(source, runtime, providers, module, task, labels_required=given.labels is not None)
    comparison = verifier.compare(quantized, batches(samples, source.specs), SampleRole.GIVEN, {})
    for message in comparison.warnings:
        warn(message)
    return comparison
