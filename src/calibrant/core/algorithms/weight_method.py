"""`WeightMethod`: a way to round a weight to a format with blocks. `low_bit.DEFAULT_METHOD` is the one in use."""

from typing import Protocol

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.numerics.arrays import Array
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat


class WeightMethod(Protocol):
    def __call__(self, weights: Array, number: ScaledFormat, hessian: Hessian) -> BlockMatrix:
        """Round some rows of a weight so as to lower tr((W - Q) H (W - Q)'). It may run on several threads.

        Args:
            weights: Finite float32 values of shape (rows, inputs), which the format can hold.
            number: The format to round to.
            hessian: H, of the layer's input.
        """
