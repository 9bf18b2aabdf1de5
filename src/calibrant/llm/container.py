"""What the walk over a checkpoint's decoder layers needs of the file that it fills.

Tensors go by the checkpoint's own names and layout on this side, whatever the file calls them and however it orders
their rows.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from calibrant.core.numerics.arrays import Array, beside
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder
from calibrant.llm.shards import Shards

ALL_ROWS = slice(None)

InputRounding = Callable[[Array], Array]
"""What a runtime's kernel makes of a matrix's input before it multiplies. It takes and gives float32 tensors."""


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
        input_rounding: What comes with this type, unlike with the others.
        is_mixed: A mix may choose it. Otherwise it is only for those who name it.
    """

    size: int
    format: BlockFormat | None
    input_rounding: InputRounding | None = None
    is_mixed: bool = True


@dataclass(frozen=True)
class Slot:
    """A matrix whose type can be chosen.

    Args:
        name: The checkpoint's name for it.
        shape: Its outputs and inputs.
        role: What it does.
        options: The types that it can take, by name, smallest first.
        fused: Slots that have the same value here must take the same type.
        column_order: The checkpoint's column for each of the file's, where they differ. Blocks run along the latter.
    """

    name: str
    shape: tuple[int, ...]
    role: MatrixRole
    options: Mapping[str, StorageType]
    fused: str
    column_order: np.ndarray | None = field(default=None, compare=False)

    def in_stored_order(self, rows: Array) -> Array:
        """Rows of the matrix or of its input, with the columns as the file has them."""
        return rows if self.column_order is None else rows[:, beside(rows, self.column_order)]

    def in_own_order(self, rows: Array) -> Array:
        """The reverse."""
        return rows if self.column_order is None else rows[:, beside(rows, np.argsort(self.column_order))]


class WrittenModel(Protocol):
    """A finished file or folder, read without the help of anything that wrote it."""

    @property
    def types(self) -> Mapping[str, str]:
        """The type of each slot."""

    @property
    def input_roundings(self) -> Mapping[str, InputRounding]:
        """Of each matrix whose input the runtime rounds."""

    @property
    def unread(self) -> str | None:
        """Names the rounded tensors that `read` leaves out, since the checkpoint has no place for them."""

    @property
    def differences(self) -> Sequence[str]:
        """A clause on each thing besides the weights that would make it compute otherwise than the checkpoint."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        """Some rows of any of the model's tensors, as float32."""


class NeedsTemplate(CalibrantError):
    """The model has something that only its runtime's own converter can lay out. The message is that feature."""


class ServerError(CalibrantError):
    """The runtime did not run a file. The message is a clause."""


class Speed(NamedTuple):
    """In tokens a second."""

    prompt: float
    answer: float


class Server(Protocol):
    """A finished model in the runtime that serves it. Each method may raise a `ServerError`."""

    @property
    def name(self) -> str:
        """The runtime's."""

    def tokens(self, text: str) -> list[int]:
        """Those that it makes of a prompt."""

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """At each place of one window."""

    def speed(self) -> Speed:
        """On this machine."""


class Container(Protocol):
    """A file format, laid out for one checkpoint. `CheckpointFormat.container_for` makes one."""

    @property
    def slots(self) -> Mapping[str, Slot]:
        """The matrices that can be quantized."""

    @property
    def left_in_float(self) -> Mapping[str, str]:
        """The matrices that cannot, each with the reason."""

    @property
    def float_type(self) -> str:
        """The name of the option that leaves a slot in float."""

    def loader(self, types: Mapping[str, str]) -> str | None:
        """The Python that loads the finished model, with {text} for its path, if that depends on the model."""

    @property
    def facts(self) -> Sequence[tuple[str, str]]:
        """Rows for the result's table, on what else the finished model needs."""

    def size(self, types: Mapping[str, str]) -> int:
        """The exact bytes of the weights' file, with this type for each slot."""

    def number_format(self, name: str, type_name: str) -> BlockFormat | None:
        """What to round a slot to: the option's format, with any scale that is set for the whole tensor."""

    def float_rows(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        """Some of a slot's outputs, as they are before rounding."""

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        """Keep a finished slot in `shards`. `matrices` are its rows `in_stored_order`, in one piece or in several."""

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
