"""DTLN's first stage as a .tflite file, from the weights of its ONNX file. It hands its state in and out."""

import numpy as np
import onnx
import soundfile
from onnx import numpy_helper

from benchmarks.models import CACHE, DATA
from tests.backends.litert.building import Net

UNITS = 128
CLIPS = 20


def model_file():
    """Its LSTMs are written out in plain operators, as in its makers' own .tflite file."""
    stored = onnx.load(DATA / "onnx_models" / "dtln_1.onnx").graph.initializer
    weights = {each.name: numpy_helper.to_array(each) for each in stored}
    net = Net()
    x = net.input(1, 257, name="spectrum")
    states = net.op("SPLIT", np.int32(1), net.input(1, 4 * UNITS, name="state"), table="Split", numSplits=4, outputs=4)
    new_states = []
    for name, hidden, cell in (("lstm_4", *states[:2]), ("lstm_5", *states[2:])):
        bias = weights[f"{name}_B"].reshape(2, -1).sum(axis=0)
        sums = net.add(
            _dense(net, x, weights[f"{name}_W"][0], bias), _dense(net, hidden, weights[f"{name}_R"][0], None)
        )
        *gates, candidate = net.op("SPLIT", np.int32(1), sums, table="Split", numSplits=4, outputs=4)
        admitted, shown, kept = (net.op("LOGISTIC", gate) for gate in gates)
        cell = net.add(net.mul(kept, cell), net.mul(admitted, net.op("TANH", candidate)))
        x = net.mul(shown, net.op("TANH", cell))
        new_states += [x, cell]
    mask = net.op("LOGISTIC", _dense(net, x, weights["dense_2/kernel:0"].T, weights["dense_2/bias:0"]))
    net.gives(mask, net.concat(*new_states)).sign("serving_default", ["spectrum", "state"], ["mask", "new_state"])
    CACHE.mkdir(parents=True, exist_ok=True)
    return net.save(CACHE, "dtln.tflite")


def _dense(net, x, weight, bias):
    return net.op("FULLY_CONNECTED", x, weight, bias, table="FullyConnected")


def recordings(part):
    """For each clip, the magnitudes of its frames' spectra."""
    files = sorted((DATA / "librispeech" / part).glob("*.flac"))
    for index in np.linspace(0, len(files) - 1, CLIPS).astype(int):
        clip = soundfile.read(files[index], dtype="float32")[0]
        frames = np.lib.stride_tricks.sliding_window_view(clip, 512)[::128]
        yield np.abs(np.fft.rfft(frames)).astype(np.float32)[:, None]
