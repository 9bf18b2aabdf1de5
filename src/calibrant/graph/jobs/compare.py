"""Compares a quantized graph, from any tool, with the float one."""

from typing import Any

from calibrant.backends.model import Providers, Stored
from calibrant.data import Data, batches
from calibrant.errors import CalibrantError
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.verdict import SampleRole
from calibrant.flow.result import Result
from calibrant.graph.jobs.adapting import with_fixed_sizes
from calibrant.graph.jobs.backend import OneFile, backend_of, check_target
from calibrant.graph.jobs.folders import FolderOutput
from calibrant.graph.jobs.opening import OpenedModel, open_model
from calibrant.graph.jobs.signatures import verifier_for
from calibrant.graph.planning.target import Target
from calibrant.graph.targets import ONNXRUNTIME, as_target


def compare_graphs(
    float_model: Any, quantized_model: Any, given: Data, runtime: Target | None, providers: Providers, task: str | None
) -> Comparison:
    """`quantized_model` may also be a `Result`."""
    made = _stored_in(quantized_model) if isinstance(quantized_model, Result) else None
    source = open_model(float_model, given)
    assert source.data is not None
    quantized = open_model(quantized_model) if made is None else OpenedModel(made)
    backend = backend_of(quantized.stored)
    if runtime is None or (runtime is ONNXRUNTIME and backend.name != runtime.backend):
        runtime = as_target(backend.default_target(quantized.stored))
    check_target(quantized.stored, runtime)
    if backend is not backend_of(source.stored):
        raise CalibrantError(
            f"{source.stored.name} and {quantized.stored.name} are different kinds of model. "
            "Give the float model that the other was made from."
        )
    verifier = verifier_for(
        source.stored,
        runtime,
        providers,
        source.original,
        task or source.task,
        labels_required=given.labels is not None,
    )
    specs = with_fixed_sizes(source.stored.specs, quantized.stored.specs)
    return verifier.compare(quantized.stored, batches(source.data, specs), SampleRole.GIVEN, {})


def _stored_in(result: Result) -> Stored:
    if not isinstance(result.output, OneFile | FolderOutput):
        raise CalibrantError("A language model is compared as it was written. Save the result, and give that path.")
    return result.output.stored
