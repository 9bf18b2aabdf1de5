"""Each block format against the library that reads it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant import CalibrantError
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.numerics.codebooks import CODEBOOK_TYPES
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.core.stats import GramStats
from tests.support import correlated_rows, decibels, normal

gguf = pytest.importorskip("gguf")

HESSIAN = Hessian(GramStats.of(correlated_rows(600, 512)))
each_type = pytest.mark.parametrize("name", GGUF_TYPES)


def as_gguf_reads(rounded):
    return gguf.dequantize(rounded.pack(), gguf.GGMLQuantizationType[rounded.format.name.upper()])


def assert_same_bits(first, second):
    np.testing.assert_array_equal(first.view(np.uint32), second.view(np.uint32))


@each_type
def test_gguf_reads_exactly_the_values_that_were_solved_for(name):
    # Blocks of unlike sizes reach every bit of a two-level type's multiples.
    matrix = normal(12, 512) * np.abs(normal(12, 32, seed=1)).repeat(16, axis=1)
    rounded = round_blocks(matrix, GGUF_TYPES[name], HESSIAN)
    assert_same_bits(as_gguf_reads(rounded), rounded.dequantize())
    assert rounded.pack().nbytes == GGUF_TYPES[name].nbytes(matrix.shape)


@each_type
def test_a_type_has_ggufs_block_and_is_as_fine_as_its_bits_allow(name):
    number = GGUF_TYPES[name]
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    assert number.bits_per_weight == 8 * size / weights
    assert [number.fits(columns) for columns in (7, 576, 768)] == [columns % weights == 0 for columns in (7, 576, 768)]
    matrix = normal(8, 512, scale=0.02)
    assert decibels(matrix, as_gguf_reads(round_blocks(matrix, number))) > min(6 * number.bits_per_weight - 8, 70)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_without_data_the_weights_are_closer_than_ggufs_own_rounding_leaves_them(name):
    matrix = normal(32, 256)
    kind = gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    assert decibels(matrix, as_gguf_reads(round_blocks(matrix, GGUF_TYPES[name]))) > decibels(matrix, theirs) + 0.4


@st.composite
def awkward_matrices(draw):
    """Two rows whose runs of 64 are zero, constant, of one sign or mixed, and of any size that float16 reaches."""
    sizes = draw(st.lists(st.sampled_from([0, 1e-42, 1e-20, 1e-7, 1e-4, 1, 300, 65504]), min_size=4, max_size=4))
    noise = normal(16, 64, seed=draw(st.integers(0, 99))).clip(-1, 1)
    shapes = [noise, np.abs(noise), -np.abs(noise), np.ones_like(noise), noise * (np.arange(64) == 5)]
    return (draw(st.sampled_from(shapes)) * np.resize(sizes, (16, 1))).astype(np.float32).reshape(2, 512)


@each_type
@settings(max_examples=12)
@given(matrix=awkward_matrices(), moments=st.sampled_from([None, HESSIAN]))
def test_any_weights_within_float16_are_stored_finite_and_close(name, matrix, moments):
    rounded = round_blocks(matrix, GGUF_TYPES[name], moments)
    values = as_gguf_reads(rounded)
    assert_same_bits(values, rounded.dequantize())
    # A codebook has no zero, so a lone weight among zeros leaves an error in all the others of its block.
    share = 0.8 if GGUF_TYPES[name] in CODEBOOK_TYPES else 0.3
    assert np.linalg.norm(values - matrix.astype(float)) <= share * np.linalg.norm(matrix.astype(float)) + 1e-4


@each_type
def test_zeros_stay_zeros(name):
    assert not as_gguf_reads(round_blocks(np.zeros((3, 512), np.float32), GGUF_TYPES[name], HESSIAN)).any()


@pytest.mark.parametrize("name", ["f16", "q4_0", "q4_k"])
@pytest.mark.parametrize(("value", "cause"), [(7e4, "beyond the 65504"), (np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_weight_that_cannot_be_stored_is_refused(name, value, cause):
    matrix = normal(4, 256)
    matrix[3, 9] = value
    with pytest.raises(CalibrantError, match=cause):
        round_blocks(matrix, GGUF_TYPES[name])


def test_rows_that_do_not_divide_into_blocks_are_refused():
    with pytest.raises(CalibrantError, match=r"576 weights.*q4_k"):
        round_blocks(normal(4, 576), GGUF_TYPES["q4_k"])


@pytest.mark.parametrize("scale_type", ["bfloat16", "float16", "float32"])
@settings(max_examples=12)
@given(matrix=awkward_matrices(), bits=st.sampled_from([4, 8]), group_size=st.sampled_from([32, 128, None]))
def test_groups_have_positive_scales_of_the_checkpoints_type(scale_type, matrix, bits, group_size):
    number = IntegerBlocks.symmetric(bits, group_size, scale_type)
    rounded = round_blocks(matrix, number, HESSIAN)
    scale = rounded.scale.astype(getattr(ml_dtypes, scale_type, scale_type))
    assert (scale.astype(np.float32) > 0).all()

    words = rounded.pack().view("<u4")
    codes = (words[:, :, None] >> np.arange(0, 32, bits)) % 2**bits
    values = (codes.reshape(2, -1, group_size or 512) - 2 ** (bits - 1)) * scale.astype(float)[:, :, None]
    np.testing.assert_array_equal(values.astype(np.float32).reshape(2, 512), rounded.dequantize())
    assert np.linalg.norm(values.reshape(2, 512) - matrix) <= 0.3 * np.linalg.norm(matrix.astype(float)) + 1e-4
    assert number.nbytes(matrix.shape) == words.nbytes + scale.nbytes
