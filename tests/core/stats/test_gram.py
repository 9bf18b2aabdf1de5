import numpy as np
import pytest

from calibrant.core.stats import GramStats, InputRows
from tests.support import normal


@pytest.mark.parametrize("width", [4, 1500])
def test_chunks_and_tiles_add_up_to_the_whole(width):
    whole = rows, error, output_error = InputRows(normal(30, width), normal(30, width, seed=1), normal(30, 700, seed=2))
    total = GramStats.of_chunks(whole.select(part) for part in (slice(9), slice(9, None)))
    assert total.count == 30
    for found, right in [(total.gram, rows), (total.drift, error), (total.output_drift, output_error)]:
        np.testing.assert_allclose(found, np.einsum("ri,rj->ij", rows, right), atol=1e-4)


@pytest.mark.parametrize("poisoned", range(3))
def test_a_row_that_is_not_finite_anywhere_is_left_out_everywhere(poisoned):
    parts = [normal(10, 3, seed=seed) for seed in range(3)]
    parts[poisoned][0, 1] = np.inf
    np.testing.assert_equal(vars(GramStats.of(*parts)), vars(GramStats.of(*(part[1:] for part in parts))))
