import re
import time

import pytest

from calibrant.cli.terminal import reporting
from calibrant.support.progress import broadcast, listening, track, working_on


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


def test_a_pipe_is_told_of_a_step_that_reports_nothing(monkeypatch, capsys):
    monkeypatch.setattr("calibrant.cli.displays._SECONDS_BETWEEN_LINES", 0.01)
    printed = ""
    with reporting(), working_on("Waiting"):
        for _ in range(1000):
            if printed := capsys.readouterr().err:
                break
            time.sleep(0.01)
    assert printed.startswith("progress: Waiting: ")
    assert "\x1b" not in printed


def test_each_round_of_a_search_shows_its_figure(case, cli, tmp_path):
    run = cli("quantize", case.model, "--data", case.data, "--min-sqnr", "45", "-o", tmp_path / "out.onnx")
    rounds = re.findall(r"note: Mix \d+ of \d+: .*\d.* dB", run.err)
    assert len(rounds) > 1, run.err
