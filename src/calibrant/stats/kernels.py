"""The compiled loops that touch every activation. They release the GIL, so threads count in parallel."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

DROPPED_BITS = 14  # of a float32, leaving sign, exponent and nine bits of mantissa
BINS = 1 << (32 - DROPPED_BITS)
# Incrementing one counter again and again stalls the CPU, and half of a ReLU's outputs are zero. So zeros are spread
# over the last few bins, which belong to NaN: a tensor that holds NaN is counted again without it.
_ZERO_BINS = 16
_CHUNK, _AHEAD = 128, 1024  # elements

# Reordering sums lets them vectorize; NaN and infinity keep their meaning.
kernel = njit(nogil=True, cache=True, fastmath={"reassoc", "nsz"}, error_model="numpy")


@njit(inline="always")
def _ordered(bits: np.int32) -> np.int32:
    """Maps float32 patterns to integers in the same order, and back: integer min and max vectorize."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer, number = ir.PointerType(ir.IntType(8)), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return types.void(types.uintp), generate


@kernel
def count(values: np.ndarray, table: np.ndarray) -> tuple[float, float, float, float]:
    """Add each value to its bin; return the minimum, the maximum, the sum and the sum of squares."""
    bits, slots = values.view(np.uint32), np.empty(_CHUNK, np.uint32)
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    total = squares = 0.0
    for start in range(0, values.size, _CHUNK):
        size = min(_CHUNK, values.size - start)
        for i in range(size):  # this loop vectorizes, and the counting one cannot
            at = np.uint64(start) + np.uint64(i)
            key, value = _ordered(np.int32(bits[at])), np.float64(values[at])
            low, high = min(low, key), max(high, key)
            total += value
            squares += value * value
            for_zero = np.uint32(np.uint32(i & (_ZERO_BINS - 1)) | np.uint32(BINS - _ZERO_BINS))
            slots[i] = np.uint32(bits[at] >> np.uint32(DROPPED_BITS)) if np.int32(bits[at] & 0x7FFFFFFF) else for_zero
        for line in range(0, _CHUNK, 16):  # memory then delivers while the CPU counts
            _prefetch(np.uintp(values.ctypes.data + 4 * (start + line + _AHEAD)))  # type: ignore[call-arg]
        for i in range(size):
            table[slots[i]] += np.uint32(1)
    ends = np.array([_ordered(low), _ordered(high)], np.int32).view(np.float32)
    return float(ends[0]), float(ends[1]), total, squares


@kernel
def drain(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Empty the counters, returning the used bins in order of value, their counts, and the number of zeros."""
    zeros = int(table[-_ZERO_BINS:].sum())
    table[-_ZERO_BINS:] = 0
    half, page = BINS // 2, 512
    used = np.zeros(BINS // page, np.bool_)
    words = table.view(np.uint64).reshape(used.size, -1)
    for index in range(used.size):
        any_bit = np.uint64(0)
        for i in range(words.shape[1]):
            any_bit |= words[index, i]
        used[index] = any_bit != 0
    bins, counts = np.empty(used.sum() * page, np.int32), np.empty(used.sum() * page, np.int64)
    found = 0
    for first in range(-half, half, page):
        if used[(first if first >= 0 else half + ~first) // page]:
            for ordered in range(first, first + page):
                slot = np.uint32(ordered if ordered >= 0 else half + ~ordered)
                bins[found], counts[found] = ordered, table[slot]
                found += counts[found] != 0
                table[slot] = 0
    return bins[:found], counts[:found], zeros


@kernel
def add_sparse(
    bins: np.ndarray, counts: np.ndarray, more_bins: np.ndarray, more_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of two histograms, each given as ascending bins and their counts."""
    size = bins.size + more_bins.size
    all_bins, all_counts = np.empty(size, np.int32), np.empty(size, np.int64)
    i = j = found = 0
    while i < bins.size and j < more_bins.size:
        first, second = bins[i] <= more_bins[j], more_bins[j] <= bins[i]
        all_bins[found] = min(bins[i], more_bins[j])
        all_counts[found] = counts[i] * first + more_counts[j] * second
        i, j, found = i + first, j + second, found + 1
    return (
        np.concatenate((all_bins[:found], bins[i:], more_bins[j:])),
        np.concatenate((all_counts[:found], counts[i:], more_counts[j:])),
    )


@kernel
def channel_extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and maximum along the middle axis of a 3-D array. NaN counts as beyond infinity."""
    bits = values.view(np.int32)
    outer, channels, inner = values.shape
    low, high = np.full(channels, 2**31 - 1, np.int32), np.full(channels, -(2**31), np.int32)
    for i in range(outer):
        if inner == 1:
            row = bits[i].reshape(channels)
            for c in range(channels):
                key = _ordered(row[c])
                low[c], high[c] = min(low[c], key), max(high[c], key)
            continue
        for c in range(channels):
            run, least, most = bits[i, c], low[c], high[c]
            for j in range(inner):
                key = _ordered(run[j])
                least, most = min(least, key), max(most, key)
            low[c], high[c] = least, most
    for c in range(channels):
        low[c], high[c] = _ordered(low[c]), _ordered(high[c])
    return low.view(np.float32), high.view(np.float32)


@kernel
def patches(values: np.ndarray, samples: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """For each sample, every channel's values at its taps along the last axis. A tap of -1 reads padding."""
    channels, width = values.shape[1], taps.shape[1]
    rows = np.empty((len(samples), channels * width), np.float32)
    for row in range(len(samples)):
        for c in range(channels):
            plane = values[samples[row], c]
            for t in range(width):
                rows[row, c * width + t] = plane[taps[row, t]] if taps[row, t] >= 0 else 0
    return rows


@kernel
def row_keys(seed: np.uint64, rows: int, below: np.uint64) -> tuple[np.ndarray, np.ndarray]:
    """The row numbers whose hash (SplitMix64) is at most `below`, and those hashes."""
    keys = np.empty(rows, np.uint64)
    for row in range(rows):
        key = seed + np.uint64(row + 1) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys[row] = key ^ (key >> np.uint64(31))
    chosen = np.nonzero(keys <= below)[0]
    return chosen, keys[chosen]
