"""`StoredTensor`: one tensor of a safetensors file, which is mapped into memory when it is read.

The library's own reader parses the header for each opening, and a model with experts has tens of thousands of tensors.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder

_LENGTH_BYTES = 8  # that begin a safetensors file, and give its header's length
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's values are: side by side in a file, to be multiplied by a factor."""

    name: str  # in the file; a part of a stack keeps the stack's
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    factor: float = 1.0
    column_step: int | None = None  # of a matrix that is stored transposed: the values from one column to the next

    def read(self) -> np.ndarray:
        """Mapped, so that only the rows which are used take memory, and only while the array lasts."""
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        if self.column_step is None:
            return self._mapped(math.prod(self.shape)).reshape(self.shape)
        rows, columns = self.shape
        values = self._mapped((columns - 1) * self.column_step + rows)
        return np.ndarray(
            self.shape,
            self.dtype,
            values.view(np.uint8).data,
            strides=(values.itemsize, values.itemsize * self.column_step),
        )

    def _mapped(self, count: int) -> np.ndarray:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "c", self.offset, (count,)))
        except (OSError, ValueError) as error:
            raise _unreadable(self.path, error) from error


def tensors_of(folder: ModelFolder) -> dict[str, StoredTensor]:
    """Those of all its shards, from their headers."""
    tensors = {}
    for path in folder.weights:
        try:
            # safetensors checks the header, but does not tell where a tensor begins.
            with safe_open(path, framework="np") as shard, path.open("rb") as file:
                names = shard.keys()
                header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise _unreadable(path, error) from error
        for name in names:
            entry = header[name]
            if entry["dtype"] not in _DTYPES:
                raise CalibrantError(
                    f"{folder.name} stores {name!r} as {entry['dtype']}, so it is quantized already, and in a way "
                    "that Calibrant does not read. Give the float checkpoint."
                )
            dtype = np.dtype(_DTYPES[entry["dtype"]])
            tensors[name] = StoredTensor(name, path, start + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
    return tensors


def _unreadable(path: Path, error: Exception) -> CalibrantError:
    return CalibrantError(f"{path} cannot be read as safetensors: {error}. Download or save it again.")
