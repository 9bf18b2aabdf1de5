"""Steps that take a map of (1, height, width, channels) to another, and seeded random graphs made of them."""

import numpy as np

from tests.backends.litert.building import RELU, RELU6, RELU_N1_TO_1, VALID, Net


def _plain(code, table=None, **options):
    return lambda net, x: net.op(code, x, table=table, **options)


def _with_second_map(code, table=None, **options):
    return lambda net, x: net.op(code, x, net.conv(x, net.shape(x)[-1], kernel=1), table=table, **options)


def _resized(code, table):
    return lambda net, x: net.op(code, x, np.array(net.shape(x)[1:3]) + 2, table=table)


def _reduced(code):
    return lambda net, x: net.op(code, x, [1], table="Reducer", keepDims=True)


def _halves_swapped(net, x):
    first, second = net.op("SPLIT", np.int32(3), net.conv(x, 6), table="Split", numSplits=2, outputs=2)
    return net.concat(second, net.op("TANH", first))


def _unpacked_and_packed(net, x):
    parts = net.op("UNPACK", net.conv(x, 3), table="Unpack", num=3, axis=3, outputs=3)
    return net.op("PACK", parts[2], net.op("LOGISTIC", parts[0]), table="Pack", valuesCount=2, axis=3)


def _attention(net, x):
    scores = net.op("BATCH_MATMUL", net.dense(x, 4), net.dense(x, 4), table="BatchMatMul", adjY=True)
    return net.op("BATCH_MATMUL", net.softmax(scores), x, table="BatchMatMul")


def _flattened(net, x):
    return net.op("RESHAPE", net.dense(x, 64, flatten=True), [1, 4, 4, 4])


def _through_batch(net, x):
    blocks = net.op("SPACE_TO_BATCH_ND", _resized_to_even(net, x), [2, 2], [[0, 0], [0, 0]])
    return net.op("BATCH_TO_SPACE_ND", net.depthwise(blocks), [2, 2], [[0, 0], [0, 0]])


def _resized_to_even(net, x):
    return net.op("RESIZE_NEAREST_NEIGHBOR", x, [6, 6], table="ResizeNearestNeighbor")


def _one_row_dropped_and_restored(net, x):
    bounds = [0, -1, 0, 0], [0, 0, 0, 0], [1, 1, -1, 1]
    row = net.op("STRIDED_SLICE", x, *bounds, table="StridedSlice", beginMask=13, endMask=13, shrinkAxisMask=2)
    return net.add(x, net.op("EXPAND_DIMS", row, np.int32(1)))


_AROUND = [[0, 0], [1, 0], [1, 1], [0, 0]]

INTEGER_STEPS = {
    "conv": lambda net, x: net.conv(x, 6, act=RELU),
    "strided conv": lambda net, x: net.conv(x, 5, stride=2, act=RELU6),
    "dilated conv": lambda net, x: net.conv(x, 4, dilation=2, act=RELU_N1_TO_1),
    "grouped conv": lambda net, x: net.conv(net.conv(x, 8, kernel=1), 4, groups=2),
    "padded conv": lambda net, x: net.conv(net.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 4, padding=VALID),
    "depthwise": lambda net, x: net.depthwise(x, multiplier=2, act=RELU6),
    "transposed conv": lambda net, x: net.transposed(x, 3),
    "dense": lambda net, x: net.dense(x, 6, bias=False),
    "flattening dense": _flattened,
    "product with a matrix": lambda net, x: net.op(
        "BATCH_MATMUL", x, net.random(net.shape(x)[-1], 5), table="BatchMatMul"
    ),
    "product with a stack": lambda net, x: net.op(
        "BATCH_MATMUL", x, net.random(1, 1, net.shape(x)[-1], 5), table="BatchMatMul"
    ),
    "attention": _attention,
    "residual": _with_second_map("ADD", "Add", fusedActivationFunction=RELU),
    "difference": _with_second_map("SUB", "Sub", fusedActivationFunction=RELU),
    "squared difference": _with_second_map("SQUARED_DIFFERENCE"),
    "maximum": _with_second_map("MAXIMUM"),
    "minimum with a constant": lambda net, x: net.op("MINIMUM", x, np.float32(0.5)),
    "affine": lambda net, x: net.add(net.mul(x, 1 + net.random(net.shape(x)[-1], scale=0.2)), net.random(1, scale=0.2)),
    "gate": lambda net, x: net.mul(x, net.op("LOGISTIC", net.conv(net.mean(x, keep=True), net.shape(x)[-1], kernel=1))),
    "swish": lambda net, x: net.mul(x, net.op("LOGISTIC", x)),
    "concat": lambda net, x: net.concat(x, net.op("LOGISTIC", x), net.conv(x, 3), net.random(*net.shape(x)[:3], 1)),
    "split": _halves_swapped,
    "pack": _unpacked_and_packed,
    "max pool": lambda net, x: net.pool("MAX_POOL_2D", x, act=RELU),
    "average pool": lambda net, x: net.pool("AVERAGE_POOL_2D", x),
    "prelu": lambda net, x: net.op("PRELU", x, net.random(1, 1, net.shape(x)[-1], scale=0.3)),
    "relu": _plain("RELU"),
    "relu6": _plain("RELU6"),
    "relu to 1": _plain("RELU_0_TO_1"),
    "leaky relu": _plain("LEAKY_RELU", "LeakyRelu", alpha=0.1),
    "hard swish": _plain("HARD_SWISH"),
    "gelu": _plain("GELU", "Gelu"),
    "elu": _plain("ELU"),
    "abs": _plain("ABS"),
    "tanh": _plain("TANH"),
    "log softmax": lambda net, x: net.op("LOG_SOFTMAX", net.conv(x, 4)),
    "normalization": lambda net, x: net.op("L2_NORMALIZATION", net.conv(x, 8), table="L2Norm"),
    "bilinear": _resized("RESIZE_BILINEAR", "ResizeBilinear"),
    "nearest": _resized("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "mirror": lambda net, x: net.op("MIRROR_PAD", x, _AROUND, table="MirrorPad", mode=1),
    "pad with a value": lambda net, x: net.op("PADV2", x, _AROUND, np.float32(-2)),
    "transpose": lambda net, x: net.op("TRANSPOSE", x, [0, 3, 1, 2]),
    "slice": lambda net, x: net.op("SLICE", net.conv(x, 5), [0, 0, 0, 1], [-1, -1, -1, 3]),
    "strided slice": _one_row_dropped_and_restored,
    "gather": lambda net, x: net.op("GATHER", x, [0, 0, net.shape(x)[-1] - 1], table="Gather", axis=3),
    "gather nd": lambda net, x: net.op("GATHER_ND", x, [[0]]),
    "squeeze": lambda net, x: net.op(
        "SQUEEZE", net.op("EXPAND_DIMS", x, np.int32(0)), table="Squeeze", squeezeDims=[0]
    ),
    "tile": lambda net, x: net.op("TILE", x, [1, 1, 2, 1]),
    "broadcast": lambda net, x: net.add(x, net.op("BROADCAST_TO", net.mean(x, keep=True), net.shape(x))),
    "depth to space": lambda net, x: net.op("DEPTH_TO_SPACE", net.conv(x, 8), table="DepthToSpace", blockSize=2),
    "space to depth": lambda net, x: net.op(
        "SPACE_TO_DEPTH", _resized_to_even(net, x), table="SpaceToDepth", blockSize=2
    ),
    "space to batch": _through_batch,
    "sum": _reduced("SUM"),
    "largest": _reduced("REDUCE_MAX"),
    "smallest": _reduced("REDUCE_MIN"),
    "mean of rows": _reduced("MEAN"),
}
FLOAT_STEPS = {
    "sine": _plain("SIN"),
    "negation": _plain("NEG"),
    "root": lambda net, x: net.op("RSQRT", net.add(net.op("SQUARE", x), np.float32(1))),
    "quotient": lambda net, x: net.op("DIV", x, np.float32(2), table="Div", fusedActivationFunction=RELU6),
}


def around(step):
    """The step between two convolutions."""
    net = Net()
    return net.gives(net.conv(step(net, net.conv(net.input(1, 6, 6, 3), 4)), 4, kernel=1))


def random_graph(seed):
    """Steps that each read one of the last two maps. Every map that nothing reads is an output."""
    random = np.random.default_rng(seed)
    steps = list((INTEGER_STEPS | FLOAT_STEPS if seed % 2 else INTEGER_STEPS).values())
    if seed % 2:
        steps += list(FLOAT_STEPS.values()) * 2
    net = Net(seed=100 * seed)
    maps = [net.input(1, 6, 6, 3)]
    maps.append(net.conv(maps[0], 4))
    unread = {maps[-1]}
    for index in random.integers(len(steps), size=5):
        given = maps[-1] if random.random() < 0.7 else maps[-2]
        maps.append(steps[index](net, given))
        unread = unread - {given} | {maps[-1]}
    return net.gives(*sorted(unread | {maps[random.integers(1, len(maps))]}))
