"""`OnnxModel`: a prepared ONNX model, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from calibrant.backends.onnx.adapt import adapt_float_model
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.folded import float_results
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.observe import OnnxObserver, Probe, Setup, probes_of_folded, traced_skeleton
from calibrant.backends.onnx.passes.shapes import set_input_shapes
from calibrant.backends.onnx.runtime_types import add_runtime_types
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.sections import cut_into_sections
from calibrant.backends.onnx.session import Providers, release_pool
from calibrant.backends.onnx.write.model import write_plan
from calibrant.core.network.adaptation import Adaptation
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.data import Batch, InputSpec
from calibrant.flow.walk import Section
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """A model that is ready to be quantized. `backends.model.Model` describes its methods.

    Args:
        loaded: The model as the user gave it.
        ir_model: Its prepared form.
        network: Describes `ir_model`.
        providers: The execution providers to run it on.
        unfolded: The model before anything was folded, if the tensors that it has besides can be observed.
    """

    loaded: LoadedModel
    ir_model: ir.Model
    network: Network
    providers: Providers = None
    unfolded: ir.Model | None = None

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def inputs(self) -> Sequence[InputSpec]:
        return self.loaded.specs

    @cached_property
    def folded_away(self) -> frozenset[str]:
        """The float tensors of the given model that are no activations of `network`. They can still be observed."""
        if self.unfolded is None:
            return frozenset()
        return float_results(self.loaded.model, self.unfolded) - self.network.floats

    def adapted(self, adaptation: Adaptation) -> OnnxModel:
        model = adapt_float_model(self.ir_model.clone(), adaptation)
        network = replace(describe(model, self.network.fingerprint), adaptation=adaptation)
        given = self.loaded.model.clone()
        set_input_shapes(given, adaptation.input_shapes)
        return replace(self, loaded=replace(self.loaded, model=given), ir_model=model, network=network)

    @contextmanager
    def observer(self, needs: Needs) -> Iterator[OnnxObserver]:
        model = self.ir_model.clone()
        add_runtime_types(model)
        with staging() as stage:
            traced = traced_skeleton(model, stage)
            probes = [Probe.of(model, self.network, needs.tensors - self.folded_away, stage)] if needs.tensors else []
            if self.unfolded is not None:
                probes += probes_of_folded(self.unfolded, needs.tensors & self.folded_away, stage)
            yield OnnxObserver(Setup(self.name, probes, needs.views, traced, self.providers), stage)
        release_pool()

    def sections(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Section]:
        return cut_into_sections(self.ir_model, layers, self.name, self.providers)

    def write(self, plan: Plan, target: Target) -> LoadedModel:
        return LoadedModel(write_plan(self.ir_model, self.network, plan, target), "the quantized model")
