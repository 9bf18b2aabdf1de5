"""Where the error of any Q/DQ model comes from. Tensors are matched with the float model's by name.

A step's accumulated error is the one that the running model has there. Its own error is what remains when all
earlier steps are given the float model's values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx

from calibrant.backends.onnx.chain import Chain
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.half import widen
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.normalize import flattened, with_types
from calibrant.backends.onnx.rescalings import recorded_rescalings
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.segments import even_cuts, split
from calibrant.backends.onnx.session import release_pool
from calibrant.data import Batch, Feed
from calibrant.measure.analysis import MASK, Analysis, QuantizedTensor, Step
from calibrant.measure.metrics import Error
from calibrant.network.graph import Network, Op
from calibrant.network.qdq import find_qdq_tensors
from calibrant.network.weighted import weighted_nodes
from calibrant.planning.entries import Rescaling
from calibrant.progress import track

_MOST_BYTES = 1 << 30  # of activations; later batches are left out


def analyse(reference: LoadedModel, quantized: LoadedModel, batches: Sequence[Batch]) -> Analysis:
    models = [flattened(source.model) for source in (reference, quantized)]
    for model in models:
        widen(model)
    models = [with_types(model) for model in models]
    original, network = map(describe, models)
    outer = {name for op in network.ops if op.scope == 0 for name in op.outputs} | set(network.inputs)
    found = [q for q in find_qdq_tensors(network) if not q.is_constant and q.tensor in outer]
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
    del running
    release_pool()
    measured = [step for step in steps.values() if step.accumulated.signal]
    samples = sum(batch.record.samples for batch, _ in wanted)
    return Analysis(measured, [tensor for tensor in tensors.values() if tensor.stats.count], samples)


def _float_values(
    chain: Chain, batches: Sequence[Batch], names: Collection[str], quantized: LoadedModel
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
        tensor, reader = node.op.outputs[0], network.only_consumer(node.op.outputs[0])
        while reader and (tensor not in known or (node.kind == "MatMul" and _adds_bias(network, reader))):
            tensor = reader.outputs[0]  # past its bias, or to the name that the float model knows
            reader = network.only_consumer(tensor)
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
    return np.ascontiguousarray(rescaling.transform.apply(values, rescaling.axis))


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
    error.add(want, got, MASK if want.size and want.min() <= -MASK else np.inf)
    return want
