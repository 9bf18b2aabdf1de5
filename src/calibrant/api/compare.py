"""`compare`: any tool's quantized model against the float one."""

from dataclasses import replace
from typing import Any

from calibrant.api.routing import refuse_device, require_llm_extra, target_named
from calibrant.backends.model import Providers
from calibrant.data import Data
from calibrant.errors import CalibrantError, warn
from calibrant.evaluate.comparison import Comparison
from calibrant.graph.jobs.compare import compare_graphs
from calibrant.hub import find_folder, names_folder
from calibrant.hub.finding import is_quantized_checkpoint
from calibrant.llm.formats import CheckpointFormat


def compare(
    float_model: Any,
    quantized_model: Any,
    data: Any,
    *,
    target: str | None = None,
    batch_size: int | None = None,
    providers: Providers = None,
    task: str | None = None,
    labels: Any = None,
    device: str | None = None,
) -> Comparison:
    """Run both models on all of `data`, and measure accuracy, size, latency and kernels.

    Args:
        float_model: The reference, in any form that `quantize` takes.
        quantized_model: The model to judge, from any tool: a file, a folder, a Hub name or a `Result`.
        data: The samples: a path, an iterable of batches, or `Data`.
        target: The runtime that an ONNX model is meant for: by default "onnxruntime", or "tensorrt" if it holds fp8.
            It is simulated if its package is not installed.
        batch_size: Cut or join the data into batches of this many samples.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        task: What the outputs mean: "classification", "token-classification", "segmentation", "detection",
            "embedding", "retrieval", "ranking", "regression", "language-modelling", "transcription", "generation",
            "speech" or "generic". By default it is recognised.
        labels: The right answers, for the task's metric, in any form that `Data` takes.
        device: For a language model: where both are run: "cpu" (the default), "cuda", "cuda:N" or "mps".
    """
    chosen = None if target is None else target_named(target)
    given = Data.of(data, batch_size)
    if labels is not None:
        given = replace(given, labels=labels)
    if is_quantized_checkpoint(quantized_model):
        if task or providers or given.labels is not None:
            raise CalibrantError("A language model is compared on text alone. Leave out task, labels and providers.")
        require_llm_extra()
        from calibrant.llm.compare import compare_checkpoint

        path = find_folder(quantized_model).path if names_folder(quantized_model) else quantized_model
        comparison = compare_checkpoint(float_model, path, given, device)
    elif isinstance(chosen, CheckpointFormat):
        raise CalibrantError(f"The quantized model is not in the format {chosen.name}. Leave out the target.")
    else:
        refuse_device(device)
        comparison = compare_graphs(float_model, quantized_model, given, chosen, providers, task)
    comparison = replace(comparison, was_given=True)
    for message in comparison.warnings:
        warn(message)
    return comparison
