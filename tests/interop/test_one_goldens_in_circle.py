"""ONE's golden cases, turned back into Circle models. Their dumps must match as they are, in ONE's layout."""

import json

import h5py
import numpy as np
import onnx
import pytest

from calibrant.interop import one
from calibrant.interop.one.modes import MODES
from tests.interop.circles import RELU, SAME, VALID, Circle, opened
from tests.support import outside_script

CASES = 148


def in_ones_layout(recipe, name, values):
    """The shared cases were transposed for ONNX. This undoes it, on what goes into the test only."""
    order = recipe["transposed"].get(name.removesuffix("_Quantize"))
    return np.transpose(values, np.argsort(order)) if order else np.asarray(values)


def rebuilt(root, recipe, path):
    graph = onnx.load(root / recipe["model"]).graph
    node = graph.node[0]
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}

    def shape(value):
        sizes = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        return in_ones_layout(recipe, value.name, np.empty(sizes)).shape

    net = Circle()
    net.input(graph.input[0].name, shape(graph.input[0]))
    for constant in graph.initializer:
        values = in_ones_layout(recipe, constant.name, onnx.numpy_helper.to_array(constant))
        net.constant(constant.name, [-1] if constant.name == "reduction_indices" else values)
    inputs = list(node.input)
    outputs = {value.name: shape(value) for value in graph.output}
    strides = dict(zip(("strideH", "strideW"), attributes.get("strides", ()), strict=False))
    window = dict(zip(("filterHeight", "filterWidth"), attributes.get("kernel_shape", ()), strict=False))
    convolution = {"padding": VALID, "fusedActivationFunction": RELU, **strides}
    pool = {"padding": VALID, **strides, **window}
    if recipe["one_op"] == "Split":
        inputs.insert(0, net.constant("split_dim", attributes["axis"]))
    if recipe["one_op"] == "TransposeConv":
        inputs = [net.constant("out_shape", outputs["ofm"]), "ker", "ifm"]
    code, kind, options = {
        "Add": ("ADD", "Add", {}),
        "AveragePool2D": ("AVERAGE_POOL_2D", "Pool2D", pool),
        "Concatenation": ("CONCATENATION", "Concatenation", {"axis": 3}),
        "Conv2D+ReLU": ("CONV_2D", "Conv2D", convolution),
        "DepthwiseConv2D+ReLU": ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", {"depthMultiplier": 2, **convolution}),
        "FullyConnected": ("FULLY_CONNECTED", "FullyConnected", {}),
        "InstanceNorm": ("INSTANCE_NORM", "InstanceNorm", {"epsilon": attributes.get("epsilon")}),
        "MaxPool2D": ("MAX_POOL_2D", "Pool2D", pool),
        "Mean": ("MEAN", "Reducer", {"keepDims": True}),
        "Mul": ("MUL", "Mul", {}),
        "PRelu": ("PRELU", None, {}),
        "ReLU": ("RELU", None, {}),
        "Split": ("SPLIT", "Split", {"numSplits": len(outputs)}),
        "TransposeConv": ("TRANSPOSE_CONV", "TransposeConv", {"padding": SAME, **strides}),
    }[recipe["one_op"]]
    net.op(code, inputs, outputs, kind, **options)
    return net.save(path, *outputs)


def goldens(root, case, recipe, check):
    """Each tensor's name, field and expected values."""
    folder = root / case["expected"]
    for name in case["tensors"]:
        golden = json.loads((folder / f"{name}.json").read_text())
        for field in check.FIELDS.get(folder.name) or golden.keys() & {"weights", "scale", "zero_point"}:
            if name == "reduction_indices":  # ONE counts Mean's axis from the end
                yield name, field, np.array([-1])
            elif field == "weights" and np.size(golden[field]) > 1:
                yield name, field, in_ones_layout(recipe, name, golden[field])
            else:
                yield name, field, np.asarray(golden[field])


@pytest.mark.parametrize("mode", MODES)
def test_the_dump_and_the_model_hold_the_goldens(shared, tmp_path, mode):
    root = shared / "one"
    index = json.loads((root / "cases.json").read_text())
    check = outside_script(root / "check.py")
    cases = [case for case in index["cases"] if case["mode"] == mode]
    assert cases
    assert len(index["cases"]) == CASES
    for case in cases:
        recipe = index["models"][case["model"]]
        model = rebuilt(root, recipe, tmp_path / "float.circle")
        (given,) = recipe["inputs"]
        samples = np.load(root / case["inputs"])[given] if case["inputs"] else ()
        arguments = {
            "granularity": case["granularity"],
            "dtype": case["dtype"],
            "data": [np.ascontiguousarray(in_ones_layout(recipe, given, sample)) for sample in samples] or None,
            "config": case["config"] and root / case["config"],
        }
        one.run(model, mode, output=tmp_path / "dump.h5", **arguments)
        one.run(model, mode, output=tmp_path / "result.circle", **arguments)
        written = opened(tmp_path / "result.circle").tensors
        with h5py.File(tmp_path / "dump.h5") as dump:
            assert set(dump) == set(written)
            for name, field, expected in goldens(root, case, recipe, check):
                where = f"{field} of {name} in {case['expected']}"
                actual = dump[name][field][()]
                assert expected.size == 1 or actual.shape == expected.shape, where
                assert np.allclose(actual, expected, **check.tolerance(field, actual.dtype)), where
                assert np.array_equal(getattr(written[name], field), actual), where
