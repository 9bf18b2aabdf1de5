"""`quantize`: a float model and samples in, a verified quantized model out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.normalize import with_types
from calibrant.backends.onnx.prepare import prepare
from calibrant.backends.onnx.session import Providers
from calibrant.calibrators import Calibrator
from calibrant.data import Data, batches
from calibrant.errors import CalibrantError, warn
from calibrant.files import PathLike
from calibrant.pipeline.budget import Budget, Search
from calibrant.pipeline.collect import Compute
from calibrant.pipeline.evidence import Evidence
from calibrant.pipeline.gather import gather
from calibrant.pipeline.opening import check_plan, check_statistics, open_model, open_statistics
from calibrant.pipeline.result import Result
from calibrant.pipeline.split import Splitter
from calibrant.pipeline.verification import Verifier
from calibrant.planning.encoding import with_all_codes
from calibrant.planning.plan import Plan
from calibrant.planning.planner import Planner
from calibrant.planning.recipe import Recipe, rule_set
from calibrant.planning.rules import RuleSet
from calibrant.planning.settings import checked_changes
from calibrant.planning.target import Target
from calibrant.stats import Statistics
from calibrant.targets import ONNXRUNTIME, as_target
from calibrant.targets.check import broken_rules

_RESCUE_BELOW_DB, _RESCUE_TO_DB, _RESCUE_SHARE = 18.0, 20.0, 1 / 3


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
) -> Result:
    """Quantize a model, and measure the result against it.

    Ranges come from `data`, or from `stats`; a `plan` replays an earlier result. The arguments from `method` to
    `exclude` override the recipe's defaults.

    Args:
        model: An ONNX model (a path, ModelProto or onnx_ir.Model) or a PyTorch module. It is left unchanged.
        data: About a hundred samples: a path, an iterable of batches, or `Data`.
        stats: What `calibrate` gave, its .calib file, or a TensorRT cache, in place of observing the data.
        plan: An earlier result's plan, or its file, to write again without data.
        target: The runtime: "onnxruntime" (the default), "tensorrt", "openvino" or "qnn".
        recipe: A `Recipe` or its file, for settings that differ between layers.
        method: "auto" (the default), a calibrator, or a calibrator's name.
        weights: "int8" (the default), "uint8", "int16", "int4" or "fp8".
        activations: "auto" (the default), "uint8", "int8", "uint16", "int16", "fp8", "dynamic" or "none".
        granularity: Which weights share a scale: "channel", "tensor" or "block".
        block_size: The weights in a block; 64 by default.
        symmetric_weights: Whether weights have a zero point of 0. By default all do but uint8 and int4 ones.
        reduce_range: True for 7-bit weights, False for all 8 bits. The default is nearly as fine, and cannot overflow.
        exclude: Names, globs or kinds of operator to leave in float.
        batch_size: Cut or join the data into batches of this many samples.
        eval_data: Samples to verify on. By default some of `data` is held out.
        min_sqnr: A budget: widen the fewest layers that give every output this many decibels.
        metric: Scores an `onnxruntime.InferenceSession`, higher for better. It goes with `max_drop`.
        max_drop: A budget: how far that score may fall below the float model's.
        verify: Measure accuracy, latency and kernels.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        workers: Batches observed at once. By default one for each core, up to 8.
        executor: A `concurrent.futures.Executor`, a Dask client or a Dask scheduler's address, to observe on.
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
    budget = Budget(min_sqnr, metric, max_drop)
    compute = Compute(workers, executor)
    statistics = None if stats is None else open_statistics(stats)
    replayed = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    if replayed:
        changes_it = settings or exclude or recipe or budget or stats is not None
        if changes_it or as_target(target or replayed.target).name != replayed.target:
            raise CalibrantError(
                "A plan is replayed as it is. Leave out the statistics, recipe, budget and other settings."
            )
    runtime = as_target(target or (replayed.target if replayed else ONNXRUNTIME))
    rules = _rules(recipe, settings, exclude, statistics)
    calibration = None if data is None else Data.of(data, batch_size)
    evaluation = None if eval_data is None else Data.of(eval_data, batch_size)

    if calibration:
        loaded, calibration, module = open_model(model, calibration)
    else:
        loaded, evaluation, module = open_model(model, evaluation)
    prepared = prepare(loaded, providers)
    if statistics is not None:
        check_statistics(statistics, prepared)
    planner = Planner.of(prepared.network, rules, runtime)
    is_run = verify or bool(budget)
    if replayed:
        check_plan(replayed, prepared)
        splitter = Splitter(keep=is_run)
        if calibration and evaluation is None:
            splitter.skim(batches(calibration, prepared.inputs))
        split = splitter.split()
    else:
        hold_out = is_run and evaluation is None and statistics is None
        gathered = gather(prepared, planner, calibration, statistics, compute, keep=is_run, hold_out=hold_out)
        planner, statistics, split = gathered.planner, gathered.stats, gathered.split
    evidence = Evidence(split, evaluation, loaded, statistics, replayed is not None)
    verifier = Verifier(loaded, runtime, providers, module)

    def search(goal: Budget) -> Search:
        if not (split.tuning or evidence.listed()):
            raise CalibrantError(
                "A budget is checked by running the model, which needs samples. Give --data or --eval-data."
            )
        return Search(prepared, planner, verifier, goal, split.tuning, evidence.listed(), spare_ruled=not budget)

    def finish(chosen: Plan, met: bool | None) -> Result:
        quantized = prepared.write(with_all_codes(chosen, prepared.network, runtime), runtime)
        reasons = {layer.name: layer.reason for layer in chosen.layers if layer.mode.has_float_input}
        comparison = evidence.measure(verifier, quantized, reasons) if verify else verifier.unmeasured(quantized)
        if met and min_sqnr is not None and comparison.sqnr_db is not None:
            met = comparison.sqnr_db >= min_sqnr  # the search may have seen only the start of the evaluation data
        return Result(chosen, statistics, comparison, met, quantized.model, loaded.files)

    first = replayed or planner.plan()
    result = finish(*search(budget).run(first)) if budget else finish(first, None)
    if not (budget or replayed) and _needs_rescue(result, rules):
        rescued, met = search(Budget(_RESCUE_TO_DB)).run(first, _RESCUE_SHARE)
        result = finish(rescued, None) if met else result
    for message in _warnings(result, budget, runtime):
        warn(message)
    return result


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
    rules = rule_set(recipe.exclude(*patterns))
    if stats is not None and not stats.fingerprint and rules.defaults.is_auto:
        settings = {"method": "minmax"} | settings  # ranges from elsewhere are taken as they are
    return rules.with_defaults(checked_changes(settings))


def _needs_rescue(result: Result, rules: RuleSet) -> bool:
    """Only where the user left the precision to `auto`."""
    defaults, comparison = rules.defaults, result.comparison
    automatic = (defaults.method, defaults.activations, defaults.weights) == ("auto", "auto", None)
    is_language_model = any(output.float_perplexity for output in comparison.outputs)
    return (
        automatic and not is_language_model and comparison.sqnr_db is not None and comparison.sqnr_db < _RESCUE_BELOW_DB
    )


def _warnings(result: Result, budget: Budget, target: Target) -> Iterator[str]:
    plan = result.plan
    if not (plan.tables or plan.activations or any(layer.grid for layer in plan.layers)):
        reasons = "".join(f" {layer.name}: {layer.reason}." for layer in plan.layers[:3])
        yield "NOTHING WAS QUANTIZED." + (reasons or " No Conv, ConvTranspose, Gemm or MatMul has a float32 weight.")
    if target.saturates and plan.recipe.get("reduce_range") is False:
        yield "With full-range int8 weights this model gives wrong results on x86 CPUs without VNNI."
    if not target.runs_on_onnxruntime:
        yield from broken_rules(describe(with_types(result._model)), target)
    if result.budget_met is False:
        yield f"BUDGET NOT MET: no mix of precisions was found that reaches {budget}. This is the closest."
    yield from result.comparison.warnings
