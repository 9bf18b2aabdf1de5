"""Models that keep their state inside, calibrated and verified on streams."""

import numpy as np
import pytest

import calibrant
from tests.backends.litert.building import RELU, Net, ring_buffer, run, with_lstm, worst_sqnr
from tests.support import normal


def running_sum():
    net = Net()
    handle = net.variable(np.zeros((1, 16)))
    total = net.add(net.op("READ_VARIABLE", handle, shapes=[(1, 16)]), net.dense(net.input(1, 16), 16, act=RELU))
    net.statement("ASSIGN_VARIABLE", handle, total)
    return net.gives(net.dense(total, 8))


@pytest.mark.parametrize("make", [ring_buffer, running_sum, with_lstm])
def test_the_verdict_is_that_of_a_stream(make, tmp_path):
    net = make()
    path = net.save(tmp_path)
    result = calibrant.quantize(path, net.feeds(96), task="generic")
    real = worst_sqnr(path, result.model, net.feeds(96, seed=1))
    assert real > 22
    assert result.comparison.sqnr_db < real + 10
    assert result.comparison.data == "held-out"
    assert "the model keeps it inside" in dict(result.comparison.facts)["state"]


def test_the_state_is_reset_for_each_recording(tmp_path):
    net = running_sum()
    path = net.save(tmp_path)
    recordings = [normal(10, 1, 16, seed=seed) for seed in range(100)]
    result = calibrant.quantize(path, recordings, eval_data=recordings[:5], method="minmax", task="generic")

    def outputs(content, some):
        return np.concatenate([run(content, [(frame,) for frame in recording])[0] for recording in some])

    output = result.stats[result.comparison.outputs[0].name]
    assert output.max_val == pytest.approx(outputs(path.read_bytes(), recordings).max(), rel=1e-5)
    want, got = (outputs(content, recordings[:5]) for content in (path.read_bytes(), result.model))
    error = result.comparison.outputs[0]
    assert error.cosine == pytest.approx(want @ got / np.linalg.norm(want) / np.linalg.norm(got), abs=1e-7)


def test_a_state_that_outgrows_its_range_shows_in_the_verdict(tmp_path):
    net = running_sum()
    short = [normal(4, 1, 16, seed=seed) for seed in range(40)]
    result = calibrant.quantize(net.save(tmp_path), short, eval_data=normal(200, 1, 16, seed=99), task="generic")
    assert result.comparison.verdict == "collapsed"


def test_the_statistics_of_a_stream_do_not_depend_on_the_workers(tmp_path):
    net = ring_buffer()
    path = net.save(tmp_path)
    models = [calibrant.quantize(path, normal(300, 1, 1, 16), workers=workers).model for workers in (1, 3)]
    assert models[0] == models[1]
