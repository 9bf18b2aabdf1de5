import numpy as np
import pytest

from calibrant.core.stats import GramStats
from tests.support import normal


def test_parts_add_up_to_the_whole():
    rows, error, output_error = normal(30, 4), normal(30, 4, seed=1), normal(30, 2, seed=2)
    first, second = (GramStats.of(rows[part], error[part], output_error[part]) for part in (slice(9), slice(9, None)))
    total = first + second
    assert total.count == 30
    for found, right in [(total.gram, rows), (total.drift, error), (total.output_drift, output_error)]:
        np.testing.assert_allclose(found, np.einsum("ri,rj->ij", rows, right), atol=1e-4)


@pytest.mark.parametrize("poisoned", range(3))
def test_a_row_that_is_not_finite_anywhere_is_left_out_everywhere(poisoned):
    parts = [normal(10, 3, seed=seed) for seed in range(3)]
    parts[poisoned][0, 1] = np.inf
    np.testing.assert_equal(vars(GramStats.of(*parts)), vars(GramStats.of(*(part[1:] for part in parts))))


def test_a_drift_that_covers_only_some_rows_is_not_kept():
    rows = normal(5, 3)
    assert (GramStats.of(rows, rows) + GramStats.of(rows)).drift is None
