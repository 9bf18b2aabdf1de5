"""A .circle or .tflite model under ONE's rules. What comes of it is a Circle model, and that model's dump."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant.backends.litert.backend import LITERT
from calibrant.backends.litert.circle.conventions import name_in_file, to_file
from calibrant.backends.litert.circle.products import as_one_writes_it, with_ranges, with_rounded_weights
from calibrant.backends.litert.circle.simulation import holds_codes
from calibrant.backends.litert.fusing import fused
from calibrant.backends.litert.graph import DTYPES, FLOAT, Graph, Tensor
from calibrant.backends.litert.model import LiteRtModel
from calibrant.backends.litert.schema import CIRCLE
from calibrant.backends.litert.stored import StoredModel
from calibrant.backends.litert.write.model import write_plan
from calibrant.errors import CalibrantError, choose, some_names, warn
from calibrant.graph.planning.entries import EdgeTypes
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.circle import ONE_FOR_FILES
from calibrant.graph.targets.strategies.circle import EDGE_TYPES
from calibrant.interop.one.dump import Dump, Fields, named_apart, save_dump
from calibrant.interop.one.subjects import Ranges
from calibrant.support.files import PathLike, suffix_of


@dataclass(frozen=True, eq=False)
class CircleSubject:
    """`subjects.Subject` describes its methods."""

    model: LiteRtModel

    @classmethod
    def open(cls, model: PathLike, output: PathLike | None) -> CircleSubject:
        if suffix_of(output) in (".tflite", ".onnx"):
            raise CalibrantError(f"ONE's rules give a Circle model or a dump. End {output} in .circle or .h5.")
        stored = LITERT.load(model)
        if quantized := [tensor.name for tensor in stored.graph.tensors.values() if holds_codes(tensor)]:
            raise CalibrantError(
                f"{stored.name} is quantized already, as {quantized[0]!r} shows. Give the float model."
            )
        return cls(LiteRtModel.of(stored))

    @property
    def aliases(self) -> Mapping[str, str]:
        return {name_in_file(self.model.graph.tensors[name]): name for name in self.model.network.outputs}

    @property
    def target(self) -> Target:
        return ONE_FOR_FILES

    def edge_types(self, asked: EdgeTypes, dtype: str) -> EdgeTypes:
        network = self.model.network
        return EdgeTypes(
            self._edge_types(network.inputs, asked.inputs, dtype, "input"),
            self._edge_types(network.outputs, asked.outputs, dtype, "output"),
        )

    def with_rounded_weights(self, plan: Plan) -> LiteRtModel:
        return replace(self.model, graph=with_rounded_weights(self.model.graph, self.model.network, plan))

    def rounded(self, plan: Plan, ranges: Ranges) -> _CircleModel:
        return self._outcome(fused(with_ranges(self.with_rounded_weights(plan).graph, ranges)))

    def quantized(self, plan: Plan, target: Target) -> _CircleModel:
        in_float = [layer.name for layer in plan.layers if layer.mode.has_float_input]
        if plan.activations and in_float:
            warn(f"These operators stay in float, between conversions: {some_names(in_float)}.")
        return self._outcome(write_plan(self.model.graph, self.model.network, plan, target))

    def _outcome(self, written: Graph) -> _CircleModel:
        return _CircleModel(as_one_writes_it(written, self.model.graph), self.model.loaded.attached)

    def _edge_types(self, names: Sequence[str], given: Sequence[str], default: str, side: str) -> tuple[str, ...]:
        """One for each. In a list, ONE has a tensor that is not float32 under its own type, which it keeps."""
        own_types = [self.model.graph.tensors[name].type for name in names]
        if not given:
            return tuple(default if own == FLOAT else FLOAT for own in own_types)
        if len(given) != len(names):
            return tuple(choose(f"{side} type", dtype, EDGE_TYPES) for dtype in given)
        chosen = []
        for name, own, dtype in zip(names, own_types, given, strict=True):
            if own != FLOAT and dtype.lower() != own:
                raise CalibrantError(f"The {side} {name!r} is {own}, and stays so. Give that as its type.")
            chosen.append(choose(f"{side} type", dtype, EDGE_TYPES) if own == FLOAT else FLOAT)
        return tuple(chosen)


@dataclass(frozen=True, eq=False)
class _CircleModel:
    graph: Graph
    attached: Mapping[str, bytes]

    @cached_property
    def dump(self) -> Dump:
        graph = to_file(replace(self.graph, metadata={}))
        return named_apart([(name_in_file(tensor), _dumped_fields(tensor)) for tensor in graph.tensors.values()])

    def save(self, path: PathLike) -> None:
        if suffix_of(path) == CIRCLE.suffix:
            LITERT.save(StoredModel.of(self.graph, CIRCLE, str(path), self.attached), path)
        else:
            save_dump(self.dump, path)


def _dumped_fields(tensor: Tensor) -> Fields:
    fields = {}
    if tensor.is_dense:
        values = tensor.values()
        fields["weights"] = np.array(values, DTYPES.get(tensor.type, np.int8))  # HDF5 has no type of four bits
    if quantization := tensor.quantization:
        fields |= {name: bound for name in ("min", "max") if (bound := quantization.fields.get(name)) is not None}
        if quantization.scale.size:
            fields["scale"] = quantization.scale
            fields["zero_point"] = quantization.zero_point
            fields["quantized_dimension"] = np.array(quantization.axis, np.int32)
    return fields
