"""Compares as sets the lists that a TopK, a non-maximum suppression or the like puts in order.

The slightest error swaps two neighbours in such a list, which is no change of the answer. So the quantized model's
items are put in the float model's order, by all that the outputs say of each item: its box, its score, its index.

An error also swaps items across the end of the list, where they matter least. So in a list that gives the best first,
an item's weight falls with its rank.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import DETECTION_POSTPROCESS, RANKING_SELECTORS
from calibrant.data import Feed
from calibrant.data.spec import batch_rows
from calibrant.evaluate.tasks.signature import is_cache, selectors_of

_MOST_MATCHED = 4096  # items of a list; matching takes the square of it
# Layers may follow a TopK that picks tokens or queries. One that picks fewer than this picks experts or classes.
_FEWEST_TOKENS = 8
_MOST_ADDED_TOKENS = 4  # such as a class token, which is always kept


class Place(NamedTuple):
    """Where an output has its lists."""

    axis: int  # goes over the items of a list
    leading: int  # so many of the first axes go over the lists; all others hold what is said of an item


@dataclass(frozen=True)
class OrderedLists:
    """Outputs that describe the same items, in the same order."""

    places: Mapping[str, Place]
    is_ranked: bool
    passes_layers: bool  # the items went through further layers after they were picked


class Matched(NamedTuple):
    """One output of both models, item by item."""

    want: np.ndarray
    got: np.ndarray
    weights: np.ndarray  # broadcast to them


def tensors_for_lists(network: Network) -> set[str]:
    """The activations whose shapes tell `find_lists` how many items were picked."""
    selectors = [op for name in network.outputs for op in selectors_of(network, name, through_layers=True)]
    return {op.outputs[0] for op in selectors if op.scope == 0}


def find_lists(
    network: Network,
    examples: Sequence[Mapping[str, Any]],
    feed: Feed,
    inner: Mapping[str, np.ndarray],
    known: Collection[str] = (),
) -> list[OrderedLists]:
    """Find the outputs that hold such lists.

    Args:
        network: The float model.
        examples: Its outputs for a few batches.
        feed: The inputs of the first.
        inner: The values of `tensors_for_lists` for it.
        known: Outputs that the task takes for lists, whatever operator made them.
    """
    alike: dict[tuple[Any, ...], dict[str, Place]] = defaultdict(dict)
    for name in network.outputs:
        arrays = [outputs[name] for outputs in examples]
        if is_cache(name) or not all(isinstance(array, np.ndarray) and array.ndim for array in arrays):
            continue
        shapes = [array.shape for array in arrays]
        selectors = selectors_of(network, name)
        direct = bool(selectors) or name in known
        selectors = selectors or selectors_of(network, name, through_layers=True)
        picks = [pick for op in selectors if (pick := _picked(op, inner))]
        place = _place(shapes, batch_rows(feed), selectors, picks) if direct else _place_after_layers(shapes, picks)
        if place:
            sizes = tuple((shape[: place.leading], shape[place.axis]) for shape in shapes)
            is_ranked = all(op.kind in RANKING_SELECTORS for op in selectors)
            alike[sizes, is_ranked, not direct][name] = place
    return [OrderedLists(places, is_ranked, passes_layers) for (_, is_ranked, passes_layers), places in alike.items()]


def _picked(selector: Op, inner: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    """The sizes of the axes that go over a selector's lists, and then the length of a list. Empty if not known."""
    shape = np.shape(inner.get(selector.outputs[0], 0))
    if selector.kind == "TopK":
        return shape[: selector.attributes.get("axis", -1) % max(len(shape), 1) + 1]
    if selector.kind == DETECTION_POSTPROCESS:
        return shape[:2]
    return shape[-1:] if selector.kind == "NonZero" else shape[:1]


def _place(
    shapes: Sequence[tuple[int, ...]], rows: int, selectors: Sequence[Op], picks: Sequence[tuple[int, ...]]
) -> Place | None:
    shape = shapes[0]
    if any(len(each) != len(shape) for each in shapes):
        return None
    for pick in picks:
        if len(pick) > 1 and shape[: len(pick)] == pick:
            return Place(len(pick) - 1, len(pick) - 1)
    is_batched = len(shape) > 1 and shape[0] == rows
    axes = [*range(1, len(shape)), 0] if is_batched else range(len(shape))
    varying = [axis for axis in axes if len({each[axis] for each in shapes}) > 1 and (axis or rows == 1)]
    fitting = [axis for axis in axes if shape[axis] in {pick[-1] for pick in picks}]
    chosen = [axis for axis in fitting if axis in varying] or fitting
    if not chosen and not (picks and all(op.kind == "TopK" for op in selectors)):  # the list was cut or padded since
        chosen = varying or [axis for axis in axes if shape[axis] > 1 and shape != (rows,)]
    return Place(chosen[0], int(is_batched and chosen[0] > 0)) if chosen else None


def _place_after_layers(shapes: Sequence[tuple[int, ...]], picks: Sequence[tuple[int, ...]]) -> Place | None:
    """A vector for each of the tokens that were picked."""
    shape = shapes[0]
    for pick in picks:
        is_of_tokens = len(pick) == 2 and len(shape) > 2 and shape[0] == pick[0] and pick[1] >= _FEWEST_TOKENS
        if is_of_tokens and 0 <= shape[1] - pick[1] <= _MOST_ADDED_TOKENS:
            return Place(1, 1)
    return None


def match(lists: OrderedLists, want: Mapping[str, Any], got: Mapping[str, Any]) -> dict[str, Matched]:
    """Each output's items in pairs. Empty if the outputs' shapes differ in more than the length of their lists."""
    if not all(_fit(np.shape(want[name]), np.shape(got[name]), place) for name, place in lists.places.items()):
        return {}
    before = {name: _as_items(want[name], place) for name, place in lists.places.items()}
    after = {name: _as_items(got[name], place) for name, place in lists.places.items()}
    counts = {(before[name].shape[:2], after[name].shape[:2]) for name in before}
    (count, length), (_, got_length) = next(iter(counts))
    if len(counts) > 1 or not count or max(length, got_length) > _MOST_MATCHED:
        return {}

    pairs = [
        _pairs([items[index] for items in before.values()], [items[index] for items in after.values()])
        for index in range(count)
    ]
    want_order, got_order = np.moveaxis(np.array(pairs, int), 1, 0)
    longest = max(length, got_length)
    weights = np.ones(want_order.shape)
    if lists.is_ranked:
        ranks = np.hstack([want_order[:, :length], got_order[:, length:]])
        weights = np.square(1 - ranks / max(longest, 1))

    matched = {}
    for name, place in lists.places.items():
        shape = np.shape(want[name])
        ones = (*shape[: place.leading], *[1] * (len(shape) - place.leading))
        matched[name] = Matched(
            _as_output(_taken(before[name], want_order), shape, place),
            _as_output(_taken(after[name], got_order), shape, place),
            _as_output(weights[..., None], ones, place),
        )
    return matched


def _fit(want: tuple[int, ...], got: tuple[int, ...], place: Place) -> bool:
    return len(want) == len(got) > place.axis and np.array_equal(*np.delete([want, got], place.axis, axis=1))


def _as_items(array: np.ndarray, place: Place) -> np.ndarray:
    """As (lists, items, numbers of an item)."""
    moved = np.moveaxis(array, place.axis, place.leading)
    sizes = moved.shape
    return moved.reshape(math.prod(sizes[: place.leading]), sizes[place.leading], math.prod(sizes[place.leading + 1 :]))


def _as_output(items: np.ndarray, shape: tuple[int, ...], place: Place) -> np.ndarray:
    """The reverse of `_as_items`, for lists of any length."""
    others = shape[: place.axis] + shape[place.axis + 1 :]
    moved = items.reshape(*others[: place.leading], items.shape[1], *others[place.leading :])
    return np.moveaxis(moved, place.leading, place.axis)


def _taken(items: np.ndarray, order: np.ndarray) -> np.ndarray:
    """An empty list gives zeros."""
    if not items.shape[1]:
        return np.zeros((*order.shape, items.shape[2]), items.dtype)
    return np.take_along_axis(items, order[..., None], axis=1)


def _pairs(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Indices into one list of each model, as many as the longer has items. Each array is (items, numbers).

    The float model's items choose in their order, each the nearest that is free. Whatever is left over, on either
    side, is paired with its nearest.
    """
    length = len(before[0])
    got_length = len(after[0])
    if not (length and got_length):
        return np.arange(length + got_length), np.arange(length + got_length)
    if length == got_length and len(before) == 1 and before[0].shape[1] == 1 and before[0].dtype.kind == "f":
        # Among many numbers, one is always near. Sorting pairs them off.
        return np.arange(length), np.argsort(after[0][:, 0])[np.argsort(np.argsort(before[0][:, 0]))]
    distances = np.sum(list(_distances(before, after)), axis=0)
    free = np.ones(got_length, bool)
    chosen = []
    for row in distances:
        chosen.append(np.where(free, row, np.inf).argmin() if free.any() else row.argmin())
        free[chosen[-1]] = False
    left_over = np.flatnonzero(free)
    return np.r_[np.arange(length), distances[:, left_over].argmin(axis=0)], np.r_[chosen, left_over]


def _distances(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each output, as (float's items, quantized items). Unrelated items are about 1 apart."""
    for want, got in zip(before, after, strict=True):
        if want.dtype.kind != "f":
            yield np.mean(want[:, None] != got[None], axis=2)
            continue
        first, second = (np.clip(np.nan_to_num(each.astype(np.float64)), -1e30, 1e30) for each in (want, got))
        # A number that hardly varies must not be magnified until its rounding decides.
        scale = first.std(axis=0) + 0.01 * np.abs(first).max(axis=0) + 1e-30
        centre = first.mean(axis=0)
        first = (first - centre) / scale
        second = np.clip((second - centre) / scale, -1e3, 1e3)
        squares = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1) - 2 * first @ second.T
        yield squares / (2 * max(first.shape[1], 1))
