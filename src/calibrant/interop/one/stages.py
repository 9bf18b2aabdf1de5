"""ONE's flow on Calibrant's stages: plan the weights, observe the model with those, solve, and write the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backends.litert.backend import LITERT
from calibrant.core.calibrators import BatchPercentile, Calibrator, MovingAverage
from calibrant.core.network.graph import Network
from calibrant.core.recipes.rules import Override, RuleSet
from calibrant.core.recipes.settings import Settings
from calibrant.core.stats import Statistics
from calibrant.data import Data
from calibrant.errors import CalibrantError, choose
from calibrant.flow.overwriting import protect_inputs
from calibrant.graph.jobs.backend import backend_of
from calibrant.graph.jobs.collect import Compute, collect
from calibrant.graph.planning.defects import constant_defects
from calibrant.graph.planning.entries import FLOAT_EDGES, EdgeTypes
from calibrant.graph.planning.needs import needs_of
from calibrant.graph.planning.place import place
from calibrant.graph.planning.placement import Defect, Placement
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.solver import Solver
from calibrant.graph.planning.target import Target
from calibrant.interop.one.circle_subject import CircleSubject
from calibrant.interop.one.config import Config, OnePrecision
from calibrant.interop.one.inputs import raw_files, samples
from calibrant.interop.one.modes import OneMode, as_mode
from calibrant.interop.one.onnx_subject import OnnxSubject
from calibrant.interop.one.subjects import Outcome, Subject
from calibrant.support.files import PathLike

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
    input_type: str | Sequence[str] | None = None,
    output_type: str | Sequence[str] | None = None,
) -> dict[str, dict[str, np.ndarray]]:
    """Run one of ONE's seven modes, and give each tensor's fields.

    Args:
        model: The float model: a .circle, .tflite or .onnx file, a ModelProto or an onnx_ir.Model. Tensors are given
            in its own layout.
        stage: fake_quantization, mixed_fake_quantization, record_minmax, parallel_record_minmax, quantization,
            mixed_quantization or weights_only_quantization.
        granularity: "layer" or "channel".
        dtype: "uint8" or "int16"; for weights only, "int8", "int16" or "int4".
        data: Samples, in ONE's HDF5 layout or any other that Calibrant reads. By default random ones, as in ONE.
        config: A qconf.json, which the mixed modes need.
        output: Also write the fields to this file, as ONE's HDF5 dump. If its name ends in .circle, write the
            resulting model instead, which takes a .circle or .tflite `model`.
        data_format: "list" or "dir", for files of raw bytes.
        mode: How the samples' extremes become a range: "percentile" or "moving_average".
        min_percentile: Of the samples' minima.
        max_percentile: Of the samples' maxima.
        moving_avg_batch: The samples in each group of the moving average.
        moving_avg_const: The weight of the newest group.
        num_threads: Samples observed at once: by default 4 for parallel_record_minmax, otherwise 1.
        tf_style_maxpool: MaxPool keeps the grid of its input.
        input_type: What a quantized Circle model takes: "uint8", "int16" or "float32", for all inputs or for each.
            By default `dtype`.
        output_type: Likewise, what it gives.
    """
    chosen = as_mode(stage)
    options = Config(config)
    if chosen.mixed and config is None:
        raise CalibrantError(f"{chosen.name} needs the layers' types. Give --config qconf.json.")
    weights_only = chosen.stage == "wo_quantization"
    usual = OnePrecision("int8", "channel") if weights_only else OnePrecision("uint8", "layer")
    default = OnePrecision.checked(
        dtype or options.dtype or usual.dtype, granularity or options.granularity or usual.granularity, weights_only
    )
    method: Calibrator = BatchPercentile(max_percentile, min_percentile)
    if choose("recording mode", mode, ("percentile", "moving_average")) == "moving_average":
        method = MovingAverage(moving_avg_const, moving_avg_batch)
    asked = _edges(chosen, input_type, output_type)

    subject: Subject = CircleSubject.open(model, output) if backend_of(model) is LITERT else OnnxSubject.open(model)
    network = subject.model.network
    protect_inputs([output], [subject.model.loaded.files, data, raw_files(data, data_format), config])
    target = subject.target
    edges = FLOAT_EDGES if asked is None else subject.edge_types(asked, default.dtype)
    if tf_style_maxpool:
        target = replace(target, keeps_grid=target.keeps_grid | {"MaxPool"})
    flow = _Flow(network, target, edges, method, default, options.by_operator(network, subject.aliases))

    if weights_only:
        outcome = subject.quantized(flow.plan_for_weights_only(), target)
    elif chosen.stage == "fake_quantization":
        outcome = subject.rounded(flow.plan_for_weights(), ranges={})
    else:
        threads = num_threads or (_PARALLEL_THREADS if chosen.name == "parallel_record_minmax" else 1)
        given = samples(data, data_format, subject.model.inputs)
        outcome = _run_with_data(flow, subject, given, threads, only_ranges=chosen.stage == "record_minmax")
    if output is not None:
        outcome.save(output)
    return outcome.dump


def _edges(mode: OneMode, inputs: str | Sequence[str] | None, outputs: str | Sequence[str] | None) -> EdgeTypes | None:
    """None in a stage that leaves all activations in float."""
    if mode.stage == "quantization":
        return EdgeTypes.of(inputs, outputs)
    if inputs is not None or outputs is not None:
        raise CalibrantError(
            f"After {mode.name} a model still takes and gives floats. Leave out --input_type and --output_type, "
            "which are for quantization and mixed_quantization."
        )
    return None


@dataclass(frozen=True)
class _Flow:
    """One run's settings, as placements and plans."""

    network: Network
    target: Target
    edges: EdgeTypes
    method: Calibrator
    default: OnePrecision
    by_operator: Mapping[str, OnePrecision]

    def rules(self, with_activations: bool) -> RuleSet:
        return RuleSet(Settings(method=self.method, **self.default.settings(with_activations)))

    def place(self, with_activations: bool, defects: Mapping[str, Defect] | None = None) -> Placement:
        overrides = {
            name: Override(precision.settings(with_activations), "set by the config")
            for name, precision in self.by_operator.items()
        }
        edges = self.edges if with_activations else FLOAT_EDGES
        return self._checked(place(self.network, self.rules(with_activations), self.target, defects, overrides, edges))

    def solve(self, placement: Placement, stats: Statistics) -> Plan:
        return Solver(self.network, RuleSet(placement.defaults), self.target, stats).solve(placement)

    def plan_for_weights(self) -> Plan:
        """The first step of the full flow."""
        return self.solve(self.place(with_activations=False), Statistics())

    def plan_for_weights_only(self) -> Plan:
        """The mode of that name, which takes no config's layers."""
        rules = self.rules(with_activations=False)
        left_out = Override({"exclude": True}, "ONE leaves it float in this mode")
        overrides = {
            op.name: left_out
            for op in self.network.ops
            if op.kind == "ConvTranspose" or op.attributes.get("code") == "BATCH_MATMUL"
        }
        placement = self._checked(place(self.network, rules, self.target, overrides=overrides))
        return self.solve(placement, Statistics())

    @staticmethod
    def _checked(placement: Placement) -> Placement:
        for name, defect in constant_defects(placement).items():
            raise CalibrantError(f"The constant {name!r} {defect.value}, which ONE refuses too. Replace those values.")
        return placement


def _run_with_data(flow: _Flow, subject: Subject, data: Data, threads: int, only_ranges: bool) -> Outcome:
    weights = flow.plan_for_weights()
    needs = needs_of(flow.place(with_activations=True))
    stats = collect(subject.with_rounded_weights(weights), data, needs, Compute(workers=threads))
    unobserved = [name for name in sorted(needs.tensors) if not stats[name].count]
    for name in unobserved:
        if stats[name].nan_count:
            raise CalibrantError(
                f"The tensor {name!r} holds only NaN, so it has no range. Check the model and the data."
            )

    placement = flow.place(with_activations=True, defects=dict.fromkeys(unobserved, Defect.UNOBSERVED))
    if only_ranges:
        ranges = {
            quantizer.tensor: flow.method.compute_range(stats[quantizer.tensor], quantizer.scheme)
            for quantizer in placement.quantizers
        }
        return subject.rounded(weights, ranges)
    return subject.quantized(flow.solve(placement, stats), flow.target)
