"""The compiled loops that touch every activation.

A value's *slot* in the table of counters is the top 18 bits of its float32 pattern: the sign, the exponent and nine
bits of mantissa. Its *bin* is the same for a positive value, and `~b` for the negative of a value in bin `b`, so that
bins ascend as values do.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from calibrant.core.stats.compiling import kernel

# Each bit kept halves a percentile's error and doubles the table, which at 1 MiB still suits a core's cache.
# Files store bins, so this number is part of their format.
DROPPED_BITS = 14
BINS = 1 << (32 - DROPPED_BITS)

_MAGNITUDE_BITS = 0x7FFFFFFF
_INT32_MAX = 2**31 - 1
_INT32_MIN = -(2**31)

# Incrementing one counter again and again stalls the CPU, and half of a ReLU's outputs are zero. So zeros are spread
# over the last few slots, which belong to NaN: a tensor that holds NaN is counted again without it.
_ZERO_SLOTS = 16
_CHUNK = 128  # values whose slots are worked out together, before they are counted one by one
_PREFETCH_DISTANCE = 1024  # values; far enough for memory to answer, near enough to be still in the cache
_CACHE_LINE = 16  # values
_PAGE = 512  # slots, those of one sign and exponent; most pages stay empty and are skipped whole


@njit(inline="always")
def _ordered(bits: np.int32) -> np.int32:
    """Map a float32 pattern to an integer in the same order, or back. Integer min and max vectorize."""
    return np.int32(bits ^ ((bits >> 31) & _MAGNITUDE_BITS))


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the CPU to start loading an address. It is only a hint, so the address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.PointerType(ir.IntType(8))
        number = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        for_reading = number(0)
        into_every_cache = number(3)
        as_data = number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, into_every_cache, as_data])

    return types.void(types.uintp), generate


@kernel
def count(values: np.ndarray, table: np.ndarray) -> tuple[float, float, float, float]:
    """Add each float32 value to its slot; return the minimum, the maximum, the sum and the sum of squares."""
    bits = values.view(np.uint32)
    slots = np.empty(_CHUNK, np.uint32)
    low = np.int32(_INT32_MAX)
    high = np.int32(_INT32_MIN)
    total = 0.0
    squares = 0.0
    for start in range(0, values.size, _CHUNK):
        size = min(_CHUNK, values.size - start)
        # This loop vectorizes, and the counting one cannot. Unsigned indices spare it the check for negative ones.
        for i in range(size):
            at = np.uint64(start) + np.uint64(i)
            key = _ordered(np.int32(bits[at]))
            low = min(low, key)
            high = max(high, key)
            value = np.float64(values[at])
            total += value
            squares += value * value
            zero_slot = np.uint32(np.uint32(i & (_ZERO_SLOTS - 1)) | np.uint32(BINS - _ZERO_SLOTS))
            magnitude = np.int32(bits[at] & _MAGNITUDE_BITS)
            slots[i] = np.uint32(bits[at] >> np.uint32(DROPPED_BITS)) if magnitude else zero_slot
        # Memory then delivers while the CPU counts.
        for line in range(0, _CHUNK, _CACHE_LINE):
            address = values.ctypes.data + 4 * (start + line + _PREFETCH_DISTANCE)
            _prefetch(np.uintp(address))  # type: ignore[call-arg]
        for i in range(size):
            table[slots[i]] += np.uint32(1)
    # Viewing the two scalars directly would stop the first loop from vectorizing.
    patterns = np.empty(2, np.int32)
    patterns[0] = _ordered(low)
    patterns[1] = _ordered(high)
    extremes = patterns.view(np.float32)
    return float(extremes[0]), float(extremes[1]), total, squares


@njit(inline="always")
def _slot(bin_number: int) -> int:
    return bin_number if bin_number >= 0 else BINS // 2 + ~bin_number


@kernel
def drain(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Empty the table. Return the bins in use in ascending order, their counts, and the number of zeros."""
    zeros = 0
    for slot in range(BINS - _ZERO_SLOTS, BINS):
        zeros += np.int64(table[slot])  # type: ignore[assignment]
        table[slot] = 0

    pages = BINS // _PAGE
    words = table.view(np.uint64).reshape(pages, -1)
    is_used = np.empty(pages, np.int32)
    used_pages = 0
    for page in range(pages):
        any_bit = np.uint64(0)
        for i in range(words.shape[1]):
            any_bit |= words[page, i]
        is_used[page] = any_bit != 0
        used_pages += is_used[page]

    bins = np.empty(used_pages * _PAGE, np.int32)
    counts = np.empty(used_pages * _PAGE, np.int64)
    found = 0
    for first in range(-BINS // 2, BINS // 2, _PAGE):
        if not is_used[_slot(first) // _PAGE]:
            continue
        for bin_number in range(first, first + _PAGE):
            at = np.uint32(_slot(bin_number))
            # Every bin is written, and the next overwrites an empty one: a branch here would be mispredicted.
            bins[found] = bin_number
            counts[found] = table[at]
            found += counts[found] != 0
            table[at] = 0
    return bins[:found], counts[:found], zeros


@kernel
def add_sparse(
    bins: np.ndarray, counts: np.ndarray, more_bins: np.ndarray, more_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of two histograms, each given as ascending bins and their counts. It is a view of longer arrays."""
    all_bins = np.empty(bins.size + more_bins.size, np.int32)
    all_counts = np.empty(bins.size + more_bins.size, np.int64)
    i = 0
    j = 0
    found = 0
    while i < bins.size and j < more_bins.size:
        # Each is 0 or 1, and both are 1 for a bin in common. Arithmetic on them avoids mispredicted branches.
        from_first = bins[i] <= more_bins[j]
        from_second = more_bins[j] <= bins[i]
        all_bins[found] = min(bins[i], more_bins[j])
        all_counts[found] = counts[i] * from_first + more_counts[j] * from_second
        i += from_first
        j += from_second
        found += 1
    for rest in range(i, bins.size):
        all_bins[found] = bins[rest]
        all_counts[found] = counts[rest]
        found += 1
    for rest in range(j, more_bins.size):
        all_bins[found] = more_bins[rest]
        all_counts[found] = more_counts[rest]
        found += 1
    return all_bins[:found], all_counts[:found]


@kernel
def channel_extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and maximum along the middle axis of a 3-D float32 array. NaN counts as beyond infinity."""
    bits = values.view(np.int32)
    outer, channels, inner = values.shape
    low = np.empty(channels, np.int32)
    high = np.empty(channels, np.int32)
    for c in range(channels):
        low[c] = _INT32_MAX
        high[c] = _INT32_MIN
    for i in range(outer):
        # The innermost loop must run along memory to vectorize: over the channels if they come last.
        if inner == 1:
            row = bits[i].reshape(channels)
            for c in range(channels):
                key = _ordered(row[c])
                low[c] = min(low[c], key)
                high[c] = max(high[c], key)
            continue
        for c in range(channels):
            run = bits[i, c]
            least = low[c]
            most = high[c]
            for j in range(inner):
                key = _ordered(run[j])
                least = min(least, key)
                most = max(most, key)
            low[c] = least
            high[c] = most
    for c in range(channels):
        low[c] = _ordered(low[c])
        high[c] = _ordered(high[c])
    return low.view(np.float32), high.view(np.float32)


@kernel
def patches(values: np.ndarray, samples: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Cut patches from an array of (samples, channels, positions).

    Patch `i` comes from `samples[i]`, and holds every channel's values at the positions `taps[i]`. A position of -1
    reads padding, which is zero.
    """
    channels = values.shape[1]
    width = taps.shape[1]
    rows = np.empty((len(samples), channels * width), np.float32)
    for row in range(len(samples)):
        for c in range(channels):
            plane = values[samples[row], c]
            for t in range(width):
                rows[row, c * width + t] = plane[taps[row, t]] if taps[row, t] >= 0 else 0
    return rows


@kernel
def row_keys(seed: np.uint64, keys: np.ndarray) -> None:
    """Fill `keys` with the outputs of SplitMix64 (Steele, Lea and Flood 2014) for this seed."""
    for row in range(keys.size):
        key = seed + np.uint64(row + 1) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys[row] = key ^ (key >> np.uint64(31))
