"""What must be observed before a placement can be solved."""

from collections.abc import Collection
from dataclasses import dataclass

from calibrant.core.stats import Statistics, View, row_samples
from calibrant.errors import CalibrantError
from calibrant.graph.planning.placement import PlacedLayer, Placement


@dataclass(frozen=True)
class Needs:
    """The tensors to count, and the views of them to keep a sample of rows from."""

    tensors: frozenset[str]
    views: frozenset[View] = frozenset()


def needs_of(placement: Placement, walked: Collection[PlacedLayer] = ()) -> Needs:
    """Only "auto" looks at rows. The `walked` layers get theirs from the walk."""
    views = set(_views_of_quantizers(placement))
    for placed in placement.layers.values():
        if placed.scheme and placed.settings.is_auto and placed.layer.view and placed not in walked:
            views.add(placed.layer.view)
    tensors = {quantizer.tensor for quantizer in placement.quantizers} | {view.tensor for view in views}
    return Needs(frozenset(tensors), frozenset(views))


def layers_to_walk(placement: Placement) -> list[PlacedLayer]:
    """The layers below 8 bits that get the full Hessian of their input, rather than a sample of rows."""
    return [placed for placed in placement.layers.values() if _gains_from_walk(placement, placed)]


def require_rows(placement: Placement, stats: Statistics) -> None:
    """Refuse statistics that were collected without the rows that "auto" needs."""
    if not row_samples(stats) and any(view.tensor in stats for view in _views_of_quantizers(placement)):
        raise CalibrantError(
            "The method 'auto' needs sampled rows, and these statistics have none. Calibrate again without "
            "--rows 0, or choose another --method."
        )


def _views_of_quantizers(placement: Placement) -> list[View]:
    tensors = [quantizer.tensor for quantizer in placement.quantizers if quantizer.settings.is_auto]
    return [placement.views[tensor] for tensor in tensors if tensor in placement.views]


def _gains_from_walk(placement: Placement, placed: PlacedLayer) -> bool:
    layer = placed.layer
    if placed.scheme is None or placed.scheme.format.bits >= 8 or not placed.settings.is_auto:
        return False
    owns_its_weight = len(placement.network.consumers[layer.weight_name]) == 1
    return layer.is_linear and layer.op.scope == 0 and owns_its_weight
