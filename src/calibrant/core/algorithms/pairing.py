"""Keeps int8 weights from saturating on x86 CPUs without VNNI.

Their kernels add two neighbouring uint8 x int8 products in 16 bits. Since 255 * 128 < 2**15, that cannot overflow if
the two codes sum to at most 128 in magnitude, which costs far less precision than giving up a whole bit.
"""

import numpy as np

PAIR_LIMIT = 128


def partners(width: int, taps: int = 1, within_taps: bool = False) -> np.ndarray:
    """For each column, the one that shares its 16-bit sum, or -1.

    Columns list all taps of one channel, then of the next; the kernels walk them the other way round. ONNX Runtime's
    pair the last channel of one tap with the first of the next. OpenVINO's stay `within_taps`, and leave it alone.
    """
    by_tap = np.arange(width).reshape(-1, taps).T
    runs = by_tap if within_taps else by_tap.reshape(1, width)
    paired = runs[:, : runs.shape[1] // 2 * 2].ravel()
    partner = np.full(width, -1)
    partner[paired[0::2]] = paired[1::2]
    partner[paired[1::2]] = paired[0::2]
    return partner


def largest_pair(matrix: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """The largest magnitude of a pair's sum, in each row."""
    firsts = np.flatnonzero(partner > np.arange(len(partner)))
    sums = matrix.take(firsts, 1).astype(np.float32, copy=False)
    sums += matrix.take(partner[firsts], 1)
    return np.abs(sums, out=sums).max(axis=1, initial=0)
