import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from calibrant.backends.torch.counting import summarize_on_device
from calibrant.core.stats.summary import summarize


@given(arrays("f", st.integers(0, 200), elements=st.floats(width=32)))
def test_counting_with_torch_operators_gives_the_kernels_counts(values):
    ours, theirs = summarize_on_device(torch.tensor(values)), summarize(values)
    np.testing.assert_equal(vars(ours.histogram), vars(theirs.histogram))
    assert (ours.low, ours.high, ours.nans, ours.infinities) == (
        theirs.low,
        theirs.high,
        theirs.nans,
        theirs.infinities,
    )
    assert float(ours.squares) == pytest.approx(float(theirs.squares))
