"""What must be observed to solve a placement, and which tensors turn out to have no usable range."""

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.planning.network import Network
from calibrant.planning.placement import Placement
from calibrant.stats import Statistics, View

_MASK = 1e30


def views_needed(placement: Placement) -> set[View]:
    """Only `auto` looks at channels and rows."""
    layers = [p.layer.view for p in placement.layers.values() if p.scheme and p.settings.method == "auto"]
    tensors = [placement.view_of(q.tensor) for q in placement.quantizers.values() if q.settings.method == "auto"]
    return {view for view in (*layers, *tensors) if view}


def require_rows(placement: Placement, stats: Statistics) -> None:
    automatic = [quantizer.tensor for quantizer in placement.quantizers.values() if quantizer.settings.method == "auto"]
    if not stats._channels and any(tensor in stats and placement.view_of(tensor) for tensor in automatic):
        raise CalibrantError(
            "The method 'auto' needs sampled rows, and these statistics have none. Calibrate again without "
            "--rows 0, or choose another --method."
        )


def unusable_constants(network: Network, placement: Placement) -> dict[str, str]:
    names = {p.layer.weight_name for p in placement.layers.values()} | {op.inputs[i] for op, i, _ in placement.operands}
    unusable = {}
    for name in names | placement.tables.keys():
        values = network.constants[name].read()
        if not (values.size and values.min() > -_MASK and values.max() < _MASK):
            unusable[name] = "holds NaN, infinity or mask values"
    for placed in placement.layers.values():
        if placed.layer.bias and not (np.abs(placed.layer.bias.read()) < _MASK).all():
            unusable[placed.layer.weight_name] = "has a bias with NaN, infinity or mask values"
    return unusable


def unusable_tensors(placement: Placement, stats: Statistics) -> dict[str, str]:
    """A quantizer would lose masks and infinities, and needs something other than zero to take a range from."""
    unusable = {}
    for tensor in {quantizer.tensor for quantizer in placement.quantizers.values()}:
        seen = stats.get(tensor)
        if seen is None or not seen.count:
            unusable[tensor] = "was never observed"
        elif seen.inf_count or seen.without_masks() is not seen or max(-seen.min_val, seen.max_val) >= _MASK:
            unusable[tensor] = "holds mask values or infinity"
        elif seen.nan_count and tensor in placement.network.returned | {
            op.inputs[0] for op in placement.network.readers[tensor] if op.kind == "IsNaN"
        }:
            unusable[tensor] = "holds NaN that the model looks for"
        elif seen.min_val == seen.max_val == 0 and placement.target.placement != "everywhere":
            unusable[tensor] = "was always zero"
    return unusable
