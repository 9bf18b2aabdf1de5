"""Tells whether the ONNX graphs in a folder were exported from the checkpoint that lies beside them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets safetensors give bfloat16 to NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open

from calibrant.backends.onnx.load import load
from calibrant.errors import CalibrantError

_FLOAT_TYPES = ("F32", "F16", "BF16")
_SHORTEST_SIDE = 2
_FLOAT16_ROUNDING = (1e-3, 1e-7)  # relative and absolute


def is_stale(graphs: Sequence[Path], weights: Sequence[Path]) -> bool:
    """Copying and cloning set files' times at will, so those count only where the two have no matrix in common.

    Exporters rename and transpose matrices, so they are matched by their sides and their diagonals.
    """
    diagonals = defaultdict(list)
    for matrix in _checkpoint_matrices(weights):
        diagonals[_sides(matrix)].append(_diagonal(matrix))
    are_found = [
        any(np.allclose(_diagonal(matrix), diagonal, *_FLOAT16_ROUNDING) for diagonal in diagonals[_sides(matrix)])
        for matrix in _graph_matrices(graphs)
        if _sides(matrix) in diagonals
    ]
    if are_found:
        return not all(are_found)
    return max(file.stat().st_mtime for file in weights) > max(file.stat().st_mtime for file in graphs)


def _checkpoint_matrices(files: Sequence[Path]) -> Iterator[np.ndarray]:
    for file in files:
        try:
            with safe_open(file, framework="np") as shard:
                for name in shard.keys():  # noqa: SIM118, it is no dict
                    header = shard.get_slice(name)
                    if header.get_dtype() in _FLOAT_TYPES and _is_matrix(header.get_shape()):
                        yield shard.get_tensor(name)
        except (SafetensorError, OSError):
            return  # such as a pointer of Git LFS, where only the graphs were fetched


def _graph_matrices(files: Sequence[Path]) -> Iterator[np.ndarray]:
    for file in files:
        try:
            graphs = list(load(file).model.graphs())
        except CalibrantError:
            return  # it is reported when the graph is opened
        for tensor in (value.const_value for graph in graphs for value in graph.initializers.values()):
            if tensor is not None and tensor.dtype.is_floating_point() and _is_matrix(tensor.shape.numpy()):
                yield tensor.numpy()


def _is_matrix(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and min(shape) >= _SHORTEST_SIDE


def _sides(matrix: np.ndarray) -> tuple[int, ...]:
    return tuple(sorted(matrix.shape))


def _diagonal(matrix: np.ndarray) -> np.ndarray:
    return matrix.diagonal().astype(np.float32)
