"""Finished tensors, kept in a work folder until the model is put together, so that a killed run loses at most one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from calibrant.errors import CalibrantError
from calibrant.support.files import atomic_write

_FORMAT_VERSION = "1"
_SUFFIX = ".part"
_VALUES = "values"  # the type, and the one array, of a tensor that stays float
_INPUT_PEAK = "input peak"


@dataclass(frozen=True)
class Shards:
    """One safetensors file for each tensor, renamed into place.

    Args:
        folder: Where they are. Its owner decides whether what it holds belongs to this run, and removes it.
    """

    folder: Path

    def put(self, name: str, type_name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Keep the arrays that make up a tensor of this type, in place of any kept before."""
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        with atomic_write(self._file(name)) as temporary:
            try:
                save_file(contiguous, temporary, {"format_version": _FORMAT_VERSION, "type": type_name})
            except SafetensorError as error:
                raise OSError(str(error)) from error

    def put_values(self, name: str, values: np.ndarray) -> None:
        """Keep new values for a tensor that stays float, such as a norm that took a gain."""
        self.put(name, _VALUES, {_VALUES: values.astype(np.float32)})

    def put_input_peak(self, name: str, peak: float) -> None:
        """Keep the largest magnitude that a matrix's input had."""
        self.put_values(f"{name} {_INPUT_PEAK}", np.array([peak]))

    def input_peak(self, name: str) -> float | None:
        peak = self.values(f"{name} {_INPUT_PEAK}")
        return None if peak is None else float(peak[0])

    def get(self, name: str, key: str, rows: slice = slice(None)) -> np.ndarray:
        """Some rows of one of a tensor's arrays."""
        with safe_open(self._file(name), "numpy") as part:
            array = part.get_slice(key)
            start, stop, _ = rows.indices(array.get_shape()[0])
            return array[start:stop]

    def values(self, name: str) -> np.ndarray | None:
        """What `put_values` kept for a tensor, if anything."""
        return self.get(name, _VALUES) if self.type_of(name) == _VALUES else None

    def type_of(self, name: str) -> str | None:
        """The type that a tensor was kept in. None if it is missing, damaged or of another format version."""
        try:
            with safe_open(self._file(name), "numpy") as part:
                metadata = part.metadata() or {}
        except (FileNotFoundError, SafetensorError):
            return None
        return metadata.get("type") if metadata.get("format_version") == _FORMAT_VERSION else None

    def types(self) -> dict[str, str]:
        """The type of every quantized tensor that is safely kept."""
        names = [unquote(file.stem) for file in sorted(self.folder.glob(f"*{_SUFFIX}"))]
        return {name: found for name in names if (found := self.type_of(name)) and found != _VALUES}

    def stored_type(self, name: str) -> str:
        """The type of a tensor that must be there."""
        found = self.type_of(name)
        if found is None:
            raise CalibrantError(f"{self.folder} has lost {name!r}. Run the quantization again.")
        return found

    def require(self, name: str, type_name: str) -> None:
        """Raise unless the tensor is kept in this type."""
        if self.stored_type(name) != type_name:
            raise CalibrantError(f"{self.folder} has no {type_name} version of {name!r}. Run the quantization again.")

    def _file(self, name: str) -> Path:
        return self.folder / f"{quote(name, safe='')}{_SUFFIX}"
