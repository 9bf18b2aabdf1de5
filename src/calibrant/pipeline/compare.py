"""`compare`: any tool's quantized model against the float one."""

from dataclasses import replace
from typing import Any

from calibrant.backends.model import Providers
from calibrant.data import Data, batches
from calibrant.errors import CalibrantError, warn
from calibrant.hub import find_folder, names_folder
from calibrant.measure.comparison import Comparison
from calibrant.measure.figures import SampleRole, details_of, with_details
from calibrant.pipeline.adapting import with_fixed_sizes
from calibrant.pipeline.backend import backend_of, check_target
from calibrant.pipeline.opening import Source, open_model
from calibrant.pipeline.result import Result, output_of
from calibrant.pipeline.routing import is_quantized_checkpoint, require_llm_extra
from calibrant.pipeline.verification import Verifier
from calibrant.planning.target import Target
from calibrant.targets import ONNXRUNTIME, as_target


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
        float_model: The reference, in any form that `quantize` takes.
        quantized_model: The model to judge, from any tool: a file, a folder, a Hub name or a `Result`.
        data: The samples: a path, an iterable of batches, or `Data`.
        target: The runtime that an ONNX model is meant for. It is simulated if its package is not installed.
        batch_size: Cut or join the data into batches of this many samples.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        task: What the outputs mean: "classification", "token-classification", "segmentation", "detection",
            "embedding", "ranking", "regression", "language-modelling", "transcription", "generation", "speech" or
            "generic". By default it is recognised.
        labels: The right answers, for the task's metric, in any form that `Data` takes.
    """
    runtime = as_target(target)
    given = Data.of(data, batch_size)
    if labels is not None:
        given = replace(given, labels=labels)
    if is_quantized_checkpoint(quantized_model):
        if task or providers or given.labels is not None:
            raise CalibrantError("A language model is compared on text alone. Leave out task, labels and providers.")
        require_llm_extra()
        from calibrant.pipeline.language import compare_checkpoint

        path = find_folder(quantized_model).path if names_folder(quantized_model) else quantized_model
        comparison = compare_checkpoint(float_model, path, given)
    else:
        comparison = _compare_graphs(float_model, quantized_model, given, runtime, providers, task)
    comparison = with_details(comparison, replace(details_of(comparison), was_given=True))
    for message in comparison.warnings:
        warn(message)
    return comparison


def _compare_graphs(
    float_model: Any, quantized_model: Any, given: Data, runtime: Target, providers: Providers, task: str | None
) -> Comparison:
    made = output_of(quantized_model).stored if isinstance(quantized_model, Result) else None
    source = open_model(float_model, given)
    assert source.data is not None
    quantized = open_model(quantized_model) if made is None else Source(made)
    backend = backend_of(quantized.stored)
    if runtime is ONNXRUNTIME:
        runtime = as_target(backend.default_target(quantized.stored))
    check_target(quantized.stored, runtime)
    if backend is not backend_of(source.stored):
        raise CalibrantError(
            f"{source.stored.name} and {quantized.stored.name} are different kinds of model. "
            "Give the float model that the other was made from."
        )
    verifier = Verifier(
        source.stored,
        runtime,
        providers,
        source.original,
        task or source.task,
        labels_required=given.labels is not None,
    )
    specs = with_fixed_sizes(source.stored.specs, quantized.stored.specs)
    return verifier.compare(quantized.stored, batches(source.data, specs), SampleRole.GIVEN, {})
