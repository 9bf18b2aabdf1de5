"""`InputSpec`: what a model wants for one input, and the check of an array against it."""

from dataclasses import dataclass, field

import numpy as np

from calibrant.data.declared import Declared
from calibrant.errors import CalibrantError

Feed = dict[str, np.ndarray]


def batch_rows(feed: Feed) -> int:
    """The length of a batch's first axis, with any rows that only fill it up."""
    return next((len(array) for array in feed.values() if array.ndim), 1)


@dataclass(frozen=True)
class State:
    """Marks an input that can take its value from an output of the previous call."""

    output: str  # the one that gives its next value
    is_certain: bool  # its name or its use says that it is a state; otherwise only its shape fits


@dataclass(frozen=True)
class InputSpec:
    """The name, type and shape of one of a model's inputs."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # an int is fixed; None as a whole is an unknown rank
    is_cache: bool = False  # declared by a config to be part of a decoder's cache, whatever its name
    declared: Declared = field(default_factory=Declared)
    state: State | None = None
    model_keeps_state: bool = False  # inside itself, from one call to the next
    signature: str = ""  # the entry point that it belongs to, unless that is the model's first

    def fixed(self, axis: int) -> int | None:
        """The size of this axis, if the model fixes it."""
        if not self.shape or axis >= len(self.shape):
            return None
        size = self.shape[axis]
        return size if isinstance(size, int) else None

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(self.fixed(axis) in (None, size) for axis, size in enumerate(shape))

    def wrong_shape(self, shape: tuple[int, ...], origin: str) -> CalibrantError:
        wanted = ", ".join(str("?" if size is None else size) for size in self.shape or ())
        return CalibrantError(
            f"{origin}: input {self.name!r} has shape {tuple(shape)}, but the model wants ({wanted}). "
            "Reshape or transpose the data to match."
        )

    def checked(self, array: np.ndarray, origin: str) -> np.ndarray:
        """The array in the model's type. Raises if that would change a value by more than rounding."""
        if not self.accepts(array.shape):
            raise self.wrong_shape(array.shape, origin)
        where = f"{origin}: input {self.name!r}"
        wants_text = self.dtype.kind == "O"
        is_text = array.dtype.kind in "OUST"
        is_exotic = array.dtype.kind in "cMm" or array.dtype.names  # complex numbers, times or records
        if is_text != wants_text or is_exotic:
            wanted = "strings" if wants_text else self.dtype
            raise CalibrantError(f"{where} holds {array.dtype}, but the model wants {wanted}. Convert the data.")
        if is_text:
            return array.astype(str).astype(object)
        return self._as_numbers(array, where)

    def _as_numbers(self, array: np.ndarray, where: str) -> np.ndarray:
        if array.dtype.kind not in "iub" and not np.isfinite(array).all():
            found = "NaN" if np.isnan(array).any() else "infinity"
            raise CalibrantError(f"{where} contains {found}. Repair or remove that sample.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, self.dtype, order="C")
        if array.dtype == self.dtype:
            return converted
        is_integer = self.dtype.kind in "iub"
        fits = np.array_equal(converted, array) if is_integer else np.isfinite(converted).all()
        if not fits:
            raise CalibrantError(f"{where} holds values that {self.dtype} cannot represent. Check the data.")
        return converted
