"""Decides from the target's rules and the recipe which tensors get a quantizer, and which share one."""

import math
from collections.abc import Mapping
from dataclasses import replace

from calibrant.errors import CalibrantError, suggestion
from calibrant.planning.layers import RECURRENT, WEIGHTED, Layer, find_layers
from calibrant.planning.network import Network, Op
from calibrant.planning.placement import PlacedLayer, Placement
from calibrant.planning.recipe import Recipe, Rule
from calibrant.planning.schemes import activation_format, activation_scheme, weight_scheme
from calibrant.planning.strategies import STRATEGIES
from calibrant.planning.targets import MOVERS, Target

_SMALL = 0.02  # of all weights; a smaller table or stem is not worth its error


def place(
    network: Network,
    recipe: Recipe,
    target: Target,
    unusable: Mapping[str, str] | None = None,
    moved: Mapping[str, Rule] | None = None,
) -> Placement:
    """`moved` holds changes for single operators, by name, on top of what the recipe says."""
    layers = find_layers(network)
    bias_adds = {layer.bias_at[0].name: layer for layer in layers if layer.bias_at and layer.bias_at[0] is not layer.op}
    names = {op.name: _names(network, op) for op in network.ops}
    for layer in layers:
        names[layer.name] += [layer.output, network.after_activation(layer.output)]
    resolved = {op.name: recipe._resolve(op.kind, names[op.name]) for op in network.ops}
    used = {rule for _, rules in resolved.values() for rule in map(id, rules)}
    for rule in recipe._rules:
        if id(rule) not in used:
            known = [name for op in network.ops for name in (op.kind, *names[op.name])]
            raise CalibrantError(
                f"The rule or exclusion {rule} matches no operator.{suggestion(rule.op or rule.match, known)} "
                "`calibrant inspect MODEL` lists the layers; * stands for any text."
            )
    for name, rule in (moved or {}).items():
        resolved[name] = replace(resolved[name][0], **dict(rule.changes)), [rule]
    settings = {name: chosen for name, (chosen, _) in resolved.items()}
    settings |= {add: settings[layer.name] for add, layer in bias_adds.items()}
    placement = Placement(network, target, settings, recipe._defaults, unusable or {})
    activation_format(recipe._defaults, target)  # refuses what the target lacks, even if no layer would show it
    for layer in layers:
        placement.layers[layer.name] = _place_layer(placement, layer, resolved[layer.name][1][-1:])
    STRATEGIES[target.placement](placement)
    _place_tables(placement)
    for op in network.ops:
        if op.name not in placement.layers and (reason := _why_float(network, op)):
            placement.left_float[op.name] = op.kind, reason
    return placement


def _names(network: Network, op: Op) -> list[str]:
    weights = [name for name in op.inputs[:2] if name in network.constants and op.kind in (*WEIGHTED, "Gather")]
    return [name for name in (op.name, *op.outputs, *weights, *(network.constants[w].source for w in weights)) if name]


def _place_layer(placement: Placement, layer: Layer, deciding: list[Rule]) -> PlacedLayer:
    settings, target = placement.settings[layer.name], placement.target
    asked = "".join(rule.reason or f"set by the rule {rule}" for rule in deciding)
    if settings.exclude:
        return PlacedLayer(
            layer, settings, "float", "".join(r.reason or f"excluded by {r}" for r in deciding) or "excluded"
        )
    if layer.weight_name in placement.unusable:
        return PlacedLayer(layer, settings, "float", f"its weight {placement.unusable[layer.weight_name]}")
    scheme, activations = weight_scheme(layer, settings, target), activation_format(settings, target)
    mode, reason = "static", asked
    if activations == "none":
        mode, reason = "weights", asked or "only its weights were asked for"
    elif layer.input in placement.unusable:
        problem = placement.unusable[layer.input]
        mode, reason = "weights" if problem.endswith("zero") else "float", f"its input {problem}"
    elif target.placement == "chains" and (layer.op.kind == "ConvTranspose" or layer.weight_index == 0):
        what = "ConvTranspose" if layer.weight_index else "a weight on the left"
        mode, reason = "weights", f"the runtime has no integer kernel for {what}"
    elif activations == "dynamic":
        mode, reason = (
            ("dynamic", asked) if layer.op.kind != "Conv" else ("weights", "a dynamic Conv is slower than float")
        )
    elif settings.activations == settings.method == "auto" and _is_normalized_stem(placement, layer):
        mode, reason = "weights", "a normalization follows it, and would magnify the rounding of faint input"
    if mode == "static":
        scheme_in = activation_scheme(settings, target)
        assert scheme_in
        if target.placement != "everywhere":
            placement.add(layer.input, scheme_in, settings, layer.op)
    return PlacedLayer(layer, settings, mode, reason, scheme if mode != "float" else None)


def _is_normalized_stem(placement: Placement, layer: Layer) -> bool:
    """A small first convolution with a LayerNorm after it, as in Swin. An integer one must round its output too."""
    network = placement.network
    if placement.target.placement != "chains" or layer.op.kind != "Conv" or layer.input not in network.inputs:
        return False
    reader = network.only_reader(layer.output)
    while reader and reader.kind in MOVERS:
        reader = network.only_reader(reader.outputs[0])
    return bool(reader and reader.kind == "LayerNormalization" and layer.size < _SMALL * _weight_count(network))


def _weight_count(network: Network) -> int:
    return sum(math.prod(c.shape) for c in network.constants.values() if c.source not in network.constants)


def _place_tables(placement: Placement) -> None:
    network = placement.network
    if not placement.target.gathers_integers:
        return
    total = _weight_count(network)
    for name, constant in network.constants.items():
        gathers = [op for op in network.readers[name] if op.kind == "Gather" and op.inputs[0] == name]
        others = [op for op in network.readers[name] if op not in gathers]
        if (
            constant.is_float
            and len(constant.shape) == 2
            and constant.shape[1] >= 8
            and math.prod(constant.shape) >= _SMALL * total
            and name not in placement.unusable
            and gathers
            and all(op.attributes.get("axis", 0) in (0, -2) for op in gathers)
            and all(
                placement.settings[op.name].embeddings and not placement.settings[op.name].exclude for op in gathers
            )
            and all(op.name in placement.layers and placement.layers[op.name].scheme for op in others)
        ):
            placement.tables[name] = gathers


def _why_float(network: Network, op: Op) -> str | None:
    if op.kind in RECURRENT:
        return "recurrent operators have no Q/DQ form with integer kernels"
    if op.kind not in WEIGHTED:
        return None
    makers = [network.producer.get(name) for name in op.inputs[:2]]
    if any(maker and maker.kind == "DequantizeLinear" for maker in makers):
        return "it was already quantized"
    stored = [network.constants[name] for name in op.inputs[:2] if name in network.constants]
    if stored:
        return "its weight is empty or not float32, or its input is constant too"
    return "its weight is computed at run time" if op.kind.startswith("Conv") else None
