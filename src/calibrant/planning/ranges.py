"""Chooses the range of each activation, and for `auto` the gains and shifts that go with it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from calibrant.algorithms.noise import Reader
from calibrant.algorithms.row_scaling import RowScaling, scale_rows
from calibrant.algorithms.smoothing import Member, Smoother, Smoothing
from calibrant.algorithms.tails import Profile
from calibrant.calibrators import MSE, MinMax, checked_range
from calibrant.planning.placement import PlacedLayer, Placement, Quantizer
from calibrant.planning.regions import Region, find_exit, find_region
from calibrant.stats import ChannelStats, Statistics

_FEWEST_ROWS = 16
_WEIGHT_SHARE_WITH_FEEDBACK = 0.5
# How many times smaller the error must get for a change of constants, and for a scale for each row.
_WORTH_FOLDING = 1.05
_WORTH_ROW_SCALES = 2.0
# The same for each operator added to the model, and the error below which none is. It shows more beside a light layer.
_WORTH_AN_OPERATOR, _NEGLIGIBLE = 1.4, 10**-5.0
_BESIDE_A_LIGHT_LAYER = 2.5, 10**-3.5
_LIGHT = 128  # products for each element of the tensor
_HARD = 10**-3.4


@dataclass(eq=False)
class Site:
    """Quantizers that are solved together. Gains fold into `region`; without one they need a Mul of their own."""

    quantizers: list[Quantizer]
    sinks: list[PlacedLayer]
    region: Region | None = None
    rescalable: bool = False
    gain: np.ndarray | None = None
    shift: np.ndarray | None = None
    ranges: dict[Quantizer, tuple[float, float]] = field(default_factory=dict)
    rows: RowScaling | None = None
    reason: str = ""

    @property
    def layers(self) -> list[PlacedLayer]:
        return self.sinks + (self.region.sources if self.region else [])

    @property
    def folds(self) -> bool:
        """Whether gains change only constants."""
        return self.region is not None and not self.region.restored


def find_sites(placement: Placement, stats: Statistics) -> list[Site]:
    """Every quantizer is in exactly one."""
    sites: list[Site] = []
    taken: set[Quantizer] = set()
    for region in _regions(placement):
        site = Site([q for tensor in region.tensors for q in placement.on(tensor)], region.sinks, region, True)
        if _allows(placement, stats, site, region.axis) and taken.isdisjoint(site.quantizers):
            sites.append(site)
            taken.update(site.quantizers)
    for quantizer in placement.quantizers.values():
        if quantizer not in taken:
            ops = [op for op in placement.network.readers[quantizer.tensor] if quantizer.feeds(op)]
            layers = [placement.layers[op.name] for op in ops if op.name in placement.layers]
            site = Site(
                [quantizer], [p for p in layers if p.scheme and p.layer.view and p.layer.input == quantizer.tensor]
            )
            axes = {sink.layer.view.axis for sink in site.sinks if sink.layer.view}
            site.rescalable = (
                len(site.sinks) == len(quantizer.readers or ())
                and len(axes) == 1
                and not any(map(placement.shares_weight, site.sinks))
                and _allows(placement, stats, site, *axes)
            )
            sites.append(site)
    return sites


def _regions(placement: Placement) -> Iterator[Region]:
    searched: set[str] = set()
    for placed in placement.layers.values():
        if placed.mode == "static" and placed.layer.view and placed.layer.input not in searched:
            region = find_region(placement, placed)
            searched.update(region.tensors if region else [placed.layer.input])
            yield from filter(None, [region])
    if placement.target.placement == "chains":
        yield from filter(None, (find_exit(placement, placed) for placed in placement.layers.values()))


def solve_site(placement: Placement, stats: Statistics, site: Site) -> None:
    own = [quantizer for quantizer in site.quantizers if not quantizer.fixed]
    members = {q: _member(placement, stats, site, q) for q in own if _sample(placement, stats, q)}
    if not members or (not site.rescalable and _is_followed(placement, own[0])):
        for quantizer in own:
            method = quantizer.settings.method
            if isinstance(method, str):
                method = MSE() if quantizer.settings.clipping and quantizer.scheme.format.bits == 8 else MinMax()
            site.ranges[quantizer] = checked_range(method, stats[quantizer.source], quantizer.scheme, quantizer.source)
            site.reason = repr(method)
        return
    settings = own[0].settings
    share = _WEIGHT_SHARE_WITH_FEEDBACK if settings.error_feedback else 1.0
    ceiling = site.region.ceiling if site.region else math.inf
    smoother = Smoother(list(members.values()), settings.clipping, share, ceiling)
    best = plain = smoother.unchanged()
    channels = len(plain.gain)
    light = any(not p.layer.is_linear and p.layer.size < _LIGHT * channels for p in site.layers)
    worth, negligible = _BESIDE_A_LIGHT_LAYER if light else (_WORTH_AN_OPERATOR, _NEGLIGIBLE)
    for shifted in (False, True)[: 1 + _can_shift(site)] if site.rescalable else ():
        if best.error > negligible or site.folds:
            candidate = smoother.best(shifted)
            free = site.folds and (not shifted or all(sink.layer.takes_bias for sink in site.sinks))
            operators = 1 + (shifted and best is plain)
            if candidate.error * (_WORTH_FOLDING if free else worth**operators) < best.error:
                best = candidate
    site.ranges = {quantizer: (c.low, c.high) for quantizer, c in zip(members, best.ranges, strict=True)}
    if best is not plain:
        site.gain = best.gain.astype(np.float32)
        site.shift = best.shift.astype(np.float32) if best.shift.any() else None
    site.reason = _explain(site, plain, best)
    if best.error > _HARD * len(site.sinks) and _can_scale_rows(placement, site):
        _try_row_scales(site, members[own[0]], share, best)


def _try_row_scales(site: Site, member: Member, weight_share: float, static: Smoothing) -> None:
    rows = scale_rows(member, weight_share, smooth=False)
    if site.rescalable:
        smoothed = scale_rows(member, weight_share, smooth=True)
        rows = (
            smoothed if smoothed.error * (_WORTH_FOLDING if site.region else _WORTH_AN_OPERATOR) < rows.error else rows
        )
    if rows.error * _WORTH_ROW_SCALES < static.error:
        site.rows, site.ranges, site.shift = rows, {site.quantizers[0]: (rows.low, 1.0)}, None
        site.gain = rows.gain.astype(np.float32) if rows.strength else None
        channels = f", channels at strength {rows.strength}" * bool(rows.strength)
        site.reason = (
            f"auto: rows scaled at run time{channels}; estimated {_decibels(static.error)} to {_decibels(rows.error)}"
        )


def _can_scale_rows(placement: Placement, site: Site) -> bool:
    quantizer, *others = site.quantizers
    return (
        placement.target.scales_rows
        and not others
        and len(site.sinks) == len(quantizer.readers or ()) > 0
        and all(p.layer.is_linear and p.settings.activations == "auto" and p.settings.row_scaling for p in site.sinks)
    )


def _allows(placement: Placement, stats: Statistics, site: Site, axis: int) -> bool:
    algorithm = "smoothing" if axis == -1 else "equalization"
    return (
        placement.target.placement != "everywhere"
        and all(placed.settings.uses(algorithm) for placed in site.layers)
        and all(q.settings.uses(algorithm) and _sample(placement, stats, q) for q in site.quantizers)
        and not any(q.source != q.tensor and not site.region for q in site.quantizers)
    )


def _can_shift(site: Site) -> bool:
    region = site.region
    foldable = region is None or (region.linear and (region.restored or len(region.offsets) == 1))
    return foldable and all(p.settings.shifting for p in site.layers) and all(p.layer.is_linear for p in site.sinks)


def _sample(placement: Placement, stats: Statistics, quantizer: Quantizer) -> ChannelStats | None:
    view = placement.view_of(quantizer.tensor)
    if view is None or quantizer.settings.method != "auto" or quantizer.scheme.format.is_float:
        return None
    sample = stats._channels.get(view)
    return sample if sample and sample.sampled >= _FEWEST_ROWS else None


def _is_followed(placement: Placement, quantizer: Quantizer) -> bool:
    """Its grid serves other tensors too, whose channels may be laid out differently."""
    return any(quantizer.source == other.source for other in placement.quantizers.values() if other is not quantizer)


def _member(placement: Placement, stats: Statistics, site: Site, quantizer: Quantizer) -> Member:
    sample, view = _sample(placement, stats, quantizer), placement.view_of(quantizer.tensor)
    assert sample and view
    profile = Profile.of(sample)
    readers = [
        _reader(placement, sink, profile)
        for sink in site.sinks
        if sink.scheme
        and sink.layer.view
        and (sink.layer.view.tensor, sink.layer.view.axis) == (view.tensor, view.axis)
    ]
    if site.region and site.region.restored:
        readers.append(Reader.unknown(profile))
    return Member(profile, quantizer.scheme, readers)


def _reader(placement: Placement, sink: PlacedLayer, profile: Profile) -> Reader:
    assert sink.scheme
    largest_code = (sink.scheme.bounds[1] - sink.scheme.bounds[0]) // 2
    if sink in map(placement.tied_layer, placement.tables):
        return Reader.of_head(sink.layer.matrix(), profile, largest_code)
    return Reader.of(sink.layer.matrix(), profile, sink.layer.groups, largest_code)


def _explain(site: Site, plain: Smoothing, best: Smoothing) -> str:
    if best is plain:
        return "auto: the range with the least output error"
    steps = "shifted and scaled" if site.shift is not None else "scaled"
    before, after = (_decibels(choice.error / len(choice.ranges)) for choice in (plain, best))
    how = "folded into constants" if site.folds else "by added operators"
    return f"auto: channels {steps} at strength {best.strength}, {how}; estimated {before} to {after}"


def _decibels(error: float) -> str:
    return f"{-10 * math.log10(error + 1e-30):.0f} dB"
