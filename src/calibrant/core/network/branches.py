"""Finds the branches that a model joins into an output, such as a detector's boxes, scores and keypoints.

Each input of a join gets a label of its own. The labels then travel to the output as the values do: through operators
that move values, and through those that work on each value by itself. Any other operator, such as a layer, mixes the
values, and its output has no labels. Shapes and indices are taken from one run of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import QDQ

Branches = Mapping[int, np.ndarray]
"""For each axis along which an output has several branches, the number of the branch at each index."""

_JOINS = ("Concat", "ScatterND", "litert.PACK")
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_SPLITS = ("Split", "litert.UNPACK")
_MOVES = (*_RESHAPES, *_SPLITS, "Expand", "Gather", "GatherElements", "Slice", "Transpose")
_BINARY = ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Sum", "Where")
_UNARY = (
    *("Abs", "Atan", "Cast", "Clip", "Cos", "Elu", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("LeakyRelu", "Log", "LogSoftmax", "LpNormalization", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin"),
    *("Softmax", "Softplus", "Sqrt", "Tanh", *QDQ),
)
# They keep the labels of the axes that they leave as they are.
_SPATIAL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Pad", "Resize", "Tile")

_MOST_BRANCHES = 64  # along one axis; more are steps of a sequence, and each would hold too few values to be judged


def tensors_for_branches(network: Network, output: str) -> set[str]:
    """The activations whose values `find_branches` needs. There are none unless the output is joined from branches."""
    names = {name for op in _joining_ops(network, output) for name in (*op.inputs, *op.outputs) if name}
    return names - network.constants.keys()


def find_branches(network: Network, output: str, values: Mapping[str, np.ndarray]) -> Branches:
    """`values` are activations of one run. Without those that are needed, no branch is found."""
    if not tensors_for_branches(network, output) <= values.keys():
        return {}

    def value_of(name: str) -> np.ndarray:
        return network.constants[name].read() if name in network.constants else np.asarray(values[name])

    labels: dict[str, np.ndarray] = {}

    def labels_of(name: str) -> np.ndarray:
        return labels[name] if name in labels else np.zeros(value_of(name).shape, np.int32)

    for op in _joining_ops(network, output):
        labels.update(zip(op.outputs, _output_labels(op, labels_of, value_of), strict=False))
    if output not in labels or not labels[output].size:
        return {}
    by_axis = {axis: _alike_slices(labels[output], axis) for axis in range(labels[output].ndim)}
    return {axis: numbers for axis, numbers in by_axis.items() if 0 < numbers.max() < _MOST_BRANCHES}


def _joining_ops(network: Network, output: str) -> list[Op]:
    """The joins whose labels reach an output, and the operators on their way, in running order."""
    reaching = {output}
    on_the_way = []
    for op in reversed(network.ops):
        if op.scope == 0 and not reaching.isdisjoint(op.outputs) and _labelled_inputs(op):
            on_the_way.append(op)
            reaching.update(_labelled_inputs(op))
    labelled: set[str] = set()
    ops = []
    for op in reversed(on_the_way):
        if op.kind in _JOINS or not labelled.isdisjoint(_labelled_inputs(op)):
            ops.append(op)
            labelled.update(op.outputs)
    return ops


def _labelled_inputs(op: Op) -> Sequence[str]:
    """Those whose labels an operator passes on."""
    if op.kind == "ScatterND":
        return op.inputs[::2]
    if op.kind in (*_JOINS, *_BINARY):
        return op.inputs
    return op.inputs[:1] if op.kind in (*_MOVES, *_UNARY, *_SPATIAL) else ()


Lookup = Callable[[str], np.ndarray]


def _output_labels(op: Op, labels_of: Lookup, value_of: Lookup) -> Sequence[np.ndarray]:
    given = [labels_of(name) for name in _labelled_inputs(op)]
    shapes = [value_of(name).shape for name in op.outputs if name]
    axis = op.attributes.get("axis", 0)
    if op.kind == "Concat":
        return [np.concatenate([each for each in _told_apart(given) if each.size] or given[:1], axis)]
    if op.kind == "litert.PACK":
        return [np.stack(_told_apart(given), axis)]
    if op.kind == "ScatterND":
        kept, updates = _told_apart(given)
        kept[tuple(np.moveaxis(value_of(op.inputs[1]), -1, 0))] = updates
        return [kept]
    if op.kind in _SPLITS:
        ends = np.cumsum([shape[axis] if op.kind == "Split" else 1 for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(np.split(given[0], ends[:-1], axis), shapes, strict=True)]
    if op.kind in _BINARY:
        return [_combined(given, shapes[0])]
    return [_moved(op, given[0], shapes[0], value_of)]


def _moved(op: Op, labels: np.ndarray, shape: tuple[int, ...], value_of: Lookup) -> np.ndarray:
    axis = op.attributes.get("axis", 0)
    if op.kind in _RESHAPES:
        return labels.reshape(shape)
    if op.kind == "Transpose":
        return labels.transpose(op.attributes.get("perm"))
    if op.kind == "Gather":
        return labels.take(value_of(op.inputs[1]), axis)
    if op.kind == "GatherElements":
        within = tuple(slice(None if index == axis % labels.ndim else size) for index, size in enumerate(shape))
        return np.take_along_axis(labels[within], value_of(op.inputs[1]), axis)
    if op.kind == "Slice":
        return labels[_region(op, labels.ndim, value_of)].reshape(shape)  # LiteRT's may drop axes
    if op.kind in _SPATIAL:
        labels = labels[tuple(slice(None if old == new else 1) for old, new in zip(labels.shape, shape, strict=True))]
    return np.broadcast_to(labels, shape)


def _region(op: Op, rank: int, value_of: Lookup) -> tuple[slice, ...]:
    """What a Slice takes. Before opset 10 its settings were attributes."""
    starts, ends, axes, steps = (
        value_of(op.input(index)).tolist() if op.input(index) else op.attributes.get(name)
        for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    assert starts is not None and ends is not None
    region = [slice(None)] * rank
    for index, axis in enumerate(axes or range(len(starts))):
        region[axis] = slice(starts[index], ends[index], steps[index] if steps else 1)
    return tuple(region)


def _told_apart(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copies in which no two parts share a label."""
    firsts = np.cumsum([0, *(part.max(initial=0) + 1 for part in parts)], dtype=np.int32)
    return [part + first for part, first in zip(parts, firsts, strict=False)]


def _combined(parts: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A label for each combination of the operands' labels."""
    first, *others = [part for part in parts if part.any()] or parts[:1]
    for other in others:
        pairs = first.astype(np.int64) * (int(other.max()) + 1) + other
        first = np.unique(pairs, return_inverse=True)[1].reshape(pairs.shape).astype(np.int32)
    return np.broadcast_to(first, shape)


def _alike_slices(labels: np.ndarray, axis: int) -> np.ndarray:
    """Numbers the indices along an axis, so that those with the same labels get the same number."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(each.tobytes(), len(numbers)) for each in np.moveaxis(labels, axis, 0)])
