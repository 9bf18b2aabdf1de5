"""Reads a GGUF file's tensors back under their checkpoint's names, through the `gguf` package's own dequantization."""

from __future__ import annotations

from pathlib import Path

import gguf
import numpy as np

from calibrant.core.stats import as_float32
from calibrant.errors import CalibrantError, some_names
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint
from calibrant.llm.gguf.header import ggml_type, read_header
from calibrant.llm.gguf.kernels import input_rounding
from calibrant.llm.gguf.layout import GgufLayout


class WrittenGguf:
    """A GGUF file, by any writer, of a known checkpoint. See `WrittenModel`.

    Args:
        path: The file.
        layout: The tensors that it must hold.
        source: The checkpoint. It stands in for the small tensors that a template holds in a form of llama.cpp's own.
    """

    def __init__(self, path: Path, layout: GgufLayout, source: FloatCheckpoint) -> None:
        header = read_header(path)
        self._stored = header.tensors
        self._layout = layout
        self._source = source
        self._places = layout.places_of()
        for tensor in layout.tensors:
            stored = self._stored.get(tensor.name)
            if tensor.parts and (stored is None or stored.info.shape != tensor.shape):
                raise CalibrantError(
                    f"{path} has no {tensor.name} of the shape {tensor.shape}. Give a file made from this model."
                )
        self.types = {name: self._stored[self._places[name][0][0].name].info.type for name in layout.matrices}
        roundings = {name: input_rounding(type_name) for name, type_name in self.types.items()}
        self.input_roundings = {name: rounding for name, rounding in roundings.items() if rounding}
        self.differences = list(layout.differences(header))
        unmatched = [name for name in layout.matrices if name not in source.shapes and self.types[name] != "f16"]
        self.unread = some_names(unmatched, 1) if unmatched else None

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        if name not in self._places:
            return as_float32(self._source.read(name, rows))
        matrix = self._layout.matrices.get(name)
        if matrix is None:
            ((tensor, part),) = self._places[name]
            return self._dequantized(tensor.name, ALL_ROWS)[0, np.argsort(part.rows)][rows]
        values = np.empty(matrix.shape, np.float32)
        is_missing = np.ones(len(values), bool)
        columns = ALL_ROWS if matrix.column_order is None else np.argsort(matrix.column_order)
        for tensor, part in self._places[name]:
            values[part.rows] = self._dequantized(tensor.name, part.places)[:, columns]
            is_missing[part.rows] = False
        if is_missing.any():  # as the rows of an embedding that is longer than the vocabulary
            values[is_missing] = matrix.read(ALL_ROWS)[is_missing]
        return (values.T if matrix.is_transposed else values)[rows]

    def _dequantized(self, file_name: str, places: np.ndarray | slice) -> np.ndarray:
        stored = self._stored[file_name]
        return gguf.dequantize(stored.read()[places], ggml_type(stored.info.type))
