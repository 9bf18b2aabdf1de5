import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from calibrant.core.stats import Histogram, summarize

finite = arrays("f", st.integers(0, 300), elements=st.floats(width=32, allow_nan=False, allow_infinity=False))


def parts(histogram):
    return histogram.bins.tolist(), histogram.counts.tolist(), histogram.zeros


@given(finite)
def test_each_bin_counts_the_values_between_its_edges(values):
    histogram = summarize(values).histogram
    histogram.check()
    starts, ends = histogram.edges()
    is_inside = (values >= starts[:, None]) & (values <= ends[:, None]) & (values != 0)
    assert histogram.counts.tolist() == is_inside.sum(axis=1).tolist()
    assert (histogram.zeros, histogram.total) == ((values == 0).sum(), values.size)


@given(finite, finite)
def test_adding_is_counting_both(first, second):
    added = summarize(first).histogram + summarize(second).histogram
    assert parts(added) == parts(summarize(np.r_[first, second]).histogram)


@given(finite)
def test_magnitudes_are_the_histogram_of_the_absolute_values(values):
    assert parts(summarize(values).histogram.magnitudes()) == parts(summarize(np.abs(values)).histogram)


@given(finite)
def test_points_with_counts_are_the_values_repeated(values):
    counts = np.arange(len(values)) % 4
    assert parts(Histogram.of_points(values, counts)) == parts(summarize(values.repeat(counts)).histogram)
