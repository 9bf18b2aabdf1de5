"""`TorchModel`: a PyTorch module, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from torch import nn

from calibrant.backends.model import BatchObserver
from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.copying import copy_of
from calibrant.backends.torch.describe import describe, layer_name
from calibrant.backends.torch.evaluation import evaluating, turn_off_fused_path
from calibrant.backends.torch.int8_linear import Int8Linear, replacement_for
from calibrant.backends.torch.layers import python_parts
from calibrant.backends.torch.observe import observing
from calibrant.backends.torch.sections import cut_into_sections, record_module
from calibrant.backends.torch.tape import Tape
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.data import Batch, InputSpec
from calibrant.flow.walk import Section
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target


@dataclass(frozen=True, eq=False)
class TorchModel:
    module: nn.Module
    layers: Mapping[str, nn.Module]  # by their names in the network
    network: Network
    caller: Caller | None  # a module can be planned and written from statistics, without ever being called

    @classmethod
    def of(
        cls, module: nn.Module, layers: Mapping[str, nn.Module], caller: Caller | None = None, fingerprint: str = ""
    ) -> TorchModel:
        """`layers` has the linear layers to describe, by their names in the module."""
        renamed = {layer_name(name): layer for name, layer in layers.items()}
        return cls(module, renamed, describe(layers, fingerprint), caller)

    def with_input_shapes(self, tape: Tape) -> TorchModel:
        """The same model, whose network knows the sizes that one batch gave the layers' inputs."""
        input_of = {op.name: op.inputs[0] for op in self.network.ops}
        shapes = {input_of[call.layer]: (None, *call.input.shape[1:]) for call in tape.calls()}
        return replace(self, network=replace(self.network, shapes=shapes))

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def inputs(self) -> Sequence[InputSpec]:
        assert self.caller
        return self.caller.specs

    def observer(self, needs: Needs) -> AbstractContextManager[BatchObserver]:
        assert self.caller
        return observing(self.caller, needs)

    def sections(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Section]:
        assert self.caller
        modules = {layer.name: self.layers[layer.name] for layer in layers}
        return cut_into_sections(record_module(self.caller, modules, batches), modules, layers)

    def write(self, plan: Plan, target: Target) -> nn.Module:
        """A copy with an `Int8Linear` for each layer whose input the plan quantizes."""
        inputs = {consumer: activation for activation in plan.activations for consumer in activation.consumers or ()}
        replacements: dict[nn.Module, nn.Module] = {}
        with evaluating(self.module):  # in training, reading a computed weight may change it
            for entry in plan.layers:
                if entry.name in inputs:
                    layer = self.layers[entry.name]
                    replacements[layer] = replacement_for(layer, entry, inputs[entry.name])
        copied = copy_of(self.module, replacements)
        for _, part in python_parts(copied):
            if any(isinstance(inner, Int8Linear) for inner in part.modules()):
                turn_off_fused_path(part)
        return copied
