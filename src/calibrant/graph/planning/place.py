"""Decides, from the recipe and the target's table, how each layer computes and which tensors get a quantizer."""

from collections.abc import Mapping
from dataclasses import replace

from calibrant.core.network.channels import channel_view
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer, OperatorInput, find_layers
from calibrant.core.network.operators import RECURRENT, WEIGHTED
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.rules import Override, RuleSet
from calibrant.core.recipes.settings import DYNAMIC, NONE
from calibrant.graph.planning.entries import FLOAT_EDGES, EdgeTypes, Mode
from calibrant.graph.planning.matching import OperatorRequest, match_rules, overridden
from calibrant.graph.planning.placement import Defect, FloatOperator, Operand, PlacedLayer, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_format, block_size_of, weight_scheme
from calibrant.graph.planning.tables import narrow_table_scheme
from calibrant.graph.planning.target import Target

# A table with a smaller share of the weights saves too little size to be worth its error.
_SMALL_SHARE = 0.02
# Each row of a table gets a float32 scale, which would outweigh the codes of a narrower row.
_NARROWEST_TABLE = 8


def place(
    network: Network,
    rules: RuleSet,
    target: Target,
    defects: Mapping[str, Defect] | None = None,
    overrides: Mapping[str, Override] | None = None,
    edges: EdgeTypes = FLOAT_EDGES,
) -> Placement:
    """`defects` are the tensors that have no usable range. `overrides` change single operators, by name."""
    defects = defects or {}
    activation_format(rules.defaults, target)  # refuses what the target lacks, even if no layer would show it
    layers = find_layers(network)
    matched = match_rules(network, layers, rules)
    requests = overridden(matched, overrides or {})
    settings = {name: request.settings for name, request in requests.items()}
    for layer in layers:
        if layer.bias_at:
            settings[layer.bias_at.op.name] = settings[layer.name]

    placed = {layer.name: _place_layer(layer, requests[layer.name], target, defects) for layer in layers}
    for name, placed_layer in placed.items():
        if _lost_its_quantizer(placed_layer, matched[name], target):
            placed[name] = replace(placed_layer, exact_input=True)
    ruled = frozenset(name for name, request in requests.items() if request.is_ruled)
    placement = Placement(network, rules.defaults, settings, defects, placed, ruled, edges)
    quantizers = target.place_quantizers(placement, target)
    stored = _stored_only(placement, target)
    layers_by_name = {layer.name: layer for layer in layers}
    views = {quantizer.tensor: channel_view(network, layers_by_name, quantizer.tensor) for quantizer in quantizers}
    others = [op for op in network.ops if op.name not in placed]
    reasons = {op: _why_no_layer(network, op) or target.why_float(network, op) for op in others}
    reasons |= {operand.slot.op: "its weights are stored as int8, but it computes in float" for operand in stored}
    tables = _tables(placement) if target.gathers_integers else {}
    return replace(
        placement,
        quantizers=Quantizers(quantizers, [*quantizers.operands, *stored]),
        views={tensor: view for tensor, view in views.items() if view},
        tables=tables,
        narrow_tables=_narrow_tables(tables, requests, target) if target.gathers_blocks else {},
        left_float=tuple(FloatOperator(op, reason) for op, reason in reasons.items() if reason),
    )


def _place_layer(layer: Layer, request: OperatorRequest, target: Target, defects: Mapping[str, Defect]) -> PlacedLayer:
    settings = request.settings
    if settings.exclude:
        return PlacedLayer(layer, settings, Mode.FLOAT, request.reason or "excluded", widened=request.is_overridden)
    if layer.weight_name in defects:
        return PlacedLayer(layer, settings, Mode.FLOAT, f"its weight {defects[layer.weight_name].value}")
    wanted = weight_scheme(layer, settings, target)
    scheme = target.adjust_weights(layer, wanted)
    mode, reason = _mode(layer, request, target, defects.get(layer.input))
    if scheme != wanted and mode is not Mode.FLOAT:
        reason = "; ".join(filter(None, [reason, f"the runtime cannot run it with {wanted}"]))
    return PlacedLayer(layer, settings, mode, reason, None if mode is Mode.FLOAT else scheme)


def _lost_its_quantizer(placed: PlacedLayer, by_the_rules: OperatorRequest, target: Target) -> bool:
    """Whether an override took away the rounding of a linear layer's input, and left its weights at 8 bits or more."""
    if not placed.layer.is_linear or placed.scheme is None or placed.scheme.format.bits < 8:
        return False
    return activation_format(placed.settings, target) == NONE != activation_format(by_the_rules.settings, target)


def _mode(layer: Layer, request: OperatorRequest, target: Target, input_defect: Defect | None) -> tuple[Mode, str]:
    """How a layer with a usable weight computes, and why."""
    settings = request.settings
    activations = activation_format(settings, target)
    if activations == NONE:
        return Mode.WEIGHTS, request.reason or "only its weights were asked for"
    if input_defect is Defect.ALWAYS_ZERO or (input_defect is Defect.UNOBSERVED and target.rounds_unobserved_weights):
        return Mode.WEIGHTS, f"its input {input_defect.value}"
    if input_defect is not None:
        return Mode.FLOAT, f"its input {input_defect.value}"
    if missing := target.missing_kernel(layer):
        return Mode.WEIGHTS, f"the runtime has no integer kernel for {missing}"
    if activations == DYNAMIC and layer.op.kind == "Conv":
        return Mode.WEIGHTS, "a dynamic Conv is slower than float"
    if activations == DYNAMIC:
        return Mode.DYNAMIC, request.reason
    return Mode.STATIC, request.reason


def _tables(placement: Placement) -> dict[str, tuple[Op, ...]]:
    """The embedding tables to store as integers, and the Gathers that read each."""
    network = placement.network
    tables = {}
    for name, constant in network.constants.items():
        is_wide_matrix = constant.is_float and len(constant.shape) == 2 and constant.shape[1] >= _NARROWEST_TABLE
        if not is_wide_matrix or constant.size < _SMALL_SHARE * network.weight_count or name in placement.defects:
            continue
        gathers = tuple(op for op in network.consumers[name] if op.kind == "Gather" and op.inputs[0] == name)
        others = [op for op in network.consumers[name] if op not in gathers]
        # Any consumer that needs the floats would keep them in the file, beside the integers.
        floats_can_go = all(op.name in placement.layers and placement.layers[op.name].scheme for op in others)
        if gathers and floats_can_go and all(_gathers_integer_rows(placement, op) for op in gathers):
            tables[name] = gathers
    return tables


def _narrow_tables(
    tables: Mapping[str, tuple[Op, ...]], requests: Mapping[str, OperatorRequest], target: Target
) -> dict[str, Scheme]:
    """Only a rule or a budget gives a table 4 bits. The recipe's own `weights` are meant for layers."""
    schemes = {}
    for name, gathers in tables.items():
        request = requests[gathers[0].name]
        is_its_own = request.is_overridden or (request.rule is not None and "weights" in request.rule.changes)
        if is_its_own and request.settings.weights == "int4":
            schemes[name] = narrow_table_scheme(block_size_of(request.settings, target))
    return schemes


def _gathers_integer_rows(placement: Placement, gather: Op) -> bool:
    settings = placement.settings[gather.name]
    return gather.attributes.get("axis", 0) in (0, -2) and settings.embeddings and not settings.exclude


def _stored_only(placement: Placement, target: Target) -> list[Operand]:
    """The weights of recurrent operators, which are (directions, outputs, inputs) and get a scale for each output."""
    scheme = Scheme("int8", symmetric=True, granularity="channel", axis=1, narrow=True)
    operands = []
    for op in placement.network.ops:
        if op.kind in target.stored_only and not placement.settings[op.name].exclude:
            for slot in (OperatorInput(op, 1), OperatorInput(op, 2)):
                weight = placement.network.constants.get(slot.tensor)
                if weight and weight.is_float and slot.tensor not in placement.defects:
                    operands.append(Operand(slot, scheme))
    return operands


def _why_no_layer(network: Network, op: Op) -> str | None:
    """Why a weighted operator is not among the layers; None for an operator that has no weight."""
    if op.kind in RECURRENT:
        return "recurrent operators have no Q/DQ form with integer kernels"
    if op.kind not in WEIGHTED:
        return None
    factors = op.inputs[:2]
    if any(name in network.producer and network.producer[name].kind == "DequantizeLinear" for name in factors):
        return "it was already quantized"
    if any(name in network.constants for name in factors):
        return "its weight is empty or not float32, or its input is constant too"
    if op.kind in ("Conv", "ConvTranspose"):
        return "its weight is computed at run time"
    return None
