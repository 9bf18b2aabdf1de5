import pytest

from calibrant.support.progress import broadcast, listening, track


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (2, [(0, 2), (1, 2), (2, 2)]),
        (None, [(0, None), (1, None), (2, None), (2, 2)]),
        (5, [(0, 5), (1, 5), (2, 5), (2, 2)]),
    ],
)
def test_a_step_ends_once_whatever_total_was_expected(total, expected):
    reports = []
    with listening(lambda step, *counts: reports.append(counts)):
        assert list(track("ab", "Reading", total)) == ["a", "b"]
    assert reports == expected


def test_a_listener_hears_nothing_after_it_has_left():
    reports = []
    with listening(lambda *report: reports.append(report)):
        broadcast("Waiting", 0, 1)
    broadcast("Waiting", 1, 1)
    assert list(track("ab", "Reading")) == ["a", "b"]
    assert reports == [("Waiting", 0, 1)]
