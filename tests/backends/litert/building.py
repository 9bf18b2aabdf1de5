"""Small .tflite models, built and read with LiteRT's own classes and run on its interpreter."""

from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest

from tests.support import normal

schema = pytest.importorskip("ai_edge_litert.schema_py_generated", reason="needs the litert extra")
runtime = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the litert extra")

RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
SAME, VALID = 0, 1
CODES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
KERNELS = runtime.OpResolverType


class Net:
    """One subgraph. A tensor is known by its number, and the interpreter works out the shapes of results."""

    def __init__(self, model=None, seed=0):
        self.model = model or schema.ModelT(3, [], [], "built for a test", [schema.BufferT()], None, [], [])
        self.graph = schema.SubGraphT([], [], [], [])
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)
        self._seed = seed

    def subgraph(self):
        return Net(self.model, self._seed + 1000 * len(self.model.subgraphs))

    def tensor(self, shape, dtype="float32", name=None, buffer=0):
        name = f"t{self.number}_{len(self.graph.tensors)}" if name is None else name
        kind = getattr(schema.TensorType, dtype.upper())
        self.graph.tensors.append(schema.TensorT([int(size) for size in shape], kind, buffer, name))
        return len(self.graph.tensors) - 1

    def shape(self, tensor):
        return tuple(self.graph.tensors[tensor].shape)

    def input(self, *shape, dtype="float32", name="x", free=False):
        tensor = self.tensor(shape, dtype, name)
        if free:
            self.graph.tensors[tensor].shapeSignature = [-1, *shape[1:]]
        self.graph.inputs.append(tensor)
        return tensor

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype({"float64": "float32", "int64": "int32"}.get(values.dtype.name, values.dtype))
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        return self.tensor(values.shape, values.dtype.name, buffer=len(self.model.buffers) - 1)

    def random(self, *shape, scale=1.0):
        self._seed += 1
        return normal(*shape, seed=self._seed, scale=scale)

    def op(self, code, *inputs, table=None, outputs=1, dtype="float32", shapes=None, name=None, **options):
        """An input is a tensor's number, None, or the values of a constant. `table` names the options' class."""
        given = self._numbers(inputs)
        dtypes = [dtype] * outputs if isinstance(dtype, str) else dtype
        results = [self.tensor((), each, name) for each in dtypes]
        operator = self._append(code, given, results, table, **options)
        for result, shape in zip(results, shapes or self._shapes(operator), strict=True):
            self.graph.tensors[result].shape = [int(size) for size in shape]
        return results[0] if len(results) == 1 else results

    def _numbers(self, inputs):
        return [-1 if item is None else item if type(item) is int else self.constant(item) for item in inputs]

    def _append(self, code, given, results, table=None, **options):
        number = getattr(schema.BuiltinOperator, code)
        first_version = 2 if code == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(schema.OperatorCodeT(min(number, 127), None, first_version, number))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, given, results)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.graph.operators.append(operator)
        return operator

    def _shapes(self, operator):
        used = [number for number in dict.fromkeys([*operator.inputs, *operator.outputs]) if number >= 0]
        tensors = [schema.TensorT(**vars(self.graph.tensors[number])) for number in used]
        buffers = [schema.BufferT()]
        for tensor in tensors:
            if tensor.buffer:
                buffers.append(self.model.buffers[tensor.buffer])
                tensor.buffer = len(buffers) - 1
        alone = schema.OperatorT(**vars(operator))
        alone.opcodeIndex = 0
        alone.inputs = [used.index(number) if number >= 0 else -1 for number in operator.inputs]
        alone.outputs = [used.index(number) for number in operator.outputs]
        fed = [number for number in dict.fromkeys(alone.inputs) if number >= 0 and not tensors[number].buffer]
        graph = schema.SubGraphT(tensors, fed, alone.outputs, [alone])
        model = schema.ModelT(3, self.model.operatorCodes[-1:], [graph], None, buffers)
        return [details["shape"] for details in interpreter(packed(model), KERNELS.BUILTIN_REF).get_output_details()]

    def conv(self, x, channels, kernel=3, stride=1, act=0, padding=SAME, groups=1, dilation=1, weight=None, **more):
        depth = self.shape(x)[-1] // groups
        if weight is None:
            weight = self.random(channels, kernel, kernel, depth, scale=(kernel * kernel * depth) ** -0.5)
        window = {"strideH": stride, "strideW": stride, "dilationHFactor": dilation, "dilationWFactor": dilation}
        bias = self.random(channels, scale=0.1)
        return self.op(
            "CONV_2D", x, weight, bias, table="Conv2D", padding=padding, fusedActivationFunction=act, **window, **more
        )

    def depthwise(self, x, multiplier=1, stride=1, act=0):
        channels = self.shape(x)[-1] * multiplier
        options = {"strideH": stride, "strideW": stride, "depthMultiplier": multiplier, "fusedActivationFunction": act}
        weights = self.random(1, 3, 3, channels, scale=1 / 3), self.random(channels, scale=0.1)
        return self.op("DEPTHWISE_CONV_2D", x, *weights, table="DepthwiseConv2D", **options)

    def transposed(self, x, channels):
        count, height, width, depth = self.shape(x)
        weight = self.random(channels, 3, 3, depth, scale=(2 * depth) ** -0.5)
        shape = [count, 2 * height, 2 * width, channels]
        bias = self.random(channels, scale=0.5)
        return self.op("TRANSPOSE_CONV", shape, weight, x, bias, table="TransposeConv", strideH=2, strideW=2)

    def dense(self, x, outputs, act=0, bias=True, weight=None, flatten=False, **more):
        width = int(np.prod(self.shape(x)[1:])) if flatten else self.shape(x)[-1]
        weight = self.random(outputs, width, scale=width**-0.5) if weight is None else weight
        options = {"fusedActivationFunction": act, "keepNumDims": not flatten and len(self.shape(x)) > 2}
        bias = self.random(outputs, scale=0.1) if bias else None
        return self.op("FULLY_CONNECTED", x, weight, bias, table="FullyConnected", **options, **more)

    def pool(self, code, x, size=2, act=0):
        window = {"strideH": size, "strideW": size, "filterHeight": size, "filterWidth": size}
        return self.op(code, x, table="Pool2D", fusedActivationFunction=act, **window)

    def add(self, a, b, act=0, **more):
        return self.op("ADD", a, b, table="Add", fusedActivationFunction=act, **more)

    def mul(self, a, b):
        return self.op("MUL", a, b, table="Mul")

    def concat(self, *parts, axis=-1):
        return self.op("CONCATENATION", *parts, table="Concatenation", axis=axis)

    def mean(self, x, axes=(1, 2), keep=False):
        return self.op("MEAN", x, np.array(axes), table="Reducer", keepDims=keep)

    def softmax(self, x, **more):
        return self.op("SOFTMAX", x, table="Softmax", beta=1.0, **more)

    def lstm(self, x, units, cell_clip=0.0):
        """Keras' fused LSTM, whose state lives on from one call to the next."""
        _, steps, width = self.shape(x)
        state = [self.tensor((1, units)) for _ in range(2)]
        for tensor in state:
            self.graph.tensors[tensor].isVariable = True
        weights = [self.random(units, size, scale=size**-0.5) for size in [width] * 4 + [units] * 4]
        biases = [self.random(units, scale=0.5) for _ in range(4)]
        inputs = [x, *weights, *[None] * 3, *biases, None, None, *state, *[None] * 4]
        options = {"table": "UnidirectionalSequenceLSTM", "fusedActivationFunction": TANH, "cellClip": cell_clip}
        return self.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, shapes=[(1, steps, units)], **options)

    def variable(self, initial):
        """The handle of a resource variable."""
        handle = {"table": "VarHandle", "dtype": "resource", "container": "", "sharedName": "state", "shapes": [()]}
        start = self.subgraph()
        start.statement("ASSIGN_VARIABLE", start.op("VAR_HANDLE", **handle), initial)
        self.statement("CALL_ONCE", table="CallOnce", initSubgraphIndex=start.number)
        return self.op("VAR_HANDLE", **handle)

    def statement(self, code, *inputs, **options):
        """An operator without outputs."""
        self._append(code, self._numbers(inputs), [], **options)

    def custom(self, name, settings, *inputs, shapes):
        results = self.op("CUSTOM", *inputs, outputs=len(shapes), shapes=shapes)
        self.model.operatorCodes[-1].customCode = name
        self.graph.operators[-1].customOptions = np.frombuffer(settings, np.uint8)
        return results

    def gives(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def sign(self, key, inputs, outputs):
        def entries(names, tensors):
            return [schema.TensorMapT(*pair) for pair in zip(names, tensors, strict=True)]

        maps = entries(inputs, self.graph.inputs), entries(outputs, self.graph.outputs)
        self.model.signatureDefs.append(schema.SignatureDefT(*maps, key, self.number))
        return self

    def note(self, name, content):
        self.model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        self.model.metadata.append(schema.MetadataT(name, len(self.model.buffers) - 1))
        return self

    def save(self, folder, name="model.tflite"):
        path = folder / name
        path.write_bytes(packed(self.model))
        return path

    def feeds(self, count=8, seed=0):
        """Batches for a model whose inputs are floats."""
        return [
            tuple(normal(*self.shape(tensor), seed=1000 * seed + 10 * index + tensor) for tensor in self.graph.inputs)
            for index in range(count)
        ]


def classifier(free=False):
    net = Net()
    stem = net.conv(net.input(1, 12, 12, 3, free=free), 8, act=RELU, name="stem")
    inner = net.conv(net.depthwise(stem, act=RELU6), 8, kernel=1, name="pointwise")
    pooled = net.pool("MAX_POOL_2D", net.add(stem, inner, act=RELU))
    features = net.mean(net.conv(pooled, 16, act=RELU, name="last"))
    return net.gives(net.softmax(net.dense(features, 5, name="head"), name="scores"))


def ring_buffer():
    """It keeps its last frames in a resource variable, which starts at zero."""
    net = Net()
    handle = net.variable(np.zeros((1, 7, 32)))
    frame = net.dense(net.input(1, 1, 16), 32, act=RELU)
    window = net.concat(net.op("READ_VARIABLE", handle, shapes=[(1, 7, 32)]), frame, axis=1)
    net.statement("ASSIGN_VARIABLE", handle, net.op("SLICE", window, [0, 1, 0], [1, 7, 32]))
    return net.gives(net.dense(net.dense(net.op("RESHAPE", window, [1, 256]), 64, act=RELU), 8))


def with_lstm(cell_clip=0.0):
    net = Net()
    hidden = net.lstm(net.dense(net.input(1, 4, 8), 24), 32, cell_clip)
    return net.gives(net.dense(hidden, 6, flatten=True))


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def operators(content, subgraph=0):
    """Each operator's code, version, options and tensors. A tensor has its type by name, and `values`."""
    model = unpacked(content)
    graph = model.subgraphs[subgraph]

    def tensor(number):
        stored = graph.tensors[number]
        data = model.buffers[stored.buffer].data
        kind = TYPES[stored.type]
        quantization = stored.quantization or schema.QuantizationParametersT()
        return SimpleNamespace(
            name=stored.name.decode(),
            type=kind,
            values=None if data is None or stored.sparsity else data.view(kind).reshape(stored.shape),
            scale=quantization.scale,
            zero_point=quantization.zeroPoint,
            axis=quantization.quantizedDimension,
        )

    return [
        SimpleNamespace(
            code=CODES[model.operatorCodes[operator.opcodeIndex].builtinCode],
            version=model.operatorCodes[operator.opcodeIndex].version,
            options=operator.builtinOptions,
            inputs=[tensor(number) for number in operator.inputs if number >= 0],
            outputs=[tensor(number) for number in operator.outputs],
        )
        for operator in graph.operators
    ]


def codes(content, subgraph=0):
    return [operator.code for operator in operators(content, subgraph)]


def interpreter(content, kernels=KERNELS.AUTO):
    loaded = runtime.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    loaded.allocate_tensors()
    return loaded


def run(content, feeds, kernels=KERNELS.AUTO):
    """Each output for all the feeds in a row, flat, and in float whatever the types of the inputs and outputs."""
    loaded = interpreter(content, kernels)
    results = []
    for feed in feeds:
        for details, array in zip(loaded.get_input_details(), feed, strict=True):
            scale, zero_point = details["quantization"]
            if scale:
                limits = np.iinfo(details["dtype"])
                array = np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max).astype(limits.dtype)
            loaded.set_tensor(details["index"], array)
        loaded.invoke()
        results.append([_floats(loaded, details).ravel() for details in loaded.get_output_details()])
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def _floats(loaded, details):
    values = loaded.get_tensor(details["index"]).astype(np.float64)
    scale, zero_point = details["quantization"]
    return (values - zero_point) * scale if scale else values


def worst_sqnr(path, content, feeds, kernels=KERNELS.AUTO):
    pairs = zip(run(path.read_bytes(), feeds), run(content, feeds, kernels), strict=True)
    return min(10 * np.log10(np.sum(want**2) / max(np.sum((want - got) ** 2), 1e-30)) for want, got in pairs)
