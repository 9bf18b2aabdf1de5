"""ONE's flow on Calibrant's stages: plan the weights, observe the model with those, solve, and dump the plan."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.calibrators import BatchPercentile, Calibrator, MovingAverage
from calibrant.errors import CalibrantError, choose
from calibrant.files import PathLike, refuse_overwrite
from calibrant.graph.edit import Editor, set_input
from calibrant.graph.load import load
from calibrant.graph.prepare import Prepared, prepare
from calibrant.interop.one.config import Config, Precision
from calibrant.interop.one.dump import Dump
from calibrant.interop.one.inputs import samples
from calibrant.interop.one.modes import ONE, as_mode
from calibrant.pipeline.collect import Compute, collect
from calibrant.planning.needs import unusable_constants
from calibrant.planning.place import place
from calibrant.planning.placement import Placement, Quantizer
from calibrant.planning.plan import Plan
from calibrant.planning.recipe import Recipe, Rule
from calibrant.planning.schemes import activation_scheme
from calibrant.planning.solve import solve
from calibrant.stats import Statistics

_PARALLEL_THREADS = 4


def run(
    model: Any,
    stage: str,
    *,
    granularity: str | None = None,
    dtype: str | None = None,
    data: Any = None,
    config: PathLike | None = None,
    output: PathLike | None = None,
    data_format: str | None = None,
    mode: str = "percentile",
    min_percentile: float = 1.0,
    max_percentile: float = 99.0,
    moving_avg_batch: int = 16,
    moving_avg_const: float = 0.1,
    num_threads: int | None = None,
    tf_style_maxpool: bool = False,
) -> dict[str, dict[str, np.ndarray]]:
    """Run one of the seven modes. Returns each tensor's fields, and writes them to `output` as ONE's HDF5 dump."""
    chosen, options = as_mode(stage), Config(config)
    if chosen.mixed and config is None:
        raise CalibrantError(f"{chosen.name} needs the layers' types. Give --config qconf.json.")
    weights_only = chosen.stage == "wo_quantization"
    usual = Precision("int8", "channel") if weights_only else Precision("uint8", "layer")
    dtype, granularity = dtype or options.dtype or usual.dtype, granularity or options.granularity or usual.granularity
    default = Precision.checked(dtype, granularity, weights_only)
    method: Calibrator = BatchPercentile(max_percentile, min_percentile)
    if choose("recording mode", mode, ("percentile", "moving_average")) == "moving_average":
        method = MovingAverage(moving_avg_const, moving_avg_batch)
    prepared = prepare(load(model))
    network, layers = prepared.network, options.by_operator(prepared.network)
    if output is not None:
        refuse_overwrite(output, [*prepared.source.files, *(path for path in (data, config) if isinstance(path, str))])
    target = replace(ONE, keeps_grid=ONE.keeps_grid | {"MaxPool"}) if tf_style_maxpool else ONE

    def placed(with_activations: bool, unusable: dict[str, str] | None = None) -> tuple[Placement, Recipe]:
        recipe = Recipe(method=method, **default.settings(with_activations))
        moved = {op: Rule(op, None, tuple(own.settings(with_activations).items())) for op, own in layers.items()}
        if weights_only:
            moved = {
                op.name: Rule(op.name, None, (("exclude", True),)) for op in network.ops if op.kind == "ConvTranspose"
            }
        placement = place(network, recipe, target, unusable, moved)
        for name, problem in unusable_constants(network, placement).items():
            raise CalibrantError(f"The constant {name!r} {problem}, which ONE refuses too. Replace those values.")
        return placement, recipe

    kernels, recipe = placed(with_activations=False)
    weights = solve(kernels, recipe, Statistics())
    dump = Dump(network)
    if chosen.stage in ("wo_quantization", "fake_quantization"):
        dump.add_kernels(kernels, weights, snapped=not weights_only)
    else:
        threads = num_threads or (_PARALLEL_THREADS if chosen.name.startswith("parallel") else 1)
        tensors = {quantizer.tensor for quantizer in placed(with_activations=True)[0].quantizers.values()}
        given = samples(data, data_format, prepared.source.specs)
        stats = collect(_with_snapped_kernels(prepared, kernels, weights), given, tensors, (), Compute(workers=threads))
        for name in (name for name in tensors if stats[name].nan_count and not stats[name].count):
            raise CalibrantError(
                f"The tensor {name!r} holds only NaN, so it has no range. Check the model and the data."
            )
        placement, recipe = placed(True, {name: "was never observed" for name in tensors if not stats[name].count})
        if chosen.stage == "record_minmax":
            dump.add_kernels(kernels, weights, snapped=True)
            dump.add_ranges(placement, stats, method)
        else:
            _convert_outputs(placement)
            dump.add_quantized(placement, solve(placement, recipe, stats))
    if output is not None:
        dump.save(output)
    return dump.tensors


def _with_snapped_kernels(prepared: Prepared, placement: Placement, plan: Plan) -> Prepared:
    editor = Editor(prepared.model.clone())
    for entry in plan.layers:
        if entry.grid and entry.codes is not None:
            layer = placement.layers[entry.name].layer
            snapped = np.ascontiguousarray(layer.stored(entry.grid.dequantize(entry.codes)))
            set_input(editor.nodes[layer.name], layer.weight_index, editor.constant(layer.weight_name, snapped))
    editor.finish()
    return replace(prepared, model=editor.model)


def _convert_outputs(placement: Placement) -> None:
    """An output of another type is brought back to the default."""
    scheme = activation_scheme(placement.defaults, placement.target)
    assert scheme
    for name in placement.network.outputs:
        if placement.on(name):
            placement.quantizers.setdefault((name, scheme.dtype), Quantizer(name, scheme, placement.defaults, [], name))
