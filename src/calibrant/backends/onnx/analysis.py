"""Where the error of any Q/DQ model comes from. Tensors are matched with the float model's by name.

A step's accumulated error is the one that the running model has there. Its own error is what remains when all
earlier steps are given the float model's values. So there are three passes, with one model in memory at a time:
the float model, the quantized one, and the quantized one with its steps cut apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.chain import Chain, stage_segments
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.edit import Editor
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.normalize import flattened, with_types
from calibrant.backends.onnx.passes.half import widen
from calibrant.backends.onnx.rescalings import recorded_rescalings
from calibrant.backends.onnx.runtime_types import add_runtime_types
from calibrant.backends.onnx.save import WeightFolder, staging
from calibrant.backends.onnx.segments import split
from calibrant.backends.onnx.session import release_pool
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.qdq import find_qdq_tensors
from calibrant.core.network.weighted import weighted_nodes
from calibrant.data import Batch, Feed
from calibrant.evaluate.analysis import MASK, Analysis, QuantizedTensor, Step
from calibrant.evaluate.metrics import Error
from calibrant.graph.planning.entries import Rescaling
from calibrant.support.progress import track

_MOST_BYTES = 1 << 30  # of the float model's activations; later batches are left out

_Expected = list[tuple[Batch, Feed]]  # each batch, with the float model's value at every step


def analyse(reference: LoadedModel, quantized: LoadedModel, batches: Sequence[Batch]) -> Analysis:
    """The errors of each step of `quantized` against `reference`, on as many of the batches as fit in memory."""
    float_model = _comparable(reference)
    quantized_model = _comparable(quantized)
    pair = _Pair.of(describe(float_model), describe(quantized_model))
    rescalings = recorded_rescalings(quantized.model)
    with staging() as stage:
        expected = _float_values(_chain(float_model, reference.name, pair.steps, stage), batches, pair, rescalings)
        _add_accumulated_errors(_chain(quantized_model, quantized.name, pair.steps, stage), expected, pair)
        steps_by_result = _cut_apart(quantized_model, pair.steps)
        fetch = {*steps_by_result, *pair.tensors}
        _add_own_errors(_chain(quantized_model, quantized.name, fetch, stage), expected, pair, steps_by_result)
    release_pool()
    return Analysis(
        [step for step in pair.steps.values() if step.accumulated.signal],
        [tensor for tensor in pair.tensors.values() if tensor.stats.count],
        sum(batch.record.samples for batch, _ in expected),
    )


@dataclass(frozen=True)
class _Pair:
    """Both networks, with the quantized one's steps and quantized activations by tensor name."""

    original: Network
    quantized: Network
    steps: Mapping[str, Step]
    tensors: Mapping[str, QuantizedTensor]

    @classmethod
    def of(cls, original: Network, quantized: Network) -> _Pair:
        fetchable = _main_graph_results(quantized) | set(quantized.inputs)
        tensors = {
            found.tensor: QuantizedTensor(found.tensor, found.grid)
            for found in find_qdq_tensors(quantized)
            if found.grid and not found.is_constant and found.tensor in fetchable
        }
        shared = _main_graph_results(original) & original.floats & fetchable
        return cls(original, quantized, _find_steps(quantized, tensors, shared), tensors)

    def add_error(self, error: Error, name: str, want: np.ndarray, got: np.ndarray) -> None:
        if name in self.tensors and self._clips_by_quantizing(name):
            got = np.clip(got, *self.tensors[name].grid.range)
        has_masks = want.size > 0 and want.min() <= -MASK
        error.add(want, got, MASK if has_masks else np.inf)

    def _clips_by_quantizing(self, name: str) -> bool:
        """Some tools drop a Relu or Clip whose work the quantizer after it does anyway."""
        kind = self.original.producer[name].kind
        return kind in ("Relu", "Clip") and kind != self.quantized.producer[name].kind


def _comparable(loaded: LoadedModel) -> ir.Model:
    model = flattened(loaded.model)
    widen(model)
    model = with_types(model)
    add_runtime_types(model)
    return model


def _chain(model: ir.Model, name: str, fetch: Collection[str], stage: WeightFolder) -> Chain:
    return Chain(stage_segments(split(model, fetch), stage), name, stage, level="none")


def _run(chain: Chain, batch: Batch, given: Feed) -> Iterator[tuple[str, np.ndarray]]:
    for fetched in chain.run(batch.feed | given, batch.record.origin):
        yield from fetched.items()


def _float_values(
    chain: Chain, batches: Sequence[Batch], pair: _Pair, rescalings: Mapping[str, Rescaling]
) -> _Expected:
    """The values are brought to the scale that the quantized model has them in."""
    expected = []
    room = _MOST_BYTES
    for batch in batches:
        values = {name: value for name, value in _run(chain, batch, {}) if name in pair.steps}
        for name in values.keys() & rescalings.keys():
            rescaling = rescalings[name]
            values[name] = np.ascontiguousarray(rescaling.transform.apply(values[name], rescaling.axis))
        expected.append((batch, values))
        size = sum(value.nbytes for value in values.values())
        room -= size
        if room < size:
            break
    return expected


def _add_accumulated_errors(chain: Chain, expected: _Expected, pair: _Pair) -> None:
    for batch, want in track(expected, "Finding accumulated errors", len(expected)):
        for name, got in _run(chain, batch, {}):
            if name not in pair.steps:
                continue
            if want[name].shape == got.shape:
                pair.add_error(pair.steps[name].accumulated, name, want[name], got)
            else:  # the name means another tensor in the float model, so the next pass goes on with this one
                want[name] = got


def _add_own_errors(chain: Chain, expected: _Expected, pair: _Pair, steps_by_result: Mapping[str, Step]) -> None:
    for batch, want in track(expected, "Finding each layer's own error", len(expected)):
        for name, value in (*want.items(), *batch.feed.items()):
            if name in pair.tensors:
                pair.tensors[name].add(value)
        for name, got in _run(chain, batch, want):
            step = steps_by_result.get(name)
            if step and want[step.tensor].shape == got.shape:
                pair.add_error(step.own, step.tensor, want[step.tensor], got)
            elif name in pair.tensors:
                pair.tensors[name].add(got)


def _cut_apart(model: ir.Model, steps: Mapping[str, Step]) -> dict[str, Step]:
    """Turn each step's tensor into an input, and return the steps by the new names of what they compute."""
    editor = Editor(model)
    steps_by_result = {}
    for name, step in steps.items():
        result = editor.values[name]
        result.name = editor.fresh(f"{name}^own")
        given = ir.val(name, ir.DataType.FLOAT)
        model.graph.inputs.append(given)
        for consumer, index in result.uses():
            consumer.replace_input_with(index, given)
        steps_by_result[result.name] = step
    return steps_by_result


def _main_graph_results(network: Network) -> set[str]:
    return {name for op in network.ops if op.scope == 0 for name in op.outputs}


def _find_steps(network: Network, quantized: Collection[str], shared: Collection[str]) -> dict[str, Step]:
    """A step for each layer's output and each quantized tensor, among the tensors that both models have."""
    layers = _layers_by_output(network, shared)
    steps = {}
    for op in network.ops:
        for tensor in op.outputs:
            if tensor in shared and (tensor in layers or tensor in quantized):
                producer = layers.get(tensor, op)
                reads = [name for name in _before_quantizing(network, producer) if name in quantized]
                steps[tensor] = Step(tensor, producer.name, producer.kind.rpartition(".")[2], tensor in layers, reads)
    return steps


def _layers_by_output(network: Network, shared: Collection[str]) -> dict[str, Op]:
    """A layer's output is the first tensor, after its bias, whose name the float model knows."""
    layers = {}
    for node in weighted_nodes(network):
        tensor = node.op.outputs[0]
        while consumer := network.only_consumer(tensor):
            if tensor in shared and not (node.kind == "MatMul" and _adds_bias(network, consumer)):
                break
            tensor = consumer.outputs[0]
        layers[tensor] = node.op
    return layers


def _dequantized_codes(network: Network, op: Op) -> list[str]:
    """The integer tensors that an operator reads through DequantizeLinear."""
    producers = (network.producer.get(name) for name in op.inputs)
    return [producer.inputs[0] for producer in producers if producer and producer.kind == "DequantizeLinear"]


def _before_quantizing(network: Network, op: Op) -> list[str]:
    """The float tensors that an operator reads through a Q/DQ pair."""
    quantizers = (network.producer.get(codes) for codes in _dequantized_codes(network, op))
    return [quantizer.inputs[0] for quantizer in quantizers if quantizer]


def _adds_bias(network: Network, op: Op) -> bool:
    operands = (*op.inputs, *_dequantized_codes(network, op))
    return op.kind in ("Add", "Sum") and any(name in network.constants for name in operands)
