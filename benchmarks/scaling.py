"""Workers, shards, ten times the data, and a model beyond 2 GB."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import calibrant
from benchmarks import datasets
from benchmarks.measuring import print_table, process_cost
from benchmarks.models import onnx_path


def command(*arguments):
    return process_cost("-m", "calibrant", *arguments)


def stack_of_layers(folder, width, depth):
    """A model with external data, written one weight at a time, and data for it."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for index in range(depth):
            tensor = TensorProto(
                name=f"w{index}", data_type=TensorProto.FLOAT, dims=[width] * 2, data_location=TensorProto.EXTERNAL
            )
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": 4 * width**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            (random.standard_normal((width, width), np.float32) / np.float32(2 * width**0.5)).tofile(file)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"m{index}"]))
            nodes.append(helper.make_node("Add", [f"x{index}", f"m{index}"], [f"x{index + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ["N", width])] for index in (0, depth)]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    np.save(folder / "data.npy", random.standard_normal((12, 32, width), np.float32))
    return folder / "model.onnx", folder / "data.npy"


def workers_and_data(folder):
    def calibrate(samples, workers):
        data = datasets.calibration_folder("resnet50", samples)
        return command(
            "calibrate", onnx_path("resnet50"), "--data", data, "--workers", workers, "-o", folder / "s.calib"
        )

    for label, samples, workers in (
        ("640 photos, 1 worker", 640, 1),
        ("64 photos, 2 workers", 64, 2),
        ("640 photos, 2 workers", 640, 2),
    ):
        yield f"`calibrate` ResNet-50, {label}", calibrate(samples, workers)


def merging(folder):
    model, _ = stack_of_layers(folder, 256, 8)
    for index in range(1000):
        stats = calibrant.calibrate(model, np.random.default_rng(index).standard_normal((32, 256), np.float32))
        stats.save(folder / f"{index}.calib")
    for count in (100, 1000):
        yield (
            f"`merge` {count} shards of 17 tensors",
            command("merge", *(folder / f"{i}.calib" for i in range(count)), "-o", folder / "all"),
        )


def large_model(folder):
    model, data = stack_of_layers(folder, 4096, 36)
    stats, quantized = folder / "s.calib", folder / "q.onnx"
    size = f"{(folder / 'weights.bin').stat().st_size / 1e9:.2f} GB model"
    for label, *arguments in (
        ("inspect", model),
        ("calibrate", model, "--data", data, "-o", stats),
        ("export", stats, "--format", "tensorrt", "-o", folder / "c.cache"),
        ("quantize", model, "--data", data, "-o", quantized),
        ("compare", model, quantized, "--data", data, "--report", folder / "r.html"),
    ):
        yield f"`{label}`, {size}", command(label, *arguments)


def run():
    rows = []
    for part in (workers_and_data, merging, large_model):
        with tempfile.TemporaryDirectory() as scratch:
            rows += [[label, *(f"{figure:.2f}" for figure in cost)] for label, cost in part(Path(scratch))]
    print_table("Scaling", ["command", "seconds", "CPU seconds", "peak GB"], rows)
