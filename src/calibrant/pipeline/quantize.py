"""`quantize`: a float model and samples in, a verified quantized model out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from calibrant.calibrators import Calibrator
from calibrant.data import Data, batches
from calibrant.errors import CalibrantError, warn
from calibrant.files import PathLike
from calibrant.graph.describe import describe
from calibrant.graph.normalize import with_types
from calibrant.graph.prepare import prepare
from calibrant.pipeline.budget import Budget, Search
from calibrant.pipeline.collect import Compute
from calibrant.pipeline.evidence import Evidence
from calibrant.pipeline.opening import check_statistics, open_model, open_statistics
from calibrant.pipeline.planner import Planner
from calibrant.pipeline.result import Result
from calibrant.pipeline.samples import Samples
from calibrant.planning.plan import Plan
from calibrant.planning.recipe import Recipe
from calibrant.planning.targets import ONNXRUNTIME, as_target
from calibrant.runtime.session import Providers
from calibrant.stats import Statistics
from calibrant.verify.measure import Verifier
from calibrant.verify.rules import broken_rules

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
    """Quantize an ONNX model (a path, ModelProto or onnx_ir.Model) or a PyTorch module, which is left unchanged.

    Ranges come from `data`, or from `stats` that `calibrate` gave; a `plan` replays an earlier result. The options
    from `method` to `exclude` override the recipe's defaults. `min_sqnr`, or `metric` (a score of an InferenceSession,
    higher for better) with `max_drop`, sets a budget that sensitive layers are widened to meet.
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
    budget, compute = Budget(min_sqnr, metric, max_drop), Compute(providers, workers, executor)
    statistics = None if stats is None else open_statistics(stats)
    replayed = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    if replayed and (
        settings or exclude or recipe or budget or stats is not None or target not in (None, replayed.target)
    ):
        raise CalibrantError(
            "A plan is replayed as it is. Leave out the statistics, recipe, budget and other settings."
        )
    runtime = as_target(replayed.target if replayed else target or ONNXRUNTIME)
    wishes = _recipe(recipe, settings, exclude, statistics)
    calibration, evaluation = (None if part is None else Data.of(part, batch_size) for part in (data, eval_data))

    source, opened, module = open_model(model, calibration or evaluation)
    calibration, evaluation = (opened, evaluation) if calibration else (None, opened)
    prepared = prepare(source)
    if statistics is not None:
        check_statistics(statistics, prepared)
    planner = Planner(prepared, wishes, runtime, compute)
    checked = verify or bool(budget)
    samples = Samples(keep=checked, hold_out=checked and evaluation is None and statistics is None)
    if replayed is None:
        planner.gather(calibration, statistics, samples)
    elif calibration and evaluation is None:
        samples.set_aside(batches(calibration, source.specs))
    evidence = Evidence(samples, evaluation, source, planner.stats, replayed is not None)
    verifier = Verifier(source, runtime, providers, module)

    def search(goal: Budget) -> Search:
        if not (samples.calibration or evidence.listed()):
            raise CalibrantError(
                "A budget is checked by running the model, which needs samples. Give --data or --eval-data."
            )
        return Search(planner, verifier, goal, samples.calibration, evidence.listed())

    def finish(chosen: Plan, met: bool | None) -> Result:
        quantized = planner.emit(chosen)
        verifier.reasons = {layer.name: layer.reason for layer in chosen.layers if layer.mode in ("float", "weights")}
        comparison = evidence.measure(verifier, quantized) if verify else verifier.unmeasured(quantized)
        if met and min_sqnr is not None and comparison.sqnr_db is not None:
            met = comparison.sqnr_db >= min_sqnr  # the search may have seen only the start of the evaluation data
        return Result(chosen, planner.stats, comparison, met, quantized.model, source.files)

    first = replayed or planner.plan()
    result = finish(*search(budget).run(first)) if budget else finish(first, None)
    if not (budget or replayed) and _needs_rescue(result, wishes):
        rescued, met = search(Budget(_RESCUE_TO_DB)).run(first, _RESCUE_SHARE)
        result = finish(rescued, None) if met else result
    for message in _warnings(result, budget):
        warn(message)
    return result


def _recipe(
    recipe: Recipe | PathLike | None, settings: dict[str, Any], exclude: str | Iterable[str], stats: Statistics | None
) -> Recipe:
    wishes = Recipe.load(recipe) if isinstance(recipe, str | os.PathLike) else recipe or Recipe()
    if not isinstance(wishes, Recipe):
        raise CalibrantError(f"recipe must be a Recipe or the path of one, not {type(wishes).__name__}.")
    if stats is not None and not stats.fingerprint and wishes._defaults.method == "auto":
        settings = {"method": "minmax"} | settings  # ranges from elsewhere are taken as they are
    return wishes._with(settings).exclude(*([exclude] if isinstance(exclude, str) else exclude))


def _needs_rescue(result: Result, recipe: Recipe) -> bool:
    """Only where the user left the precision to `auto`."""
    defaults, comparison = recipe._defaults, result.comparison
    automatic = (defaults.method, defaults.activations, defaults.weights) == ("auto", "auto", None)
    is_language_model = any(output.float_perplexity for output in comparison.outputs)
    return (
        automatic and not is_language_model and comparison.sqnr_db is not None and comparison.sqnr_db < _RESCUE_BELOW_DB
    )


def _warnings(result: Result, budget: Budget) -> Iterator[str]:
    plan, target = result.plan, as_target(result.plan.target)
    if not (plan.tables or plan.activations or any(layer.grid for layer in plan.layers)):
        reasons = "".join(f" {layer.name}: {layer.reason}." for layer in plan.layers[:3])
        yield "NOTHING WAS QUANTIZED." + (reasons or " No Conv, ConvTranspose, Gemm or MatMul has a float32 weight.")
    if target.saturates and plan.recipe.get("reduce_range") is False:
        yield "With full-range int8 weights this model gives wrong results on x86 CPUs without VNNI."
    if target is not ONNXRUNTIME:
        yield from broken_rules(describe(with_types(result._model)), target)
    if result.budget_met is False:
        yield f"BUDGET NOT MET: no mix of precisions was found that reaches {budget}. This is the closest."
    yield from result.comparison.warnings
