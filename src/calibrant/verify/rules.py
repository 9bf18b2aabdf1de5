"""Static checks of a model against the published rules of runtimes that cannot be run here."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from calibrant.planning.layers import WEIGHTED
from calibrant.planning.network import Network, Op
from calibrant.planning.targets import QNN, Target
from calibrant.verify.quantizers import Found, find_quantizers
from calibrant.verify.weighted import INTEGER_KERNELS

Breach = tuple[str, str]  # the rule, and the tensor or node that breaks it


def broken_rules(network: Network, target: Target) -> list[str]:
    """One message for each rule that is broken."""
    names = defaultdict(list)
    for rule, name in CHECKS[target.name](network, find_quantizers(network)) if target.name in CHECKS else ():
        names[rule].append(repr(name))
    return [
        f"{target.name} needs {rule}, unlike {', '.join(found[:3])}"
        + (f" and {len(found) - 3} more." if found[3:] else ".")
        for rule, found in names.items()
    ]


def _tensorrt(network: Network, quantizers: list[Found]) -> Iterator[Breach]:
    for found in quantizers:
        if found.dtype not in (("int8", "fp8", "int4") if found.is_constant else ("int8", "fp8")):
            yield "int8 or fp8 tensors, or int4 weights", found.tensor
        if found.zero_point.any() or not (found.scale > 0).all():
            yield "zero points of 0 and positive scales", found.tensor
        if not found.is_constant and (found.scale.size > 1 or network.shapes.get(found.tensor) == ()):
            yield "activations that are not scalars, with one scale each", found.tensor
        if found.dtype == "int4" and found.op.attributes.get("block_size") not in (64, 128):
            yield "int4 weights in blocks of 64 or 128", found.tensor
    for op in network.ops:
        if op.kind == "DynamicQuantizeLinear" or op.kind.rpartition(".")[2] in INTEGER_KERNELS:
            yield "static Q/DQ rather than integer operators", op.name


def _openvino(network: Network, quantizers: list[Found]) -> Iterator[Breach]:
    for found in (found for found in quantizers if not found.is_constant):
        if found.dtype not in ("int8", "uint8", "int16", "uint16"):
            yield "8- or 16-bit integer activations", found.tensor
        if network.only_reader(found.op.outputs[0]) is None:
            yield "exactly one reader for each QuantizeLinear", found.tensor
    for name in network.inputs:
        if name not in network.shapes:
            yield "inputs of known rank", name


def _qnn(network: Network, quantizers: list[Found]) -> Iterator[Breach]:
    for name in network.inputs:
        if None in network.shapes.get(name, (None,)):
            yield "fixed input shapes (see onnxruntime.tools.make_dynamic_shape_fixed)", name
    for found in (found for found in quantizers if not found.is_constant):
        if found.dtype not in ("uint8", "uint16"):
            yield "uint8 or uint16 activations", found.tensor
        maker = network.producer.get(found.tensor)
        fixed = QNN.fixed_grids.get((maker.kind if maker else "", found.dtype))
        if fixed and fixed != (found.scale.item(), found.zero_point.item()):
            yield "its fixed grids for Sigmoid and Tanh", found.tensor
    for op in network.ops:
        if op.kind in ("If", "Loop", "Scan"):
            yield "a model without control flow", op.name
        elif op.kind not in ("Cast", "DequantizeLinear", "QuantizeLinear", "Shape", "Size") and not _wrapped(
            network, op
        ):
            yield "every operator between DQ and Q", op.name


def _wrapped(network: Network, op: Op) -> bool:
    """A Relu, Clip or bias is one unit with the operator before it."""

    def joined(maker: Op | None, reader: Op | None) -> bool:
        if maker is None or reader is None or maker.kind not in (*WEIGHTED, "Add", "Mul"):
            return False
        return reader.kind in ("Relu", "Clip") or (maker.kind, reader.kind) == ("MatMul", "Add")

    makers = [network.producer.get(name) for name in network.activations(op)]
    readers = [network.only_reader(name) for name in op.outputs if name in network.floats]
    return all(maker and (maker.kind == "DequantizeLinear" or joined(maker, op)) for maker in makers) and all(
        reader and (reader.kind == "QuantizeLinear" or joined(op, reader)) for reader in readers
    )


CHECKS: dict[str, Callable[[Network, list[Found]], Iterator[Breach]]] = {
    "tensorrt": _tensorrt,
    "openvino": _openvino,
    "qnn": _qnn,
}
