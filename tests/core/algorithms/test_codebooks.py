"""The search in codebooks, against trying every vector that a type can store."""

from itertools import product

import numpy as np
import pytest

from calibrant.core.algorithms.block_gptq import block_gptq
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.algorithms.nearest_vectors import nearest_vectors
from calibrant.core.numerics.codebooks import CODEBOOK_TYPES
from calibrant.core.stats import GramStats
from tests.support import normal

pytest.importorskip("gguf")
each_type = pytest.mark.parametrize("number", CODEBOOK_TYPES, ids=lambda number: number.name)


def least_cost(number, steps, importance):
    signs = np.array(list(product((1, -1), repeat=8)))
    signs = signs[signs.prod(axis=1) > 0] if number.has_even_signs else signs
    size = number.codebook.shape[1]
    misses = (signs * steps).reshape(len(signs), -1, 1, size) - number.codebook
    return (importance.reshape(-1, 1, size) * misses**2).sum(axis=3).min(axis=2).sum(axis=1).min()


@each_type
def test_the_vector_that_is_found_is_nearly_the_best_of_all(number):
    steps = normal(60, 8) * np.float32(np.sqrt(np.mean(number.codebook**2)))
    importance = np.exp(normal(60, 8, seed=1, scale=0.7))
    found = (importance * (steps - nearest_vectors(number, steps, importance)) ** 2).sum()
    assert 0.999 < found / sum(least_cost(number, *row) for row in zip(steps, importance, strict=True)) < 1.04


@each_type
def test_error_is_fed_back_between_the_vectors_of_one_block(number):
    """Each input is nearly that of the place eight further on, and no block is like another."""
    halves = normal(2048, 16, 1, 8) + normal(2048, 16, 2, 8, seed=1, scale=0.2)
    rows = halves.reshape(2048, 256)
    matrix = normal(32, 256, seed=2)
    hessian = Hessian(GramStats.of(rows))

    def error(*arguments, **options):
        return np.sum((rows @ (matrix - round_blocks(matrix, number, *arguments, **options).dequantize()).T) ** 2)

    assert error(hessian) < error(hessian, method=block_gptq) < 0.85 * error()
