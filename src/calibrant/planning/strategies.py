"""The quantizers that each kind of target needs beyond those on the inputs of its layers."""

from collections.abc import Callable

from calibrant.planning.layers import Layer
from calibrant.planning.network import Network, Op
from calibrant.planning.placement import Placement
from calibrant.planning.schemes import activation_scheme

# Their further inputs are bounds, sizes or indices rather than data.
_ONE_DATA_INPUT = ("Clip", "Dropout", "Pad", "Resize", "Range")
_NEVER_WRAPPED = ("DequantizeLinear", "QuantizeLinear", "If", "Loop", "Scan", "Shape", "Size")


def chains(placement: Placement) -> None:
    """Quantize the output of each convolution, and keep integers all the way to the next one.

    Whatever leads to no convolution, such as a transformer's residual stream or post-processing, stays float.
    """
    network, target = placement.network, placement.target
    convolutions = {
        name: quantizer.scheme
        for name, placed in placement.layers.items()
        if placed.layer.op.kind == "Conv"
        and placed.mode == "static"
        and placed.scheme
        and placed.scheme.format.bits == 8
        if (quantizer := placement.feeding(placed.layer.op, placed.layer.input)) and quantizer.scheme.format.bits == 8
    }
    carriers = [op for op in network.ops if _carries_integers(placement, op)]
    wanted = {placement.layers[name].layer.input for name in convolutions}
    for op in reversed(carriers):
        if wanted & {network.after_activation(name) for name in op.outputs}:
            wanted.update(network.activations(op))
    carrying = set(carriers)
    for op in network.ops:
        settings, outputs = placement.settings[op.name], [network.after_activation(name) for name in op.outputs]
        if any(name in placement.unusable or _is_quantized_already(network, name) for name in outputs):
            continue
        if op.name in convolutions:
            placement.add(outputs[0], convolutions[op.name], settings)
        elif op in carrying and wanted.intersection(outputs):
            inputs = [placement.for_all(name) for name in network.activations(op)]
            if (first := inputs[0]) is None or any(q is None or q.scheme != first.scheme for q in inputs):
                continue
            for name, plain in zip(outputs, op.outputs, strict=True):
                quantizer = placement.add(name, first.scheme, settings)
                if name == plain and op.kind not in target.integer_ops:
                    quantizer.source = first.source


def inputs(placement: Placement) -> None:
    """Also quantize the skip input of a residual Add, so that the Add fuses with the convolution before it."""
    network = placement.network
    for op in network.ops:
        if op.kind != "Add" or len(network.activations(op)) != 2 or placement.settings[op.name].exclude:
            continue
        for main, skip in (op.inputs, op.inputs[::-1]):
            maker = network.producer.get(main)
            placed = placement.layers.get(maker.name) if maker and maker.kind == "Conv" else None
            if placed and placed.mode == "static" and network.only_reader(main) and skip not in placement.unusable:
                scheme = activation_scheme(placed.settings, placement.target)
                assert scheme
                placement.add(skip, scheme, placed.settings, op)
                break


def everywhere(placement: Placement) -> None:
    """Wrap every operator. One whose format differs from that of a tensor it reads gets a conversion."""
    network, target = placement.network, placement.target
    inner = {
        name
        for op in network.ops
        for name in op.outputs
        if op.kind in ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul")
        and network.after_activation(name) != name
    }
    for placed in placement.layers.values():
        inner.update({placed.layer.op.outputs[0]} - {placed.layer.output})
    own = {(op.name, index) for p in placement.layers.values() for op, index in _own_constants(p.layer)}
    usable = network.floats - inner - placement.unusable.keys()
    if default := activation_scheme(placement.defaults, target):
        for name in usable.intersection(network.inputs):
            placement.add(name, default, placement.defaults)
    wrapped = []
    for op in network.ops:
        maker = network.producer.get(op.input(0)) if op.input(0) in inner else None
        settings = placement.settings[(maker or op).name]
        scheme = None if settings.exclude or op.kind in _NEVER_WRAPPED else activation_scheme(settings, target)
        if scheme is None or (op.name in placement.layers and placement.layers[op.name].mode != "static"):
            continue
        wrapped.append(op)
        for index, name in enumerate(op.inputs[: 1 if op.kind in _ONE_DATA_INPUT else None]):
            constant = network.constants.get(name)
            if name in usable:
                placement.add(name, scheme, settings, op)
            elif constant and constant.is_float and (op.name, index) not in own and name not in placement.unusable:
                placement.operands.append((op, index, scheme))
        for name in op.outputs:
            if name in usable:
                placement.add(name, scheme, settings).fixed = target.fixed_grids.get((op.kind, scheme.dtype))
    _share_grids(placement, wrapped)


def _share_grids(placement: Placement, ops: list[Op]) -> None:
    """Backward first, so that forward wins."""
    network, target = placement.network, placement.target
    for op in reversed(ops):
        if op.kind in target.passes_grid_back and (output := placement.for_all(op.outputs[0])):
            for name in network.activations(op):
                given = placement.feeding(op, name)
                alone = given and (len(given.readers) == 1 if given.readers else len(network.readers[name]) == 1)
                if given and alone and not given.fixed:
                    given.source = output.source
    for op in ops:
        if op.kind in target.keeps_grid and (given := placement.feeding(op, op.inputs[0])):
            for output in filter(None, (placement.for_all(name) for name in op.outputs)):
                output.source, output.fixed = given.source, given.fixed


def _own_constants(layer: Layer) -> list[tuple[Op, int]]:
    return [(layer.op, layer.weight_index), (layer.op, 2), *filter(None, [layer.bias_at])]


def _carries_integers(placement: Placement, op: Op) -> bool:
    network, target = placement.network, placement.target
    if placement.settings[op.name].exclude or op.input(0) not in network.floats:
        return False
    if op.kind in target.integer_ops:
        return len(network.activations(op)) == len(op.inputs)
    moves = op.kind in target.keeps_grid or (op.kind == "Resize" and op.attributes.get("mode", "nearest") == "nearest")
    return moves and network.activations(op) == [op.inputs[0]] and network.floats.issuperset(op.outputs)


def _is_quantized_already(network: Network, tensor: str) -> bool:
    reader = network.only_reader(tensor)
    return reader is not None and reader.kind == "QuantizeLinear"


STRATEGIES: dict[str, Callable[[Placement], None]] = {"chains": chains, "inputs": inputs, "everywhere": everywhere}
