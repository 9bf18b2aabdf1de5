"""`quantize`: a float model and samples in, a verified quantized model out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from calibrant.api.routing import choose_target, refuse_device, require_llm_extra, target_named
from calibrant.backends.model import Providers
from calibrant.core.calibrators import Calibrator
from calibrant.core.recipes.recipe import Recipe
from calibrant.core.recipes.rules import RuleSet
from calibrant.core.recipes.settings import checked_changes
from calibrant.core.stats import Statistics
from calibrant.data import Data
from calibrant.errors import CalibrantError
from calibrant.evaluate.budget import Budget, parse_size
from calibrant.flow.overwriting import input_paths
from calibrant.flow.result import Result
from calibrant.graph.jobs.collect import Compute
from calibrant.graph.jobs.job import Job
from calibrant.graph.jobs.opening import open_statistics
from calibrant.graph.planning.entries import FLOAT_EDGES, EdgeTypes
from calibrant.graph.planning.plan import Plan
from calibrant.llm.formats import CheckpointFormat
from calibrant.llm.request import CheckpointJob, refuse_what_does_not_apply
from calibrant.support.files import PathLike, existing_file


def quantize(
    model: Any,
    data: Any = None,
    *,
    stats: Statistics | PathLike | None = None,
    plan: Plan | PathLike | None = None,
    target: str | None = None,
    recipe: Recipe | PathLike | None = None,
    method: Calibrator | str | None = None,
    weights: str | None = None,
    activations: str | None = None,
    granularity: str | None = None,
    block_size: int | None = None,
    symmetric_weights: bool | None = None,
    reduce_range: bool | None = None,
    exclude: str | Sequence[str] = (),
    batch_size: int | None = None,
    eval_data: Any = None,
    min_sqnr: float | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    verify: bool = True,
    providers: Providers = None,
    workers: int | None = None,
    executor: Any = None,
    task: str | None = None,
    labels: Any = None,
    max_size: int | str | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    input_type: str | Sequence[str] | None = None,
    output_type: str | Sequence[str] | None = None,
    device: str | None = None,
    template: PathLike | None = None,
) -> Result:
    """Quantize a model, and measure the result against it.

    Ranges come from `data`, or from `stats`; a `plan` replays an earlier result. The arguments from `method` to
    `exclude` override the recipe's defaults.

    Args:
        model: An .onnx, .tflite or .circle file, a folder, a Hub name, a ModelProto, an onnx_ir.Model or a PyTorch
            module. It is left unchanged.
        data: About a hundred samples: a path, an iterable of batches, or `Data`.
        stats: What `calibrate` gave, its .calib file, or a TensorRT cache, in place of observing the data.
        plan: An earlier result's plan, or its file, to write again without data.
        target: The runtime: "onnxruntime" (the default), "tensorrt", "openvino", "qnn", "litert", "circle", "gguf"
            or "compressed-tensors". LiteRT, Circle and GGUF also follow from a file's suffix.
        recipe: A `Recipe` or its file, for settings that differ between layers.
        method: "auto" (the default), a calibrator, or a calibrator's name.
        weights: "int8" (the default), "uint8", "int16", "int4" or "fp8"; for GGUF, one of its types, such as "q4_k";
            for compressed-tensors also "nvfp4" or "mxfp4".
        activations: "auto" (the default), "uint8", "int8", "uint16", "int16", "fp8", "dynamic" or "none"; for
            compressed-tensors also "nvfp4".
        granularity: Which weights share a scale: "channel", "tensor" or "block".
        block_size: The weights in a block; 64 by default.
        symmetric_weights: Whether weights have a zero point of 0. By default all do but uint8 and int4 ones.
        reduce_range: True for 7-bit weights, False for all 8 bits. The default is nearly as fine, and cannot overflow.
        exclude: Names, globs or kinds of operator to leave in float.
        batch_size: Cut or join the data into batches of this many samples.
        eval_data: Samples to verify on. By default some of `data` is held out.
        min_sqnr: A budget: widen the fewest layers that give every output this many decibels.
        metric: Scores an `onnxruntime.InferenceSession`, higher for better. It goes with `max_drop`.
        max_drop: A budget: how far that score may fall below the float model's. Without `metric` it bounds the fall of
            the task's metric if there are labels, and otherwise of the agreement with the float model.
        verify: Measure accuracy, latency and kernels.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        workers: Batches observed at once. By default one for each core, up to 8. For GGUF and compressed-tensors,
            the threads; by default one for every core.
        executor: A `concurrent.futures.Executor`, a Dask client or a Dask scheduler's address, to observe on.
        task: What the outputs mean, such as "classification" or "detection". By default it is recognised.
        labels: The labels of `eval_data`, or else of `data`, in any form that `Data` takes.
        max_size: A budget: the most bytes that the model may have, as a number or a text such as "92MB".
        output: Where to save the model. Its suffix can name the target, and a bad path is refused before the work.
        resume: For GGUF and compressed-tensors: warn if no killed run for this `output` is there to go on with.
        input_type: For LiteRT and Circle: "float32", "int8", "uint8" or "int16", or one of them for each input.
        output_type: Likewise, for the outputs.
        device: For GGUF and compressed-tensors: where the model is run and solved: "cpu" (the default), "cuda",
            "cuda:N" or "mps".
        template: For GGUF: a float GGUF file of the same model, from llama.cpp's converter or from the Hub.
    """
    given = {
        "method": method,
        "weights": weights,
        "activations": activations,
        "granularity": granularity,
        "block_size": block_size,
        "symmetric_weights": symmetric_weights,
        "reduce_range": reduce_range,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    budget = Budget(min_sqnr, metric, max_drop, parse_size(max_size))
    compute = Compute(workers, executor)
    statistics = None if stats is None else open_statistics(stats)
    replayed = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    if replayed:
        changes_it = settings or exclude or recipe or budget or stats is not None
        if changes_it or target_named(target or replayed.target).name != replayed.target:
            raise CalibrantError(
                "A plan is replayed as it is. Leave out the statistics, recipe, budget and other settings."
            )
    chosen = choose_target(replayed.target if replayed else target, model, output)
    edges = EdgeTypes.of(input_type, output_type)
    if edges != FLOAT_EDGES and (isinstance(chosen, CheckpointFormat) or chosen.backend != "litert"):
        raise CalibrantError(
            f"A model for {chosen.name} keeps its inputs and outputs. Leave out --input-type and --output-type, "
            "which are for LiteRT and Circle."
        )
    rules = _rules(recipe, settings, exclude, statistics)
    protected = input_paths([data, eval_data, stats, plan, recipe, labels, template])
    calibration, evaluation = _data(data, eval_data, batch_size, labels)

    if isinstance(chosen, CheckpointFormat):
        if stats is not None or plan is not None:
            raise CalibrantError(f"A model for {chosen.name} is made from text. Leave out statistics and plans.")
        for_graphs = {
            "min_sqnr": min_sqnr,
            "max_drop": max_drop,
            "providers": providers,
            "executor": executor,
            "task": None if task == "language-modelling" else task,
        }
        float_file = None if template is None else existing_file(template)
        checkpoint_job = CheckpointJob(chosen, rules, budget.max_bytes, verify, protected, device, workers, float_file)
        refuse_what_does_not_apply(checkpoint_job, [name for name, value in for_graphs.items() if value is not None])
        require_llm_extra()
        from calibrant.llm.job import quantize_checkpoint

        return quantize_checkpoint(checkpoint_job, model, calibration, evaluation, output, resume)

    refuse_device(device)
    if template is not None:
        raise CalibrantError(f"A model for {chosen.name} has no use for --template. Give an output that ends in .gguf.")
    if resume:
        raise CalibrantError(
            f"A run for {chosen.name} cannot be resumed. Use calibrate, which can, and then quantize from its "
            "statistics."
        )
    job = Job(chosen, edges, rules, budget, verify, task, providers, compute, protected)
    job.check_files(model, output)
    if replayed:
        result = job.replay(model, replayed, calibration, evaluation)
    else:
        result = job.run(model, calibration, evaluation, statistics)
    return result if output is None else replace(result, saved_path=result.save(output))


def _data(data: Any, eval_data: Any, batch_size: int | None, labels: Any) -> tuple[Data | None, Data | None]:
    """Return the calibration data and the evaluation data, with the labels attached to the right one."""
    calibration = None if data is None else Data.of(data, batch_size)
    evaluation = None if eval_data is None else Data.of(eval_data, batch_size)
    if labels is None:
        return calibration, evaluation
    if evaluation:
        return calibration, replace(evaluation, labels=labels)
    if calibration:
        return replace(calibration, labels=labels), None
    raise CalibrantError("There are labels, but no samples for them. Give --data or --eval-data.")


def _rules(
    recipe: Recipe | PathLike | None, settings: dict[str, Any], exclude: str | Iterable[str], stats: Statistics | None
) -> RuleSet:
    """The recipe, with the arguments that override it."""
    if isinstance(recipe, str | os.PathLike):
        recipe = Recipe.load(recipe)
    elif recipe is None:
        recipe = Recipe()
    elif not isinstance(recipe, Recipe):
        raise CalibrantError(f"recipe must be a Recipe or the path of one, not {type(recipe).__name__}.")
    patterns = [exclude] if isinstance(exclude, str) else exclude
    rules = recipe.exclude(*patterns).rule_set
    if stats is not None and not stats.fingerprint and rules.defaults.is_auto:
        settings = {"method": "minmax"} | settings  # ranges from elsewhere are taken as they are
    return rules.with_defaults(checked_changes(settings))
