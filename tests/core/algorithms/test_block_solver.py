"""Each step of the solver for block formats, judged by the layer's output on rows that it has not seen."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant import CalibrantError, Scheme
from calibrant.core.algorithms.block_gptq import block_gptq
from calibrant.core.algorithms.damping import STRONG
from calibrant.core.algorithms.descent import Descent
from calibrant.core.algorithms.gptq import Span
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import estimated_error, round_blocks, round_low_bit
from calibrant.core.algorithms.scale_search import best_rounding, round_span
from calibrant.core.numerics.blocks import Scales
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.core.stats import GramStats
from tests.support import decibels, normal

MATRIX = normal(96, 256)
Q4_0 = GGUF_TYPES["q4_0"]


def text(count, kind=0, seed=0):
    """Rows that mostly lie in a few directions, which differ for each kind."""
    return normal(count, 64, seed=seed + 10) @ normal(64, 256, seed=kind + 100) + normal(count, 256, seed=seed + 20)


CALIBRATION = text(4096)
HELD_OUT = text(1024, seed=1)
HESSIAN = Hessian(GramStats.of(CALIBRATION))


def quality(rounded, rows=HELD_OUT):
    return decibels(rows @ MATRIX.T, rows @ rounded.dequantize().T)


@pytest.mark.parametrize(
    "number",
    [
        *(
            GGUF_TYPES[name]
            for name in (
                "q4_1",
                "iq4_nl",
                "q4_k",
                "q6_k",
                "q2_k",
                "mxfp4",
                "iq3_s",
                "iq3_xxs",
                "iq2_s",
                "iq2_xs",
                "iq2_xxs",
            )
        ),
        IntegerBlocks.symmetric(4, 128),
        IntegerBlocks.symmetric(8),
    ],
    ids=lambda number: number.name,
)
def test_correlations_keep_the_output_closer(number):
    assert quality(round_blocks(MATRIX, number, HESSIAN)) > quality(round_blocks(MATRIX, number)) + 1.8


@pytest.mark.parametrize("block_size", [32, 256])
def test_before_the_descent_the_codes_are_gptqs_for_the_scales_found(monkeypatch, block_size):
    monkeypatch.setattr("calibrant.core.algorithms.descent._descended", lambda rounded, *_: rounded)
    hessian = Hessian(HESSIAN.gram)
    grid, codes = round_low_bit(MATRIX, hessian, Scheme("int4", granularity="block", block_size=block_size))

    shrunk = HESSIAN.gram.gram.astype(float)
    np.fill_diagonal(shrunk, STRONG.diagonal(np.diag(shrunk), len(CALIBRATION)))
    order = np.concatenate(hessian.blocks(block_size))[::-1]
    upper = np.linalg.cholesky(np.linalg.inv(shrunk[np.ix_(order, order)])).T
    weights = MATRIX.astype(float)
    for position, column in enumerate(order):
        error = (weights[:, column] - grid.snap(weights)[:, column]) / upper[position, position]
        weights[:, order[position:]] -= np.outer(error, upper[position, position:])
    assert np.all(codes == grid.quantize(weights), axis=1).mean() > 0.95  # float32 may break a tie the other way


def test_energies_alone_favour_the_busy_channels():
    rows = normal(1024, 256) * np.where(np.arange(256) % 16 == 0, 30, 1).astype("f")
    hessian = Hessian.of_energy(np.mean(rows**2, axis=0))
    assert quality(round_blocks(MATRIX, Q4_0, hessian), rows) > quality(round_blocks(MATRIX, Q4_0), rows) + 3


def test_rounding_for_one_kind_of_text_does_little_amplification_to_another():
    other = text(1024, kind=1)
    assert quality(round_blocks(MATRIX, Q4_0, HESSIAN), other) > quality(round_blocks(MATRIX, Q4_0), other) - 1.2


def test_channels_that_the_calibration_leaves_idle_are_not_given_up():
    rows = normal(2048, 256) * (np.arange(256) % 4 > 0)
    rounded = round_blocks(MATRIX, Q4_0, Hessian(GramStats.of(rows))).dequantize()
    assert decibels(MATRIX[:, ::4], rounded[:, ::4]) > decibels(MATRIX, rounded) - 1


def block_with_feedback():
    hessian = (CALIBRATION.T @ CALIBRATION)[:32, :32].astype(float)
    cholesky = np.linalg.cholesky(hessian)
    roots = np.diag(cholesky)
    weights = np.ascontiguousarray(MATRIX[:, :32].T)
    return hessian, Span(weights, weights, (roots[:, None] ** 2).astype("f"), (cholesky / roots).astype("f"))


@pytest.mark.parametrize("name", ["q4_1", "iq4_nl"])
def test_a_blocks_cost_is_the_error_of_its_output_and_few_scales_beat_the_one_found(name):
    number = GGUF_TYPES[name]
    hessian, span = block_with_feedback()
    found = best_rounding(number, span, Scales(*np.zeros((2, 96), "f")))
    errors = span.weights - found.values()
    np.testing.assert_allclose(found.cost, np.sum(hessian @ errors * errors, axis=0), rtol=1e-3)

    factors = np.linspace(0.9, 1.1, 41, dtype="f")
    nearby = [round_span(number, span, Scales(found.scales.scale * f, found.scales.offset * f)).cost for f in factors]
    assert found.cost.sum() < 1.1 * np.min(nearby, axis=0).sum()


def test_a_scale_between_the_candidates_is_found_by_least_squares():
    codes = np.random.default_rng(0).integers(-7, 8, (8, 32))
    codes[:, 0] = 7
    matrix = (0.25 * codes + normal(8, 32, scale=0.01)).astype("f")
    rounded = round_blocks(matrix, IntegerBlocks.symmetric(4, 32))
    np.testing.assert_allclose(rounded.scale[:, 0], np.sum(matrix * codes, 1) / np.sum(codes**2, 1), rtol=1e-5)


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "q4_k"])
def test_descent_improves_on_nearest_rounding_and_the_solver_leaves_it_little_to_do(name):
    nearest = round_blocks(MATRIX, GGUF_TYPES[name])
    assert quality(descended(nearest, MATRIX, HESSIAN)) > quality(nearest) + 1
    solved = round_blocks(MATRIX, GGUF_TYPES[name], HESSIAN)
    assert np.mean(descended(solved, MATRIX, HESSIAN).codes != solved.codes) < 0.015


def test_chunks_of_rows_give_the_same_bytes_as_the_whole(monkeypatch):
    hessian = Hessian(GramStats.of(CALIBRATION, None, CALIBRATION @ normal(256, 96, scale=0.3)))
    whole = round_blocks(MATRIX, Q4_0, hessian).pack()
    monkeypatch.setattr("calibrant.core.algorithms.low_bit._ROWS_AT_ONCE", 32)
    # BLAS sums in another order for another shape, which may flip a code and so change the rest of its row.
    assert np.all(whole == round_blocks(MATRIX, Q4_0, hessian).pack(), axis=1).mean() > 0.9


def test_a_gain_on_the_input_leaves_the_correction_as_it_was():
    gram = GramStats.of(CALIBRATION, text(4096, seed=2) + CALIBRATION, normal(4096, 96))
    gain = np.geomspace(0.1, 10, 256, dtype="f")
    plain = Hessian(gram).correction(MATRIX, slice(None), 32)
    assert decibels(plain, Hessian(gram, gain).correction(MATRIX / gain, slice(None), 32) * gain) > 80


@pytest.mark.parametrize("hessian", [HESSIAN, HESSIAN.uncorrelated()], ids=["Gram matrix", "energies"])
@pytest.mark.parametrize("name", ["iq2_xxs", "q2_k", "iq3_s", "q3_k", "q5_0", "f16"])
def test_the_estimate_is_near_the_error_of_the_output(name, hessian):
    errors = round_blocks(MATRIX, GGUF_TYPES[name], hessian).dequantize() - MATRIX
    measured = np.sum((HELD_OUT @ errors.T) ** 2) / len(HELD_OUT)
    assert estimated_error(MATRIX, GGUF_TYPES[name], hessian) == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("size", [0, 1e-18, 1e15])
def test_inputs_of_any_size_give_a_sound_weight(size):
    hessian = Hessian(GramStats.of(CALIBRATION[:3] * np.float32(size)))
    assert decibels(MATRIX, round_blocks(MATRIX, Q4_0, hessian).dequantize()) > 20


def test_inputs_whose_squares_overflow_are_refused():
    with np.errstate(over="ignore", invalid="ignore"), pytest.raises(CalibrantError, match="overflow"):
        Hessian(GramStats.of(CALIBRATION * np.float32(1e25)))


@settings(max_examples=40)
@given(
    width=st.integers(1, 200),
    granularity=st.sampled_from(["block", "channel"]),
    block_size=st.sampled_from([16, 64, 256]),
    symmetric=st.booleans(),
    size=st.sampled_from([1e-20, 1, 1e15]),
)
def test_a_schemes_grid_holds_the_values_that_were_solved_for(width, granularity, block_size, symmetric, size):
    scheme = Scheme("int4", symmetric=symmetric, granularity=granularity, block_size=block_size)
    matrix = MATRIX[:6, :width] * np.float32(size)
    hessian = Hessian(GramStats.of(CALIBRATION[:256, :width]))
    grid, codes = round_low_bit(matrix, hessian, scheme)
    assert grid.scale.shape == scheme.fit(matrix).scale.shape
    assert (grid.scale > 0).all()
    assert grid.zero_point.min() >= -8 and grid.zero_point.max() <= 7
    assert not (symmetric and grid.zero_point.any())
    solved = round_blocks(matrix, IntegerBlocks(scheme), hessian).dequantize()
    np.testing.assert_allclose(grid.dequantize(codes), solved, atol=1e-5 * size)
    assert np.linalg.norm(solved / size - MATRIX[:6, :width]) < 0.25 * np.linalg.norm(MATRIX[:6, :width])


def descended(rounded, matrix, hessian):
    return Descent(lambda *_: rounded)(matrix, rounded.format, hessian)


def test_a_weight_method_is_one_function():
    def without_feedback(weights, number, hessian):
        return block_gptq(weights, number, hessian.uncorrelated())

    plain = round_blocks(MATRIX, Q4_0, HESSIAN, method=without_feedback)
    improved = round_blocks(MATRIX, Q4_0, HESSIAN, method=Descent(without_feedback))
    assert quality(plain) < quality(improved) < quality(round_blocks(MATRIX, Q4_0, HESSIAN))
