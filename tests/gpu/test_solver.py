"""The solver on a GPU's tensors, whose innermost loops are PyTorch's, against NumPy with the compiled ones."""

import ml_dtypes
import numpy as np
import pytest
import torch

from calibrant import Scheme
from calibrant.core.algorithms import descent, gptq
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.algorithms.row_feedback import worthwhile_feedback
from calibrant.core.numerics.blocks import Scales
from calibrant.core.numerics.float_blocks import FP4, FP8, FloatBlocks
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.core.stats import GramStats
from tests.gpu.stand_in import PLACE, StandInGpu
from tests.support import correlated_rows, normal

MATRIX = normal(48, 256)
ROWS = correlated_rows(600, 256)
ERROR = ROWS @ normal(256, 256, scale=0.01)
FORMATS = [
    *(GGUF_TYPES[name] for name in ("q4_1", "iq4_xs", "q4_k", "q6_k", "q2_k", "mxfp4")),
    FloatBlocks("nvfp4", FP4, 16, FP8, global_scale=128),
    FloatBlocks("fp8", FP8, None, ml_dtypes.bfloat16),
    IntegerBlocks.symmetric(4, 64, "bfloat16"),
    IntegerBlocks.symmetric(8),
    IntegerBlocks(Scheme("int4", granularity="block", block_size=128)),
]


@pytest.mark.parametrize("has_feedback", [True, False])
@pytest.mark.parametrize("name", ["q4_1", "iq4_nl", "q8_0"])
def test_the_compiled_rounding_loop_is_the_one_in_pytorch(name, has_feedback):
    number = GGUF_TYPES[name]
    weights = torch.tensor(normal(32, 1500))
    lower = torch.tensor(np.tril(normal(32, 32, scale=0.2), -1) + np.eye(32, dtype="f")) if has_feedback else None
    importance = torch.tensor(normal(32, 1 if has_feedback else 1500, seed=2) ** 2)
    span = gptq.Span(weights, weights + torch.tensor(normal(32, 1500, seed=1, scale=0.1)), importance, lower)
    scale = torch.tensor(normal(3, 1500, seed=3)) * 4 / number.levels[-1]
    scale[:, 0] = 0
    candidates = Scales(scale, torch.tensor(normal(3, 1500, seed=4)) * number.has_offset)
    levels, costs = gptq._round_compiled(span, candidates, number)
    found_levels, found_costs = gptq._round_column_by_column(span, candidates, number)
    assert (levels == found_levels).all(dim=0).float().mean() > 0.995  # float32 may break a tie the other way
    assert torch.isclose(costs, found_costs, rtol=1e-3).float().mean() > 0.995


def test_the_compiled_descent_is_the_one_in_pytorch():
    codes = torch.tensor(np.random.default_rng(0).integers(0, 16, (200, 64)), dtype=torch.uint8)
    table = torch.tensor(GGUF_TYPES["iq4_nl"].levels, dtype=torch.float32)
    hessian = torch.tensor(np.corrcoef(ROWS[:, :64].T).astype("f"))
    slopes, scales = torch.tensor(normal(200, 64)), torch.tensor(normal(200, 64, seed=1, scale=0.1))
    moved, changes = descent._descend_compiled(codes, slopes.clone(), scales, table, hessian)
    found, found_changes = descent._descend_column_by_column(codes, slopes.clone(), scales, table, hessian)
    assert 0.1 < (moved != codes).float().mean() < 0.9
    assert torch.equal(moved, found)
    torch.testing.assert_close(changes, found_changes)


@pytest.mark.parametrize("number", FORMATS, ids=lambda number: f"{number.name}, {number.block_size}")
def test_a_gpu_gives_numpys_bytes(gpu, number):
    expected = round_blocks(MATRIX, number, Hessian(GramStats.of(ROWS, ERROR))).pack()
    with gpu.running():
        matrix, rows, error = (torch.tensor(array).to(gpu.place) for array in (MATRIX, ROWS, ERROR))
        rounded = round_blocks(matrix, number, Hessian(GramStats.of(rows, error)))
        assert not rounded.dequantize().is_cpu
        # Sums in another order may flip a code, and so change the rest of its row.
        assert np.all(rounded.pack() == expected, axis=1).mean() > 0.6


@pytest.mark.parametrize("name", ["iq3_s", "iq2_xs"])
def test_a_gpu_that_scores_every_entry_of_a_codebook_does_no_better_than_the_cpu(gpu, name):
    def error(rounded):
        return np.sum((ROWS @ (MATRIX - rounded.in_numpy().dequantize()).T) ** 2)

    expected = error(round_blocks(MATRIX, GGUF_TYPES[name], Hessian(GramStats.of(ROWS))))
    with gpu.running():
        matrix, rows = (torch.tensor(array).to(gpu.place) for array in (MATRIX, ROWS))
        rounded = round_blocks(matrix, GGUF_TYPES[name], Hessian(GramStats.of(rows)))
        assert rounded.pack().size and error(rounded) == pytest.approx(expected, rel=0.05)


def test_feedback_between_rows_is_numpys(gpu):
    gradients = normal(256, 4, seed=1) @ normal(4, 48, seed=2) + normal(256, 48, seed=3, scale=0.3)
    feedback, share = worthwhile_feedback(gradients)
    expected = round_blocks(MATRIX, GGUF_TYPES["q4_k"], row_feedback=feedback).pack()
    with gpu.running():
        feedback, found_share = worthwhile_feedback(torch.tensor(gradients).to(gpu.place))
        found = round_blocks(torch.tensor(MATRIX).to(gpu.place), GGUF_TYPES["q4_k"], row_feedback=feedback).pack()
    assert found_share == pytest.approx(share, rel=0.01)
    assert np.mean(found == expected) > 0.8


def test_the_stand_in_refuses_what_a_gpu_refuses():
    with StandInGpu():
        there = torch.ones(3, device=PLACE) * 2
        with pytest.raises(RuntimeError, match="on the GPU and on the CPU"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
        assert there.cpu().numpy().sum() == 6
