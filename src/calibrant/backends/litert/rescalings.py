"""A model's record of the tensors whose channels were rescaled, so that they can still be compared with float.

It counts against the size of models for microcontrollers, so it is binary. Each entry has the numbers of its tensors
and channels, a 32-bit hash of each tensor's name, and a bfloat16 gain for each channel, all little-endian.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np
import xxhash

from calibrant.backends.litert.graph import Graph
from calibrant.graph.planning.entries import Rescaling

_KEY = b"calibrant.rescalings.v1"
_COUNTS = struct.Struct("<II")
_HASH = np.dtype("<u4")


def with_rescalings(graph: Graph, rescalings: Sequence[Rescaling]) -> Graph:
    """The graph with the record among its metadata, if there is anything to record."""
    record = b""
    for rescaling in rescalings:
        hashes = np.array([_hash(name) for name in rescaling.tensors if name in graph.tensors], _HASH)
        gain = rescaling.transform.gain.astype(ml_dtypes.bfloat16)
        record += _COUNTS.pack(hashes.size, gain.size) + hashes.tobytes() + gain.tobytes()
    return replace(graph, metadata={**graph.metadata, _KEY: record}) if record else graph


def recorded_gains(graph: Graph) -> dict[str, np.ndarray]:
    """The gains along the last axis of each tensor that has any. A damaged record counts as none."""
    record = graph.metadata.get(_KEY, b"")
    by_hash: dict[int, np.ndarray] = {}
    offset = 0
    try:
        while offset < len(record):
            tensors, channels = _COUNTS.unpack_from(record, offset)
            hashes = np.frombuffer(record, _HASH, tensors, offset + _COUNTS.size)
            gain = np.frombuffer(record, ml_dtypes.bfloat16, channels, offset + _COUNTS.size + hashes.nbytes)
            by_hash |= dict.fromkeys(hashes.tolist(), gain.astype(np.float32))
            offset += _COUNTS.size + hashes.nbytes + gain.nbytes
    except (struct.error, ValueError):
        return {}
    gains = {name: by_hash[_hash(name)] for name in graph.tensors if _hash(name) in by_hash}
    return {name: gain for name, gain in gains.items() if graph.tensors[name].shape[-1:] == gain.shape}


def _hash(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode())
