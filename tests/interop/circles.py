"""Small .circle models, built and read with Circle's own classes, and computed with NumPy."""

from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest

from tests.support import normal

pytest.importorskip("ai_edge_litert", reason="needs the circle extra")
circle = pytest.importorskip("circle_schema", reason="needs the circle extra").circle

RELU = 1
SAME, VALID = 0, 1
OPERATORS = circle.BuiltinOperator.BuiltinOperator
CODES = {number: name for name, number in vars(OPERATORS).items() if name.isupper()}
TYPES = {number: name.lower() for name, number in vars(circle.TensorType.TensorType).items() if name.isupper()}


def table(kind, **fields):
    made = getattr(getattr(circle, kind), f"{kind}T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


class Circle:
    """One subgraph, whose tensors go by name."""

    def __init__(self):
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model = table("Model", subgraphs=[self.graph], operatorCodes=[], buffers=[table("Buffer")])
        self.numbers = {}

    def tensor(self, name, shape, dtype="float32", buffer=0):
        kind = getattr(circle.TensorType.TensorType, dtype.upper())
        self.numbers[name] = len(self.graph.tensors)
        self.graph.tensors.append(table("Tensor", name=name, shape=list(shape), type=kind, buffer=buffer))
        return name

    def input(self, name, shape, dtype="float32"):
        self.graph.inputs.append(self.numbers[self.tensor(name, shape, dtype)])
        return name

    def constant(self, name, values):
        values = np.asarray(values)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        return self.tensor(name, values.shape, values.dtype.name, self.buffer(values.tobytes()))

    def buffer(self, content):
        self.model.buffers.append(table("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def random(self, name, *shape, scale=1.0):
        return self.constant(name, normal(*shape, seed=len(self.numbers), scale=scale))

    def op(self, code, inputs, outputs, kind=None, **options):
        """`outputs` has each one's shape, by name. `kind` names the class of the options."""
        number = getattr(OPERATORS, code)
        self.model.operatorCodes.append(
            table("OperatorCode", deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        )
        operator = table(
            "Operator",
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=[self.numbers[name] if name else -1 for name in inputs],
            outputs=[self.numbers[self.tensor(*output)] for output in outputs.items()],
        )
        if kind:
            operator.builtinOptionsType = getattr(circle.BuiltinOptions.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = table(f"{kind}Options", **options)
        self.graph.operators.append(operator)
        return next(iter(outputs))

    def shape(self, name):
        return self.graph.tensors[self.numbers[name]].shape

    def pointwise(self, name, given, channels, function=0):
        *rest, depth = self.shape(given)
        weight = self.random(f"{name}/weight", channels, 1, 1, depth, scale=depth**-0.5)
        inputs = [given, weight, self.random(f"{name}/bias", channels, scale=0.2)]
        options = {"strideH": 1, "strideW": 1, "fusedActivationFunction": function}
        return self.op("CONV_2D", inputs, {name: [*rest, channels]}, "Conv2D", **options)

    def dense(self, name, given, width):
        *rest, depth = self.shape(given)
        inputs = [given, self.random(f"{name}/weight", width, depth, scale=depth**-0.5), ""]
        return self.op("FULLY_CONNECTED", inputs, {name: [*rest, width]}, "FullyConnected", keepNumDims=True)

    def save(self, path, *outputs):
        self.graph.outputs = [self.numbers[name] for name in outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"CIR0")
        path.write_bytes(builder.Output())
        return path


def image_model(path, normalized=True):
    """It takes (1, 4, 4, 3), and has a fused RELU, a separate one, and a pool that pads with minus infinity."""
    net = Circle()
    shape = [1, 4, 4, 8]
    features = net.pointwise("stem", net.input("x", [1, 4, 4, 3]), 8, RELU)
    if normalized:
        inputs = [features, net.random("gamma", 8), net.constant("beta", np.linspace(0, 1, 8))]
        features = net.op("INSTANCE_NORM", inputs, {"norm": shape}, "InstanceNorm", epsilon=0.5)
    features = net.op("RELU", [net.pointwise("inner", features, 8)], {"active": shape})
    pads = net.constant("pads", [[0, 0], [1, 1], [1, 1], [0, 0]])
    padded = net.op("PADV2", [features, pads, net.constant("lowest", -np.inf)], {"padded": [1, 6, 6, 8]}, "PadV2")
    window = {"padding": VALID, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    pooled = net.op("MAX_POOL_2D", [padded], {"pooled": [1, 3, 3, 8]}, "Pool2D", **window)
    return net.save(path, net.dense("y", pooled, 5))


def text_model(path):
    """It takes (1, 6) ids below 40."""
    net = Circle()
    shape = [1, 6, 8]
    rows = net.op("GATHER", [net.random("table", 40, 8), net.input("ids", [1, 6], "int32")], {"rows": shape}, "Gather")
    rows = net.op("RESHAPE", [rows, net.constant("shape", shape)], {"reshaped": shape})
    normed = net.op("RMS_NORM", [rows, net.random("gamma", 8)], {"norm": shape}, "RmsNorm", epsilon=0.25)
    factors = [net.dense("query", normed, 8), normed]
    scores = net.op("BATCH_MATMUL", factors, {"scores": [1, 6, 6]}, "BatchMatMul", adjointRhs=True)
    return net.save(path, net.op("SOFTMAX", [scores], {"y": [1, 6, 6]}, "Softmax", beta=1.0))


def opened(path):
    """A file's tensors by name, its operators, and the tensors that it takes and gives."""
    content = path.read_bytes()
    assert content[4:8] == b"CIR0"
    model = circle.Model.ModelT.InitFromPackedBuf(content, 0)
    (graph,) = model.subgraphs
    tensors = [_tensor(model, tensor) for tensor in graph.tensors]

    def listed(numbers):
        return [tensors[number] for number in numbers if number >= 0]

    operators = [
        SimpleNamespace(
            code=CODES[model.operatorCodes[operator.opcodeIndex].builtinCode],
            options=operator.builtinOptions,
            inputs=listed(operator.inputs),
            outputs=listed(operator.outputs),
        )
        for operator in graph.operators
    ]
    return SimpleNamespace(
        tensors={tensor.name: tensor for tensor in tensors},
        operators=operators,
        codes=[operator.code for operator in operators],
        inputs=listed(graph.inputs),
        outputs=listed(graph.outputs),
        metadata=[entry.name for entry in model.metadata or ()],
    )


def _tensor(model, stored):
    data = model.buffers[stored.buffer].data
    grid = stored.quantization or table("QuantizationParameters")
    return SimpleNamespace(
        name=stored.name.decode(),
        type=TYPES[stored.type],
        shape=tuple(stored.shape),
        weights=None if data is None else data.view(TYPES[stored.type]).reshape(stored.shape),
        scale=grid.scale,
        zero_point=grid.zeroPoint,
        axis=grid.quantizedDimension,
        min=grid.min,
        max=grid.max,
    )


def computed(path, feeds):
    """The output for each feed. Each result is rounded to its grid; operators that move values move their codes."""
    model = opened(path)
    results = []
    for feed in feeds:
        stored = {id(model.inputs[0]): _encoded(model.inputs[0], feed)}
        for operator in model.operators:
            given = [stored.get(id(tensor), tensor.weights) for tensor in operator.inputs]
            (output,) = operator.outputs
            if operator.code in _MOVING:
                assert given[0].dtype == output.type
                stored[id(output)] = _MOVING[operator.code](*given)
                continue
            floats = [_decoded(*pair) for pair in zip(operator.inputs, given, strict=True)]
            result = _ARITHMETIC[operator.code](operator.options, *floats)
            if getattr(operator.options, "fusedActivationFunction", 0) == RELU:
                result = np.maximum(result, 0)
            stored[id(output)] = _encoded(output, result)
        results.append(_decoded(model.outputs[0], stored[id(model.outputs[0])]))
    return np.concatenate(results)


def _encoded(tensor, values):
    if tensor.scale is None:
        return values.astype(tensor.type)
    limits = np.iinfo(tensor.type)
    return np.clip(np.rint(values / tensor.scale) + tensor.zero_point, limits.min, limits.max).astype(tensor.type)


def _decoded(tensor, values):
    if tensor.scale is None or tensor.type == "float32":
        return values.astype(np.float64)
    shape = [-1 if axis == tensor.axis else 1 for axis in range(values.ndim)]
    return (values - tensor.zero_point.reshape(shape)) * tensor.scale.reshape(shape).astype(np.float64)


def _product(options, x, weight, bias=0):
    return x @ weight.reshape(len(weight), -1).T + bias


def _instance_norm(options, x, gamma, beta):
    return (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + options.epsilon) * gamma + beta


def _padded(x, pads, value):
    assert value.dtype == x.dtype
    return np.pad(x, pads, constant_values=value)


_MOVING = {"GATHER": lambda rows, ids: rows[ids], "RESHAPE": np.reshape, "PADV2": _padded}
_ARITHMETIC = {
    "BATCH_MATMUL": lambda options, a, b: a @ (b.swapaxes(-1, -2) if options.adjointRhs else b),
    "CONV_2D": _product,
    "DEQUANTIZE": lambda options, x: x,
    "FULLY_CONNECTED": _product,
    "INSTANCE_NORM": _instance_norm,
    "MAX_POOL_2D": lambda options, x: x.reshape(1, 3, 2, 3, 2, -1).max((2, 4)),
    "MUL": lambda options, a, b: a * b,
    "QUANTIZE": lambda options, x: x,
    "RELU": lambda options, x: np.maximum(x, 0),
    "RMS_NORM": lambda options, x, gamma: x / np.sqrt((x * x).mean(-1, keepdims=True) + options.epsilon) * gamma,
    "SOFTMAX": lambda options, x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}
