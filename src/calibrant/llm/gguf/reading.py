"""Reads a GGUF file's tensors back under their checkpoint's names, through the `gguf` package's own dequantization."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from calibrant.errors import CalibrantError
from calibrant.llm.container import ALL_ROWS
from calibrant.llm.gguf.checking import ROPE_DIVISORS
from calibrant.llm.gguf.families import GgufTensor
from calibrant.support.files import existing_file


def file_order(entry: GgufTensor) -> np.ndarray:
    """The checkpoint's row for each row of the file. Within a head, the rows of its two halves take turns."""
    rows = np.arange(entry.shape[0])
    if not entry.interleaved_heads:
        return rows
    return rows.reshape(entry.interleaved_heads, 2, -1).swapaxes(1, 2).ravel()


@dataclass(frozen=True)
class _Location:
    """Where a tensor's bytes are, and what they mean."""

    offset: int
    size: int
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType


class WrittenGguf:
    """A GGUF file, by any writer, of a known checkpoint. See `Written`.

    Args:
        path: The file.
        entries: The tensors that it must hold.
        check_keys: Tells how its keys differ from the checkpoint's.
    """

    rounds_inputs = False

    def __init__(
        self, path: Path, entries: Sequence[GgufTensor], check_keys: Callable[[gguf.GGUFReader], Iterable[str]]
    ) -> None:
        self._path = existing_file(path)
        self._entries = {entry.name: entry for entry in entries}
        reader = _opened(self._path)
        self._locations = _locations(reader)
        for entry in entries:
            location = self._locations.get(entry.file_name)
            if location is None or location.shape != entry.shape:
                raise CalibrantError(
                    f"{path} has no {entry.file_name} of the shape {entry.shape}. Give a file made from this model."
                )
        self.types = {entry.name: self._locations[entry.file_name].type.name.lower() for entry in entries if entry.role}
        others = self._locations.keys() - {entry.file_name for entry in entries} - {ROPE_DIVISORS}
        self.differences = [
            *check_keys(reader),
            *(f"the checkpoint has no tensor like its {name}" for name in sorted(others)),
        ]

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        entry = self._entries[name]
        location = self._locations[entry.file_name]
        count = entry.shape[0]
        # A map of its own for each read, so that the pages of earlier tensors do not stay in memory.
        stored = np.memmap(self._path, np.uint8, "r", location.offset, (count, location.size // count))
        packed = np.asarray(stored[np.argsort(file_order(entry))[rows]])
        return gguf.dequantize(packed, location.type).reshape(-1, *entry.shape[1:])


def _opened(path: Path) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise CalibrantError(f"{path} is damaged or is not a GGUF file: {error}. Write it again.") from error


def _locations(reader: gguf.GGUFReader) -> dict[str, _Location]:
    return {
        tensor.name: _Location(
            tensor.data_offset, tensor.n_bytes, tuple(reversed(tensor.shape.tolist())), tensor.tensor_type
        )
        for tensor in reader.tensors
    }
