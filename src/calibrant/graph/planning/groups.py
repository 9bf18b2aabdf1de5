"""Sorts the activation quantizers into groups whose ranges and channel transform are chosen together."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from calibrant.core.stats import ChannelStats, Statistics, row_samples
from calibrant.graph.planning.placement import ActivationQuantizer, PlacedLayer, Placement
from calibrant.graph.planning.regions import Region, find_closed_region, find_open_region
from calibrant.graph.planning.target import Target

# With fewer rows, a channel's tails cannot be modelled, and the range comes from the histogram alone.
_FEWEST_ROWS = 16


@dataclass(frozen=True, eq=False)
class Group:
    """Quantizers, and the layers that read through them.

    If it is `rescalable`, a transform folds into its `region`, or costs operators of its own where it has none.
    """

    quantizers: tuple[ActivationQuantizer, ...]
    consumers: tuple[PlacedLayer, ...]
    region: Region | None = None
    rescalable: bool = False

    @property
    def layers(self) -> tuple[PlacedLayer, ...]:
        """All whose weights a transform changes."""
        return self.consumers + (self.region.producers if self.region else ())

    @property
    def folds(self) -> bool:
        """Whether a transform changes only constants."""
        return self.region is not None and self.region.is_closed


def find_groups(placement: Placement, target: Target, stats: Statistics, solved: Collection[str]) -> list[Group]:
    """Every quantizer is in exactly one. No transform reaches the `solved` layers, whose codes are final."""
    groups: list[Group] = []
    taken: set[ActivationQuantizer] = set()
    for region in _regions(placement, target):
        quantizers = tuple(quantizer for tensor in region.tensors for quantizer in placement.quantizers.on(tensor))
        group = Group(quantizers, region.consumers, region, rescalable=True)
        is_free = taken.isdisjoint(quantizers) and not any(placed.name in solved for placed in group.layers)
        if quantizers and is_free and _may_rescale(placement, stats, group, region.axis):
            groups.append(group)
            taken.update(quantizers)
    for quantizer in placement.quantizers:
        if quantizer not in taken:
            groups.append(_lone_group(placement, target, stats, quantizer))
    return groups


def row_sample(placement: Placement, stats: Statistics, quantizer: ActivationQuantizer) -> ChannelStats | None:
    """The rows that "auto" models a quantizer's tensor from, if it applies and there are enough."""
    view = placement.views.get(quantizer.tensor)
    if view is None or not quantizer.settings.is_auto or quantizer.scheme.format.is_float:
        return None
    sample = row_samples(stats).get(view)
    return sample if sample and sample.sampled >= _FEWEST_ROWS else None


def _regions(placement: Placement, target: Target) -> Iterator[Region]:
    if not target.auto.rescales_channels:
        return
    searched: set[str] = set()
    for placed in placement.layers.values():
        if placement.quantizers.on(placed.layer.input) and placed.layer.view and placed.layer.input not in searched:
            searched.add(placed.layer.input)
            if region := find_closed_region(placement, placed):
                searched.update(region.tensors)
                yield region
    if target.quantizes_conv_outputs and target.auto.rescales_by_operators:
        for placed in placement.layers.values():
            if region := find_open_region(placement, placed):
                yield region


def _lone_group(placement: Placement, target: Target, stats: Statistics, quantizer: ActivationQuantizer) -> Group:
    consumers = []
    axes = set()
    for op in placement.network.consumers[quantizer.tensor]:
        placed = placement.layers.get(op.name)
        if placed is None or not quantizer.feeds(op):
            continue
        if placed.scheme and placed.layer.view and placed.layer.input == quantizer.tensor:
            consumers.append(placed)
            axes.add(placed.layer.view.axis)
    group = Group((quantizer,), tuple(consumers))

    # A Mul before the quantizer must be undone by everything behind it.
    feeds_only_layers = quantizer.consumers is not None and len(consumers) == len(quantizer.consumers)
    rescalable = (
        target.auto.rescales_channels
        and target.auto.rescales_by_operators
        and feeds_only_layers
        and len(axes) == 1
        and quantizer.range_from == quantizer.tensor
        and not any(map(placement.shares_weight, consumers))
        and _may_rescale(placement, stats, group, axes.pop())
    )
    return Group(group.quantizers, group.consumers, rescalable=rescalable)


def _may_rescale(placement: Placement, stats: Statistics, group: Group, axis: int) -> bool:
    """Whether the recipe allows it, and there are rows to choose the gains from."""
    is_linear = axis == -1 and not any(placed.layer.op.channels_last for placed in group.layers)
    for settings in (member.settings for member in group.layers + group.quantizers):
        allowed = settings.smoothing if is_linear else settings.equalization
        if not (settings.is_auto and allowed):
            return False
    return all(row_sample(placement, stats, quantizer) for quantizer in group.quantizers)
