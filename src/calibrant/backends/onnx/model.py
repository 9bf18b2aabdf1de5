"""`OnnxModel`: a prepared ONNX model, behind the interface that the pipeline uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.backends.model import Block, Observer
from calibrant.backends.onnx.blocks import cut_into_blocks
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.observe import observing
from calibrant.backends.onnx.session import Providers
from calibrant.backends.onnx.write.model import write_plan
from calibrant.data import Batch, InputSpec
from calibrant.network.graph import Network
from calibrant.network.layers import Layer
from calibrant.planning.needs import Needs
from calibrant.planning.plan import Plan
from calibrant.planning.target import Target


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """`loaded` is the model as the user gave it; `ir_model` is its prepared form, which `network` describes."""

    loaded: LoadedModel
    ir_model: ir.Model
    network: Network
    providers: Providers = None

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def inputs(self) -> Sequence[InputSpec]:
        return self.loaded.specs

    @contextmanager
    def observer(self, needs: Needs) -> Iterator[Observer]:
        with observing(self.ir_model, self.network, self.name, needs, self.providers) as observer:
            yield observer

    def blocks(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Block]:
        return cut_into_blocks(self.ir_model, layers, self.name, self.providers)

    def write(self, plan: Plan, target: Target) -> LoadedModel:
        return LoadedModel(write_plan(self.ir_model, self.network, plan, target), "the quantized model")
