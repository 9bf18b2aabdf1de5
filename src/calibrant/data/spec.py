"""`InputSpec`: what a model wants for one input, and the check of an array against it."""

from dataclasses import dataclass

import numpy as np

from calibrant.errors import CalibrantError

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # an int is fixed; None as a whole is an unknown rank

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(self.fixed(i) in (None, size) for i, size in enumerate(shape))

    def wrong_shape(self, shape: tuple[int, ...], origin: str) -> CalibrantError:
        wanted = ", ".join(str("?" if size is None else size) for size in self.shape or ())
        return CalibrantError(
            f"{origin}: input {self.name!r} has shape {tuple(shape)}, but the model wants ({wanted}). "
            "Reshape or transpose the data to match."
        )

    def checked(self, array: np.ndarray, origin: str) -> np.ndarray:
        """The array in the model's type. Raises if that would change a value by more than rounding."""
        where = f"{origin}: input {self.name!r}"
        if not self.accepts(array.shape):
            raise self.wrong_shape(array.shape, origin)
        text = array.dtype.kind in "OUST"
        if text != (self.dtype.kind == "O") or array.dtype.kind in "cMm" or array.dtype.names:
            wanted = "strings" if self.dtype.kind == "O" else self.dtype
            raise CalibrantError(f"{where} holds {array.dtype}, but the model wants {wanted}. Convert the data.")
        if text:
            return array.astype(str).astype(object)
        if array.dtype.kind not in "iub" and not np.isfinite(array).all():
            found = "NaN" if np.isnan(array).any() else "infinity"
            raise CalibrantError(f"{where} contains {found}. Repair or remove that sample.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, self.dtype, order="C")
        if array.dtype != self.dtype:
            exact = self.dtype.kind in "iub"
            if not (np.array_equal(converted, array) if exact else np.isfinite(converted).all()):
                raise CalibrantError(f"{where} holds values that {self.dtype} cannot represent. Check the data.")
        return converted
