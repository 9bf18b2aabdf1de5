"""The speed and memory of calibration."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from calibrant.planning.targets import ONNXRUNTIME

import calibrant
from benchmarks import datasets
from benchmarks.leaderboard import calibrant_command, peer_command
from benchmarks.measuring import median_seconds, print_table, process_cost, session
from benchmarks.models import onnx_path
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.observe import Observer, Probe
from calibrant.backends.onnx.prepare import prepare
from calibrant.backends.onnx.save import staging
from calibrant.data import Data, batches
from calibrant.planning.place import place


def histogram_speed():
    import torch
    from torchao.quantization.pt2e.observer import HistogramObserver

    torch.set_num_threads(1)
    gaussian = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    for label, values in (("Gaussian", gaussian), ("post-ReLU", np.maximum(gaussian, 0))):
        runs = (
            partial(calibrant.ActivationStats().update, values),
            partial(HistogramObserver(), torch.from_numpy(values)),
        )
        ours, theirs = median_seconds(runs)
        yield f"`update` on {label} data, speed against HistogramObserver", f"{theirs / ours:.1f}x"


def observing_overhead():
    prepared, feeds = (
        prepare(load(onnx_path("resnet50"))),
        list(datasets.read_folder(datasets.calibration_folder("resnet50", 64))),
    )
    tensors = {tensor for tensor, _ in place(prepared.network, calibrant.Recipe(), ONNXRUNTIME).quantizers}
    with staging() as stage:
        observer = Observer(Probe.of(stage, prepared.ir_model, prepared.network, "resnet50", tensors, ()), stage)
    plain = session(onnx_path("resnet50"))
    observed, unobserved = median_seconds(
        [
            lambda: observer.observe_all(batches(Data(feeds), prepared.inputs), calibrant.Statistics(), 2),
            lambda: [plain.run(None, feed) for feed in feeds],
        ],
        turns=5,
        repeats=1,
    )
    yield f"observing {len(tensors)} tensors of ResNet-50, time against a float pass", f"{observed / unobserved:.2f}x"


def whole_processes():
    with tempfile.TemporaryDirectory() as scratch:
        output, folders = (
            Path(scratch, "q.onnx"),
            [datasets.calibration_folder("resnet50", count) for count in (64, 640)],
        )
        few, many = (
            process_cost(*calibrant_command("resnet50", data, output, "--method", "percentile")) for data in folders
        )
        theirs = process_cost(*peer_command("ort_percentile", "resnet50", folders[0], output))
    for label, ours, other in (("64 photos, against ORT's", few, theirs), ("640 photos, against 64", many, few)):
        yield f"percentile on {label}: time", f"{ours[0] / other[0]:.2f}x ({ours[0]:.1f} s, {other[0]:.1f} s)"
        yield f"percentile on {label}: peak memory", f"{ours[1] / other[1]:.2f}x ({ours[1]:.2f} GB, {other[1]:.2f} GB)"


def run():
    print_table("Calibration", ["measure", "ratio"], [*histogram_speed(), *observing_overhead(), *whole_processes()])
