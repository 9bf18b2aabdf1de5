"""Finds the weights and activations that have no usable range. What reads them is then left in float."""

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.stats import ActivationStats, Statistics
from calibrant.graph.planning.placement import Defect, Placement
from calibrant.graph.planning.target import Target

_MASK_MAGNITUDE = 1e30  # from here on, a value stands for infinity


def constant_defects(placement: Placement) -> dict[str, Defect]:
    """Among the constants that the placement would quantize. A bad bias counts against its layer's weight."""
    layers = [placed.layer for placed in placement.layers.values()]
    names = {layer.weight_name for layer in layers}
    names.update(operand.slot.tensor for operand in placement.quantizers.operands)
    names.update(placement.tables)

    defects = {}
    for name in names:
        if not _has_a_range(placement.network.constants[name].read()):
            defects[name] = Defect.BAD_WEIGHT
    for layer in layers:
        if layer.bias and not _has_a_range(layer.bias.read()):
            defects[layer.weight_name] = Defect.BAD_BIAS
    return defects


def activation_defects(placement: Placement, target: Target, stats: Statistics) -> dict[str, Defect]:
    """Among the tensors that the placement would quantize."""
    tensors = {quantizer.tensor for quantizer in placement.quantizers}
    found = {tensor: _defect(placement.network, target, tensor, stats.get(tensor)) for tensor in tensors}
    return {tensor: defect for tensor, defect in found.items() if defect}


def _has_a_range(values: np.ndarray) -> bool:
    return bool(values.size and values.min() > -_MASK_MAGNITUDE and values.max() < _MASK_MAGNITUDE)


def _defect(network: Network, target: Target, tensor: str, seen: ActivationStats | None) -> Defect | None:
    if seen is None or not seen.count:
        return Defect.UNOBSERVED
    peak = max(-seen.min_val, seen.max_val)
    if seen.inf_count or peak >= _MASK_MAGNITUDE or seen.without_masks() is not seen:
        return Defect.MASKED
    if seen.nan_count and _is_checked_for_nan(network, tensor):
        return Defect.MEANINGFUL_NAN
    if peak == 0 and not target.needs_every_range:
        return Defect.ALWAYS_ZERO
    return None


def _is_checked_for_nan(network: Network, tensor: str) -> bool:
    return tensor in network.returned or any(op.kind == "IsNaN" for op in network.consumers[tensor])
