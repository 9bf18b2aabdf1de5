"""The version that an operator must declare for its types, so that an old runtime refuses what it would get wrong.

The numbers are those of `GetBuiltinOperatorVersion` in TensorFlow's op_version.cc. Other operators have one version
for all types.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from calibrant.backends.litert.graph import FLOAT, Graph, Operator, Tensor
from calibrant.backends.litert.layouts import file_position

_FOR_INT8 = {
    **dict.fromkeys(("BROADCAST_TO", "CAST", "CONV_2D", "DEPTHWISE_CONV_2D", "MUL", "TILE"), 3),
    **dict.fromkeys(("ABS", "ADD", "ARG_MAX", "ARG_MIN", "AVERAGE_POOL_2D", "BATCH_MATMUL", "BATCH_TO_SPACE_ND"), 2),
    **dict.fromkeys(("CONCATENATION", "DEPTH_TO_SPACE", "DEQUANTIZE", "GATHER", "GELU", "L2_NORMALIZATION"), 2),
    **dict.fromkeys(("LOG_SOFTMAX", "LOGISTIC", "MAX_POOL_2D", "MAXIMUM", "MEAN", "MINIMUM", "MIRROR_PAD"), 2),
    **dict.fromkeys(("PACK", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6", "RESIZE_BILINEAR"), 2),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "SLICE", "SOFTMAX", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH"), 2),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "SQUARED_DIFFERENCE", "STRIDED_SLICE", "SUB", "SUM", "TANH"), 2),
    **dict.fromkeys(("TRANSPOSE", "UNPACK"), 2),
    "FULLY_CONNECTED": 4,
    "TRANSPOSE_CONV": 3,
}
_FOR_INT16 = {
    **_FOR_INT8,
    **dict.fromkeys(("ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE", "GATHER_ND"), 3),
    **dict.fromkeys(("LOGISTIC", "MAX_POOL_2D", "MEAN", "MIRROR_PAD", "PACK", "PAD", "PADV2", "REDUCE_MAX"), 3),
    **dict.fromkeys(("REDUCE_MIN", "RELU", "RELU6", "SOFTMAX", "TANH"), 3),
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "CONV_2D", "GATHER", "MAXIMUM", "MINIMUM", "MUL", "RESIZE_BILINEAR"), 4),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_BATCH_ND", "SPLIT", "UNPACK"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "SUB", "TRANSPOSE"), 5),
    "FULLY_CONNECTED": 7,
    "LEAKY_RELU": 2,
}
_BY_TYPE = {"int8": _FOR_INT8, "int16": _FOR_INT16, "int4": {"DEQUANTIZE": 6}}
_DEQUANTIZE_PER_CHANNEL = 5
_QUANTIZE_TO_INT16 = 2
_FULLY_CONNECTED_AT_RUN_TIME = 12  # a float input that is rounded by the kernel, and a weight with a scale for each row
_FULLY_CONNECTED_WIDE = 11  # int16 with a scale for each row. Older runtimes load version 7, and compute noise
_TRANSPOSE_CONV_WITH_FUNCTION = 4

# The first runtime that has an operator's version, from TensorFlow's runtime_version.cc. The rest of those that
# Calibrant writes are in the oldest one here.
_RUNTIME_KEY = b"min_runtime_version"
_RUNTIME_BYTES = 16
_OLDEST_RUNTIME = (2, 5, 0)
_FIRST_RUNTIMES = {
    ("BATCH_TO_SPACE_ND", 4): (2, 12, 0),
    ("CAST", 3): (2, 8, 0),
    ("CONV_2D", 6): (2, 9, 0),
    ("DEQUANTIZE", 5): (2, 7, 0),
    ("FULLY_CONNECTED", 11): (2, 15, 0),
    ("FULLY_CONNECTED", 12): (2, 17, 0),
    ("GELU", 2): (2, 9, 0),
    ("MIRROR_PAD", 3): (2, 12, 0),
    ("SPACE_TO_BATCH_ND", 4): (2, 12, 0),
    ("TILE", 3): (2, 8, 0),
    ("TRANSPOSE_CONV", 4): (2, 13, 0),
}


def with_least_runtime(graph: Graph) -> Graph:
    """The graph with the metadata that names the oldest runtime for its operators. It is never lowered."""
    noted = re.findall(rb"\d{1,4}", graph.metadata.get(_RUNTIME_KEY, b""))[:3]
    needed = (_FIRST_RUNTIMES.get((operator.code, operator.version), _OLDEST_RUNTIME) for operator in graph.operators)
    version = ".".join(map(str, max([tuple(map(int, noted)), _OLDEST_RUNTIME, *needed])))
    return replace(graph, metadata={**graph.metadata, _RUNTIME_KEY: version.encode().ljust(_RUNTIME_BYTES, b"\0")})


def with_versions(graph: Graph) -> Graph:
    subgraphs = []
    for subgraph in graph.subgraphs:
        operators = [
            replace(op, version=max(op.version, _least_version(op, graph.tensors))) for op in subgraph.operators
        ]
        subgraphs.append(replace(subgraph, operators=tuple(operators)))
    return replace(graph, subgraphs=tuple(subgraphs))


def _least_version(operator: Operator, tensors: Mapping[str, Tensor]) -> int:
    data = tensors.get(operator.input(file_position(operator, 0)))
    if data is None:
        return 1
    has_many_scales = data.quantization is not None and data.quantization.scale.size > 1
    if operator.code == "DEQUANTIZE" and data.type == "int8" and has_many_scales:
        return _DEQUANTIZE_PER_CHANNEL
    if operator.code == "QUANTIZE" and tensors[operator.outputs[0]].type == "int16":
        return _QUANTIZE_TO_INT16
    if operator.code == "FULLY_CONNECTED" and data.type == FLOAT and tensors[operator.inputs[1]].type == "int8":
        return _FULLY_CONNECTED_AT_RUN_TIME
    if operator.code == "FULLY_CONNECTED" and data.type == "int16" and tensors[operator.inputs[1]].grid is None:
        return _FULLY_CONNECTED_WIDE
    if operator.code == "TRANSPOSE_CONV" and operator.option("fusedActivationFunction"):
        return _TRANSPOSE_CONV_WITH_FUNCTION
    return _BY_TYPE.get(data.type, {}).get(operator.code, 1)
