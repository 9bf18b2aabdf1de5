"""Where the error of any Q/DQ model comes from. Tensors are matched with the float model's by name.

A step's accumulated error is the one that the running model has there. Its own error is what remains when all
earlier steps are given the float model's values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from calibrant.data import Batch, Feed
from calibrant.graph.describe import describe
from calibrant.graph.half import widen
from calibrant.graph.load import Source
from calibrant.graph.normalize import flattened, with_types
from calibrant.graph.rescalings import recorded_rescalings
from calibrant.graph.save import staging
from calibrant.graph.segments import even_cuts, split
from calibrant.numerics import Grid
from calibrant.planning.network import Network, Op
from calibrant.planning.plan import Rescaling
from calibrant.progress import track
from calibrant.runtime.chain import Chain
from calibrant.stats import ActivationStats
from calibrant.verify.metrics import Error
from calibrant.verify.quantizers import find_quantizers
from calibrant.verify.weighted import weighted_nodes

_MASK = 9.9e3
_MOST_BYTES = 1 << 30  # of activations; later batches are left out


@dataclass(eq=False)
class Step:
    """A weighted layer, or another operator whose output gets quantized."""

    tensor: str
    node: str
    op: str
    weighted: bool
    reads: list[str]  # the quantized tensors that it reads
    own: Error = field(default_factory=Error)
    accumulated: Error = field(default_factory=Error)


@dataclass(eq=False)
class QuantizedTensor:
    name: str
    grid: Grid
    stats: ActivationStats = field(default_factory=ActivationStats)
    error: Error = field(default_factory=Error)
    clipped: int = 0

    @property
    def holds_masks(self) -> bool:
        return self.stats.inf_count > 0 or self.stats.min_val < -1e30 or self.stats.without_masks() is not self.stats

    def add(self, values: np.ndarray) -> None:
        self.stats.update(values)
        with np.errstate(invalid="ignore", over="ignore"):
            snapped = self.grid.snap(values)
        self.error.add(values, snapped, _MASK if self.holds_masks else np.inf)
        low, high = self.grid.range
        self.clipped += int(
            np.count_nonzero((values < low - self.grid.scale / 2) | (values > high + self.grid.scale / 2))
        )


@dataclass(frozen=True)
class Analysis:
    steps: list[Step]
    tensors: list[QuantizedTensor]
    samples: int


def analyse(reference: Source, quantized: Source, batches: Sequence[Batch]) -> Analysis:
    models = [flattened(source.model) for source in (reference, quantized)]
    for model in models:
        widen(model)
    models = [with_types(model) for model in models]
    original, network = map(describe, models)
    outer = {name for op in network.ops if op.scope == 0 for name in op.outputs} | set(network.inputs)
    found = [q for q in find_quantizers(network) if not q.is_constant and q.tensor in outer]
    tensors = {q.tensor: QuantizedTensor(q.tensor, grid) for q in found if (grid := q.grid)}
    steps = _steps(original, network, tensors, outer)
    with staging() as stage:

        def chain(skeleton: onnx.ModelProto, name: str, fetch: Collection[str]) -> Chain:
            return Chain(split(skeleton, even_cuts(skeleton.graph), fetch), name, stage, level="none")

        # One model at a time is in memory.
        wanted = _float_values(chain(stage.skeleton(models[0]), reference.name, steps), batches, steps, quantized)
        running, taught = chain(stage.skeleton(models[1]), quantized.name, steps), stage.skeleton(models[1])
        for batch, want in track(wanted, "Finding accumulated errors", len(wanted)):
            for name, value in _run(running, batch, {}):
                if name in steps:
                    want[name] = _record(steps[name].accumulated, want[name], value, original, network, name, tensors)
        del running
        own_names = _teach(taught, steps)
        running = chain(taught, quantized.name, {*own_names, *tensors})
        for batch, want in track(wanted, "Finding each layer's own error", len(wanted)):
            for name, value in (*want.items(), *batch.feed.items()):
                if name in tensors:
                    tensors[name].add(value)
            for name, value in _run(running, batch, want):
                if step := own_names.get(name):
                    _record(step.own, want[step.tensor], value, original, network, step.tensor, tensors)
                elif name in tensors:
                    tensors[name].add(value)
    measured = [step for step in steps.values() if step.accumulated.signal]
    samples = sum(batch.record.samples for batch, _ in wanted)
    return Analysis(measured, [tensor for tensor in tensors.values() if tensor.stats.count], samples)


def _float_values(
    chain: Chain, batches: Sequence[Batch], names: Collection[str], quantized: Source
) -> list[tuple[Batch, Feed]]:
    """In the scale that the quantized model has them in."""
    rescalings, found, room = recorded_rescalings(quantized.model), [], _MOST_BYTES
    for batch in batches:
        values = {
            name: _rescaled(value, rescalings.get(name)) for name, value in _run(chain, batch, {}) if name in names
        }
        found.append((batch, values))
        size = sum(value.nbytes for value in values.values())
        if (room := room - size) < size:
            break
    return found


def _steps(original: Network, network: Network, tensors: Collection[str], outer: set[str]) -> dict[str, Step]:
    """By tensor, in the order of the model."""
    known = {name for op in original.ops if op.scope == 0 for name in op.outputs} & original.floats & outer
    layers = {}
    for node in weighted_nodes(network):
        tensor, reader = node.op.outputs[0], network.only_reader(node.op.outputs[0])
        while reader and (tensor not in known or (node.kind == "MatMul" and _adds_bias(network, reader))):
            tensor = reader.outputs[0]  # past its bias, or to the name that the float model knows
            reader = network.only_reader(tensor)
        layers[tensor] = node.op
    steps = {}
    for op in network.ops:
        for tensor in known.intersection(op.outputs) & {*layers, *tensors}:
            maker = layers.get(tensor, op)
            readers = (network.producer.get(name) for name in maker.inputs)
            codes = (network.producer.get(dq.inputs[0]) for dq in readers if dq and dq.kind == "DequantizeLinear")
            reads = [q.inputs[0] for q in codes if q and q.inputs[0] in tensors]
            steps[tensor] = Step(tensor, maker.name, maker.kind.rpartition(".")[2], tensor in layers, reads)
    return steps


def _adds_bias(network: Network, op: Op) -> bool:
    makers = [network.producer.get(name) for name in op.inputs]
    stored = [maker.inputs[0] for maker in makers if maker and maker.kind == "DequantizeLinear"]
    return op.kind in ("Add", "Sum") and any(name in network.constants for name in (*op.inputs, *stored))


def _teach(model: onnx.ModelProto, steps: dict[str, Step]) -> dict[str, Step]:
    """Turn each step's tensor into an input, and return the steps by the new names of what they compute."""
    for node in model.graph.node:
        node.output[:] = [f"{name}^own" if name in steps else name for name in node.output]
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in steps)
    return {f"{name}^own": step for name, step in steps.items()}


def _run(chain: Chain, batch: Batch, given: Feed) -> Iterator[tuple[str, np.ndarray]]:
    return (item for fetched in chain.run(batch.feed | given, batch.record.origin) for item in fetched.items())


def _rescaled(values: np.ndarray, rescaling: Rescaling | None) -> np.ndarray:
    if rescaling is None:
        return values
    moved = np.moveaxis(values, rescaling.axis, -1)
    return np.ascontiguousarray(
        np.moveaxis((moved - (0 if rescaling.shift is None else rescaling.shift)) * rescaling.gain, -1, rescaling.axis)
    )


def _record(
    error: Error,
    want: np.ndarray,
    got: np.ndarray,
    original: Network,
    network: Network,
    name: str,
    tensors: dict[str, QuantizedTensor],
) -> np.ndarray:
    """Returns the values to go on with: the model's own, where the name means another tensor in the float model."""
    if want.shape != got.shape:
        return got
    if (
        name in tensors
        and original.producer[name].kind in ("Relu", "Clip")
        and original.producer[name].kind != network.producer[name].kind
    ):
        got = np.clip(got, *tensors[name].grid.range)  # some tools leave that to the quantizer
    error.add(want, got, _MASK if want.size and want.min() <= -_MASK else np.inf)
    return want
