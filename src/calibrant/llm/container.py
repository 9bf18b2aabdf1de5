"""What the walk over a checkpoint's decoder layers needs of the file that it fills.

Tensors go by the checkpoint's own names and layout on this side, whatever the file calls them and however it orders
their rows.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.hub import ModelFolder
from calibrant.llm.shards import Shards

ALL_ROWS = slice(None)


class FloatCheckpoint(Protocol):
    """A float checkpoint, whose tensors are read on demand."""

    @property
    def folder(self) -> ModelFolder:
        """Where its configs and tokenizer are."""

    @property
    def config(self) -> Any:
        """Its config as transformers reads it, with the defaults filled in."""

    @property
    def config_json(self) -> Mapping[str, Any]:
        """The same config as it is written."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor in its files."""

    @property
    def dtypes(self) -> Mapping[str, np.dtype]:
        """The type in which each is stored."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        """Some rows of a tensor, in its stored type or a wider one."""


class MatrixRole(Enum):
    """What a matrix does in the model."""

    LINEAR = "linear"
    EXPERT = "expert"  # one expert's layer, which transformers stacks with the other experts' into one parameter
    EMBEDDING = "embedding"  # also the head, where the two are tied
    HEAD = "head"


@dataclass(frozen=True)
class StorageType:
    """One way to store a matrix.

    Args:
        size: The bytes that its values take in the file.
        format: What to round it to. None leaves it in float, and then nothing needs to be stored.
    """

    size: int
    format: BlockFormat | None


@dataclass(frozen=True)
class Slot:
    """A matrix whose type can be chosen.

    Args:
        name: The checkpoint's name for it.
        shape: Its outputs and inputs.
        role: What it does.
        options: The types that it can take, by name, smallest first. All but experts can stay float.
        fused: Slots that have the same value here must take the same type.
    """

    name: str
    shape: tuple[int, ...]
    role: MatrixRole
    options: Mapping[str, StorageType]
    fused: str


class WrittenModel(Protocol):
    """A finished file or folder, read without the help of anything that wrote it."""

    @property
    def types(self) -> Mapping[str, str]:
        """The type of each slot."""

    @property
    def rounds_inputs(self) -> bool:
        """Whether quantized layers, but for experts, round each token's input to symmetric int8."""

    @property
    def differences(self) -> Sequence[str]:
        """A clause on each thing besides the weights that would make it compute otherwise than the checkpoint."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        """Some rows of any of the model's tensors, as float32."""


class Container(Protocol):
    """A file format, laid out for one checkpoint. `CheckpointFormat.container_for` makes one."""

    @property
    def slots(self) -> Mapping[str, Slot]:
        """The matrices that can be quantized."""

    @property
    def left_in_float(self) -> Mapping[str, str]:
        """The matrices that cannot, each with the reason."""

    @property
    def tied(self) -> bool:
        """Whether the embedding is also the head."""

    @property
    def float_type(self) -> str:
        """The name of the option that leaves a slot in float."""

    @property
    def loader(self) -> str | None:
        """What loads the finished model, if that is not what usually does for the format."""

    def size(self, types: Mapping[str, str]) -> int:
        """The exact bytes of the weights' file, with this type for each slot."""

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        """Keep a finished slot in `shards`. `matrices` are its rows, in one piece or in several."""

    def restore(self, shards: Shards, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        """Some rows of a stored slot, as float32."""

    def finish(self, shards: Shards, types: Mapping[str, str], path: Path, evidence: str = "") -> None:
        """Write the model one tensor at a time, and rename it into place. `shards` stays as it is.

        Args:
            shards: Holds every slot that is not left in float. Other tensors come from the source.
            types: The type of each slot.
            path: The file or folder to write.
            evidence: The figures that are safe to publish, for a format that has a model card.
        """

    def open(self, path: Path) -> WrittenModel:
        """A finished model of this checkpoint."""
