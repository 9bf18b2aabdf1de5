import threading

import numpy as np
import pytest

from calibrant import CalibrantError
from calibrant.core.stats import kernels, summarize, summary


def test_counters_do_not_overflow(monkeypatch):
    """With 16-bit counters, a tensor that overflows them fits in memory."""
    monkeypatch.setattr(summary, "COUNTER_TYPE", np.uint16)
    monkeypatch.setattr(summary, "_scratch", threading.local())
    histogram = summarize(np.r_[np.zeros(1_200_000, "f"), np.ones(200_000, "f")]).histogram
    assert (histogram.zeros, histogram.counts.tolist()) == (1_200_000, [200_000])


def test_an_interrupt_leaves_no_counts_for_the_next_tensor(monkeypatch):
    def interrupted(table):
        raise KeyboardInterrupt

    summarize([1.0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernels, "drain", interrupted)
        summarize([2.0, 3.0])
    assert summarize([4.0]).histogram.total == 1


def test_sums_add_exactly():
    large, one = summarize([2.0**100]), summarize([1.0])
    assert (large + one + summarize([-(2.0**100)])).total == 1


def test_the_callers_array_stays_writable():
    values = np.ones(4, "f")
    summarize(values)
    assert values.flags.writeable


@pytest.mark.parametrize("values", [["a"], [1j], [None]])
def test_only_real_numbers_are_counted(values):
    with pytest.raises(CalibrantError, match="real numbers"):
        summarize(values)
