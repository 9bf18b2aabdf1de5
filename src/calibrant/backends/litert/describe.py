"""A graph as the plain records that planning works on.

Each operator becomes one `Op` of the same name. Its kind is that of the ONNX operator that does the same, or else
"litert." and its code, or a custom operator's name. The attribute "code" always has the code.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backends.litert.graph import FLOAT, Graph, Names, Operator, Tensor
from calibrant.backends.litert.layouts import (
    CLIPS,
    LSTM_BIASES,
    LSTM_CELL,
    LSTM_HIDDEN,
    LSTM_INPUT_WEIGHTS,
    LSTM_RECURRENT_WEIGHTS,
    WEIGHT_INDEX,
    WEIGHT_LAYOUTS,
    network_inputs,
)
from calibrant.backends.litert.signatures import entry_points, reached_from, reading_from_others
from calibrant.backends.litert.sparsity import unpacked
from calibrant.core.network.graph import Constant, EntryPoint, Network, Op

_KINDS = {
    "ABS": "Abs",
    "ADD": "Add",
    "ADD_N": "Sum",
    "ARG_MAX": "ArgMax",
    "ARG_MIN": "ArgMin",
    "BROADCAST_TO": "Expand",
    "CAST": "Cast",
    "CEIL": "Ceil",
    "CONCATENATION": "Concat",
    "COS": "Cos",
    "DENSIFY": "Identity",
    "DEQUANTIZE": "DequantizeLinear",
    "DIV": "Div",
    "ELU": "Elu",
    "EMBEDDING_LOOKUP": "Gather",
    "EXP": "Exp",
    "EXPAND_DIMS": "Unsqueeze",
    "FLOOR": "Floor",
    "GELU": "Gelu",
    "HARD_SWISH": "HardSwish",
    "IF": "If",
    "L2_NORMALIZATION": "LpNormalization",
    "LEAKY_RELU": "LeakyRelu",
    "LOG": "Log",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MEAN": "ReduceMean",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "NON_MAX_SUPPRESSION_V4": "NonMaxSuppression",
    "NON_MAX_SUPPRESSION_V5": "NonMaxSuppression",
    "POW": "Pow",
    "PRELU": "PRelu",
    "QUANTIZE": "QuantizeLinear",
    "RANDOM_STANDARD_NORMAL": "RandomNormal",
    "RANDOM_UNIFORM": "RandomUniform",
    "RANGE": "Range",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "RELU": "Relu",
    "RESHAPE": "Reshape",
    "SELECT_V2": "Where",
    "SHAPE": "Shape",
    "SIN": "Sin",
    "SOFTMAX": "Softmax",
    "SPLIT": "Split",
    "SPLIT_V": "Split",
    "SQRT": "Sqrt",
    "SQUEEZE": "Squeeze",
    "SUB": "Sub",
    "SUM": "ReduceSum",
    "TANH": "Tanh",
    "TILE": "Tile",
    "TOPK_V2": "TopK",
    "WHILE": "Loop",
}
_POWERS = {"RSQRT": -0.5, "SQUARE": 2}
_POOLS = {"AVERAGE_POOL_2D": "AveragePool", "MAX_POOL_2D": "MaxPool"}
_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}
_TANH = 4  # among the activation functions
_FAR = np.iinfo(np.int32).max
_LOWEST_FLOAT = np.finfo(np.float32).min


def describe(graph: Graph, fingerprint: str = "") -> Network:
    describer = _Describer(graph)
    ops = [op for number in range(len(graph.subgraphs)) for op in describer.ops_of(number)]
    activations = [tensor for tensor in graph.tensors.values() if tensor.data is None and not tensor.is_variable]
    computed = {name for op in ops for name in op.outputs}
    computed.update(name for subgraph in graph.subgraphs for name in subgraph.inputs)
    return Network(
        ops=ops,
        inputs=graph.main.inputs,
        outputs=tuple(dict.fromkeys(graph.main.outputs)),
        returned=frozenset(name for subgraph in graph.subgraphs for name in subgraph.outputs),
        floats=frozenset(tensor.name for tensor in activations if tensor.type == FLOAT and tensor.name in computed),
        shapes={tensor.name: tensor.sizes for tensor in activations if tensor.shape},
        constants=describer.constants,
        fingerprint=fingerprint,
        signatures=_signatures(graph),
    )


def _signatures(graph: Graph) -> dict[str, EntryPoint]:
    numbers = entry_points(graph)
    if len(numbers) == 1:
        return {}
    dependent = reading_from_others(graph)
    return {
        key: EntryPoint(number, frozenset(reached_from(graph, number)), key in dependent)
        for key, number in numbers.items()
    }


class _Describer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = Names(graph.tensors)
        self._described: set[int] = set()
        self._shown_as: dict[tuple[str, tuple[int, ...] | None], str] = {}
        self.constants: dict[str, Constant] = {}

    def ops_of(self, number: int) -> Iterator[Op]:
        """The operators of a subgraph and of the subgraphs that it calls, unless they were given before."""
        if number in self._described:
            return
        self._described.add(number)
        for operator in self._graph.subgraphs[number].operators:
            for callee in operator.callees:
                yield from self.ops_of(callee)
            yield self._op(operator, number)

    def _op(self, operator: Operator, scope: int) -> Op:
        layout = WEIGHT_LAYOUTS.get(operator.code)
        inputs = [
            self._shown(name, layout.order if layout and index == WEIGHT_INDEX else None)
            for index, name in enumerate(network_inputs(operator))
        ]
        custom_code = (operator.custom_code or b"").decode(errors="replace") if operator.code == "CUSTOM" else ""
        kind = _KINDS.get(operator.code, f"litert.{custom_code or operator.code}")
        if operator.code in _KINDS and not (operator.input(0) and operator.outputs):
            raise ValueError(f"its {operator.code} {operator.name!r} lacks an input or an output")
        attributes = {name: value for name in ("axis", "alpha") if (value := operator.option(name, None)) is not None}
        attributes["code"] = operator.code
        attributes["was_fused"] = operator.was_fused
        return self._translated(Op(operator.name, kind, tuple(inputs), operator.outputs, attributes, scope), operator)

    def _translated(self, op: Op, operator: Operator) -> Op:
        """The operators whose settings ONNX has in another form."""
        match operator.code:
            case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV":
                return self._convolution(op, operator)
            case "FULLY_CONNECTED":
                self._check_bias(op, self._tensor(operator, WEIGHT_INDEX).shape[:1])
                return _as(op, "Gemm", transB=1)
            case "BATCH_MATMUL" if not operator.option("adjX") or self._tensor(operator, 1).data is None:
                return _as(op, "MatMul", transA=operator.option("adjX"), transB=operator.option("adjY"))
            case code if code in _POOLS:
                kernel = _pair(operator, "filterHeight", "filterWidth")
                return _as(op, _POOLS[code], kernel_shape=kernel, **_window(operator))
            case code if code in CLIPS:
                return self._with_constants(_as(op, "Clip"), *map(np.float32, CLIPS[code]))
            case code if code in _POWERS:
                return self._with_constants(_as(op, "Pow"), np.float32(_POWERS[code]))
            case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
                mode = "linear" if operator.code == "RESIZE_BILINEAR" else "nearest"
                return _as(op, "Resize", mode=mode, channels_last=True)
            case "GATHER" | "EMBEDDING_LOOKUP" if not operator.option("batchDims"):
                return _as(op, "Gather", axis=operator.option("axis"))
            case "UNIDIRECTIONAL_SEQUENCE_LSTM":
                return _as(op, op.kind, is_plain=self._is_plain_lstm(operator))
        settings = [self._tensor(operator, position) for position, name in enumerate(operator.inputs) if name]
        if operator.code == "SPLIT":
            settings.reverse()
        if len(settings) > 1 and all(tensor.is_dense for tensor in settings[1:]):
            return self._with_fixed_settings(op, operator, settings[0], [tensor.values() for tensor in settings[1:]])
        return _as(op, "litert.SPLIT") if op.kind == "Split" else op

    def _with_fixed_settings(self, op: Op, operator: Operator, data: Tensor, settings: list[np.ndarray]) -> Op:
        """The operators that have axes and sizes as their further inputs, where those are constants."""
        match operator.code:
            case "SPLIT" | "SPLIT_V":
                return _as(op, "Split", axis=settings[-1].item())
            case "TRANSPOSE":
                return _as(op, "Transpose", perm=(settings[0] % max(settings[0].size, 1)).tolist())
            case "MEAN" if len(data.shape) == 4 and set((settings[0].ravel() % 4).tolist()) == {1, 2}:
                return _as(op, "GlobalAveragePool", channels_last=True)
            case "PAD" | "MIRROR_PAD":
                (pads,) = settings
                mode = "constant" if operator.code == "PAD" else "reflect"
                is_spatial = len(pads) == 4 and not pads[-1].any()
                return self._with_constants(_as(op, "Pad", mode=mode, channels_last=is_spatial), pads.T.ravel())
            case "PADV2" if data.type == FLOAT and (settings[-1] <= _LOWEST_FLOAT).all():  # as before a MAX_POOL_2D
                return self._with_constants(_as(op, "litert.PAD_WITH_LOWEST"))
            case "SLICE":
                starts, sizes = settings
                return self._with_constants(_as(op, "Slice"), starts, np.where(sizes < 0, _FAR, starts + sizes))
            case "STRIDED_SLICE" if not any(map(operator.option, ("ellipsisMask", "newAxisMask", "offset"))):
                return self._with_constants(_as(op, "Slice"), *_slice_bounds(operator, *settings))
        return op

    def _convolution(self, op: Op, operator: Operator) -> Op:
        weight = self._tensor(operator, WEIGHT_INDEX)
        if len(weight.shape) != 4 and weight.data is not None:
            raise ValueError(f"the weight of {operator.name!r} has the shape {weight.shape}")
        axis = WEIGHT_LAYOUTS[operator.code].output_axis
        self._check_bias(op, weight.shape[axis : axis + 1])
        if operator.code == "TRANSPOSE_CONV":
            return _as(op, "ConvTranspose", **_window(operator))

        given = self._graph.tensors[op.inputs[0]].shape
        if len(weight.shape) != 4:
            groups = 1
        elif operator.code == "DEPTHWISE_CONV_2D":
            groups = given[-1] if given else weight.shape[3] // operator.option("depthMultiplier")
        else:
            groups = given[-1] // weight.shape[3] if given else 1
        if weight.shape and weight.shape[axis] % groups:
            raise ValueError(f"the weight of {operator.name!r} does not fit its input")
        dilations = _pair(operator, "dilationHFactor", "dilationWFactor")
        return _as(op, "Conv", group=groups, dilations=dilations, **_window(operator))

    def _is_plain_lstm(self, operator: Operator) -> bool:
        """Whether it has four gates with constant weights and nothing more, as Keras makes it."""
        constants = (*LSTM_INPUT_WEIGHTS, *LSTM_RECURRENT_WEIGHTS, *LSTM_BIASES)
        given = {position for position, name in enumerate(operator.inputs) if name}
        if given != {0, *constants, LSTM_HIDDEN, LSTM_CELL} or operator.option("diagonalRecurrentTensors"):
            return False
        tensors = [self._tensor(operator, position) for position in constants]
        are_floats = all(tensor.is_dense and tensor.type == FLOAT for tensor in tensors)
        return are_floats and operator.option("fusedActivationFunction") == _TANH

    def _check_bias(self, op: Op, shape: tuple[int, ...]) -> None:
        bias = self.constants.get(op.input(2))
        if not op.inputs[0] or not op.outputs or (bias and bias.shape != shape):
            raise ValueError(f"the input, output or bias of {op.name!r} does not fit its weight")

    def _tensor(self, operator: Operator, position: int) -> Tensor:
        return self._graph.tensors[operator.inputs[position]]

    def _shown(self, name: str, order: tuple[int, ...] | None) -> str:
        """What the network calls an input. A constant that it shows in two layouts has a second name for the second."""
        tensor = self._graph.tensors.get(name)
        if tensor is None or tensor.data is None or tensor.is_variable:
            return name
        if order is not None and len(order) != len(tensor.shape):
            raise ValueError(f"the weight {name!r} has the shape {tensor.shape}")
        if not tensor.is_dense or order == (0, 1):
            order = None
        if (name, order) not in self._shown_as:
            shown = self._names.fresh(f"{name}/transposed") if name in self.constants else name
            self._shown_as[name, order] = shown
            self.constants[shown] = _constant(tensor, order, derived_from="" if shown == name else name)
        return self._shown_as[name, order]

    def _with_constants(self, op: Op, *values: Any) -> Op:
        """The operator with these as its further inputs. They exist only in the network."""
        names = []
        for value in values:
            names.append(self._names.fresh(f"{op.name}/setting"))
            self.constants[names[-1]] = _constant(Tensor.constant(names[-1], np.asarray(value)), None, "")
        return replace(op, inputs=(op.inputs[0], *names))


def _constant(tensor: Tensor, order: tuple[int, ...] | None, derived_from: str) -> Constant:
    is_float = tensor.type == FLOAT and tensor.is_dense
    if tensor.is_sparse:
        return Constant(tensor.shape, is_float, lambda: unpacked(tensor).values(), derived_from)
    is_pruned = tensor.pattern is not None
    if order is None:
        return Constant(tensor.shape, is_float, tensor.values, derived_from, is_pruned=is_pruned)
    shape = tuple(tensor.shape[axis] for axis in order)
    return Constant(shape, is_float, lambda: tensor.values().transpose(order), derived_from, is_pruned=is_pruned)


def _as(op: Op, kind: str, **attributes: Any) -> Op:
    return replace(op, kind=kind, attributes={**op.attributes, **attributes})


def _window(operator: Operator) -> dict[str, Any]:
    strides = _pair(operator, "strideH", "strideW")
    return {"strides": strides, "auto_pad": _PADDINGS[operator.option("padding")], "channels_last": True}


def _pair(operator: Operator, height: str, width: str) -> tuple[int, int]:
    pair = operator.option(height, 1), operator.option(width, 1)
    if min(pair) < 1:
        raise ValueError(f"{operator.name!r} has {pair} for {height} and {width}")
    return pair


def _slice_bounds(operator: Operator, starts: np.ndarray, ends: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """STRIDED_SLICE's bounds with its masks applied: the starts, ends, axes and steps of ONNX's Slice."""
    axes = np.arange(len(starts))

    def is_set(mask: str) -> np.ndarray:
        return (operator.option(mask) >> axes) & 1 == 1

    forwards = np.sign(steps)
    starts = np.where(is_set("beginMask"), -_FAR * forwards, starts)
    ends = np.where(is_set("endMask"), _FAR * forwards, ends)
    after_start = np.where(starts == -1, _FAR, np.where(starts == -_FAR, 1, starts + 1))
    is_shrunk = is_set("shrinkAxisMask")
    return [starts, np.where(is_shrunk, after_start, ends), axes, np.where(is_shrunk, 1, steps)]
