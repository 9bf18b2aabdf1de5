"""The speed and memory of calibration."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import calibrant
from benchmarks import datasets
from benchmarks.leaderboard import calibrant_command, peer_command
from benchmarks.measuring import median_seconds, print_table, process_cost, session
from benchmarks.models import onnx_path
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.recipes.rules import RuleSet
from calibrant.data import Data, InputSpec, batches
from calibrant.graph.jobs.collect import Compute, collect
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.place import place
from calibrant.graph.targets import ONNXRUNTIME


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
    prepared = prepare(load(onnx_path("resnet50")))
    feeds = list(datasets.read_folder(datasets.calibration_folder("resnet50", 64)))
    tensors = frozenset(quantizer.tensor for quantizer in place(prepared.network, RuleSet(), ONNXRUNTIME).quantizers)
    plain = session(onnx_path("resnet50"))
    observed, unobserved = median_seconds(
        [
            lambda: collect(prepared, Data(feeds), Needs(tensors), Compute(workers=2)),
            lambda: [plain.run(None, feed) for feed in feeds],
        ],
        turns=5,
        repeats=1,
    )
    yield f"observing {len(tensors)} tensors of ResNet-50, time against a float pass", f"{observed / unobserved:.2f}x"


def fortran_order():
    """Reading a 110 MB array in batches of 8."""
    specs = [InputSpec("x", np.dtype("f"), (None, 3, 64, 64))]
    array = np.random.default_rng(0).standard_normal((2240, 3, 64, 64), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{order}.npy") for order in "FC"]
        for path in paths:
            np.save(path, np.asarray(array, order=path.stem))
        runs = [lambda path=path: sum(1 for _ in batches(Data(path, batch_size=8), specs)) for path in paths]
        fortran, plain = median_seconds(runs, turns=3, repeats=1)
    yield "reading 110 MB in Fortran order, time against C order", f"{fortran / plain:.1f}x ({fortran:.2f} s)"


def whole_processes():
    with tempfile.TemporaryDirectory() as scratch:
        output, folders = (
            Path(scratch, "q.onnx"),
            [datasets.calibration_folder("resnet50", count) for count in (64, 640)],
        )
        few, many = (
            process_cost(*calibrant_command("resnet50", data, output, "--method", "percentile", "--no-verify"))
            for data in folders
        )
        theirs = process_cost(*peer_command("ort_percentile", "resnet50", folders[0], output))
    for label, ours, other in (("64 photos, against ORT's", few, theirs), ("640 photos, against 64", many, few)):
        for measure, field, unit in (("time", "seconds", "s"), ("peak memory", "peak_gb", "GB")):
            first, second = getattr(ours, field), getattr(other, field)
            yield f"percentile on {label}: {measure}", f"{first / second:.2f}x ({first:.3g} and {second:.3g} {unit})"


def run():
    print_table(
        "Calibration",
        ["measure", "ratio"],
        [*histogram_speed(), *observing_overhead(), *fortran_order(), *whole_processes()],
    )
