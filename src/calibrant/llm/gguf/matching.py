"""Finds the rows of a template's matrices among a checkpoint's, by their values.

llama.cpp's converter renames, reorders, splits, joins and stacks matrices, but nearly always keeps each row whole.
Where it also reorders the columns, each row still has the same values in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from calibrant.llm.gguf.layout import Part
from calibrant.llm.tensors import row_chunks
from calibrant.support.parallel import parallel_map

# A sum of these numbers, one for each value, does not depend on the values' order.
_RANDOM = np.random.default_rng(0).integers(0, 2**64, 2**16, np.uint64)

RowKeys = Callable[[np.ndarray], np.ndarray]


class Patterns(NamedTuple):
    """A tensor in the template's float type of 16 bits, in which its values can be compared exactly."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]  # some of its rows, as uint16; those of a stack are counted through

    @property
    def row_count(self) -> int:
        return int(np.prod(self.shape[:-1]))

    def chunks(self) -> Iterable[np.ndarray]:
        return map(self.read, row_chunks((self.row_count, self.shape[-1])))


@dataclass(frozen=True)
class Matches:
    parts: Mapping[str, list[Part]]  # of each of the template's matrices that was found
    column_orders: Mapping[str, np.ndarray]  # of the checkpoint's matrices whose columns it reorders


def match(template: Mapping[str, Patterns], checkpoint: Mapping[str, Patterns]) -> Matches:
    """Where several of the checkpoint's matrices have the same rows, they are taken in the order given."""
    parts = _found_by(_exact_keys, template, checkpoint, "Matching the template")
    used = {part.name for each in parts.values() for part in each}
    left = {name: patterns for name, patterns in template.items() if name not in parts}
    widths = {patterns.shape[-1] for patterns in left.values()}
    unused = {name: each for name, each in checkpoint.items() if name not in used and each.shape[-1] in widths}

    column_orders: dict[str, np.ndarray] = {}
    for name, found in _found_by(_unordered_keys, left, unused, None).items():
        orders = {part.name: _column_order(template[name], checkpoint[part.name], part) for part in found}
        if all(each is not None and np.array_equal(each, column_orders.get(key, each)) for key, each in orders.items()):
            parts[name] = found
            column_orders |= {key: each for key, each in orders.items() if each is not None}
    return Matches(parts, column_orders)


def _exact_keys(rows: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, np.ascontiguousarray(rows)), np.uint64, len(rows))


def _unordered_keys(rows: np.ndarray) -> np.ndarray:
    return _RANDOM[rows].sum(axis=1)


def _found_by(
    row_keys: RowKeys, template: Mapping[str, Patterns], checkpoint: Mapping[str, Patterns], step: str | None
) -> dict[str, list[Part]]:
    if not template or not checkpoint:
        return {}

    def keys_of(patterns: Patterns) -> np.ndarray:
        return np.concatenate([row_keys(chunk) for chunk in patterns.chunks()])

    keys = parallel_map(keys_of, [*checkpoint.values(), *template.values()], step)
    index = _RowIndex(dict(zip(checkpoint, keys, strict=False)))
    found = {}
    for (name, patterns), wanted in zip(template.items(), keys[len(checkpoint) :], strict=True):
        rows, columns = patterns.shape[-2:]
        zeros = row_keys(np.zeros((1, columns), np.uint16))[0]
        starts = range(0, len(wanted), rows)  # of each matrix in a stack
        by_matrix = [index.take(wanted[start : start + rows], start, zeros) for start in starts]
        if all(by_matrix):
            found[name] = [part for parts in by_matrix for part in parts]
    return found


class _RowIndex:
    """The keys of all the checkpoint's rows. A row is taken a second time only if no equal one is left."""

    def __init__(self, keys: Mapping[str, np.ndarray]) -> None:
        self._keys = keys
        self._names = list(keys)
        self._is_taken = {name: np.zeros(len(each), bool) for name, each in keys.items()}
        all_keys = np.concatenate(list(keys.values()))
        order = np.argsort(all_keys)
        self._sorted_keys = all_keys[order]
        self._owners = np.repeat(np.arange(len(keys), dtype=np.int32), [len(each) for each in keys.values()])[order]

    def take(self, wanted: np.ndarray, first_place: int, zeros: np.uint64) -> list[Part]:
        """The parts that make up one matrix; none unless all its rows are found. Rows of zeros may be padding."""
        parts: list[Part] = []
        left = np.arange(len(wanted))
        while len(telling := left[wanted[left] != zeros]) or not parts:
            holders = self._holders_of(wanted[telling[0]] if len(telling) else zeros)
            if not holders:
                return []
            name = max(holders, key=lambda name: self._fit(name, wanted[left]))
            rows, is_found = self._rows_in(name, wanted[left])
            self._is_taken[name][rows] = True
            parts.append(Part(name, rows, first_place + left[is_found]))
            left = left[~is_found]
        return parts

    def _holders_of(self, key: np.uint64) -> list[str]:
        start, stop = (np.searchsorted(self._sorted_keys, key, side) for side in ("left", "right"))
        return [self._names[owner] for owner in np.unique(self._owners[start:stop])]

    def _fit(self, name: str, wanted: np.ndarray) -> tuple[int, int]:
        """How many of these rows a matrix has, and how many of them are still free."""
        rows, _ = self._rows_in(name, wanted)
        return len(rows), int((~self._is_taken[name][rows]).sum())

    def _rows_in(self, name: str, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a matrix that have these keys, and which keys those are. Equal rows are paired in order."""
        order = np.lexsort((self._is_taken[name], self._keys[name]))
        keys = self._keys[name][order]
        positions = np.searchsorted(keys, wanted) + _earlier_equals(wanted)
        is_found = positions < np.searchsorted(keys, wanted, "right")
        return order[positions[is_found]], is_found


def _earlier_equals(keys: np.ndarray) -> np.ndarray:
    """For each key, how often it has come before."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _column_order(in_template: Patterns, in_checkpoint: Patterns, part: Part) -> np.ndarray | None:
    """The checkpoint's column for each of the template's, if one order serves all rows of the part."""
    first, last = part.places.min(), part.places.max()
    got = in_template.read(slice(first, last + 1))[part.places - first]
    had = in_checkpoint.read(slice(None))[part.rows]
    order = np.empty(got.shape[1], np.intp)
    order[np.argsort(_exact_keys(got.T), kind="stable")] = np.argsort(_exact_keys(had.T), kind="stable")
    return order if np.array_equal(had[:, order], got) else None
