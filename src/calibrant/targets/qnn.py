"""Qualcomm's NPUs, through ONNX Runtime's QNN provider."""

from collections.abc import Iterator, Sequence

from calibrant.network.graph import Network, Op
from calibrant.network.operators import CONTROL_FLOW, MOVERS, QDQ, SHAPE_QUERIES
from calibrant.network.qdq import QdqTensor
from calibrant.planning.placement import FixedGrid
from calibrant.planning.target import Breach, Target
from calibrant.targets.bias import LARGEST_INT32_BIAS, int32_where_joined
from calibrant.targets.strategies.everywhere import FUSE_ACTIVATIONS, quantize_everywhere

_NARROWEST_RANGE = 1e-4
_NEED_NO_QUANTIZER = ("Cast", *QDQ, *SHAPE_QUERIES)


def _check_shapes(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for name in network.inputs:
        if name not in network.shapes or None in network.shapes[name]:
            yield Breach("fixed input shapes (see onnxruntime.tools.make_dynamic_shape_fixed)", name)


def _check_operators(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for op in network.ops:
        if op.kind in CONTROL_FLOW:
            yield Breach("a model without control flow", op.name)
        elif op.kind not in _NEED_NO_QUANTIZER and not _is_wrapped(network, op):
            yield Breach("every operator between DQ and Q", op.name)


def _is_wrapped(network: Network, op: Op) -> bool:
    for name in network.activations(op):
        producer = network.producer.get(name)
        if producer is None or not (producer.kind == "DequantizeLinear" or _are_one_kernel(producer, op)):
            return False
    for name in network.floats.intersection(op.outputs):
        consumer = network.only_consumer(name)
        if consumer is None or not (consumer.kind == "QuantizeLinear" or _are_one_kernel(op, consumer)):
            return False
    return True


def _are_one_kernel(first: Op, second: Op) -> bool:
    if second.kind in ("Relu", "Clip"):
        return first.kind in FUSE_ACTIVATIONS
    return first.kind == "MatMul" and second.kind == "Add"


QNN = Target(
    name="qnn",
    activations=("uint16", "uint8"),
    weights=("int8", "uint8"),
    place_quantizers=quantize_everywhere,
    per_tensor_weights=frozenset({"Gemm", "MatMul"}),
    min_scales={"uint8": _NARROWEST_RANGE / 255, "uint16": _NARROWEST_RANGE / 65535},
    needs_every_range=True,
    bias_type=int32_where_joined,
    largest_bias_code=LARGEST_INT32_BIAS,
    keeps_grid=MOVERS | {"Gather"},
    fixed_grids={("Sigmoid", "uint16"): FixedGrid(1 / 65536, 0), ("Tanh", "uint16"): FixedGrid(1 / 32768, 32768)},
    rescales_channels=False,
    runtime="qnn",
    checks=(_check_shapes, _check_operators),
)
