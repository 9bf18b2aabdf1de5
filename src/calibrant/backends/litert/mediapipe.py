"""MediaPipe's custom operators, which only the interpreter's default delegate runs."""

from __future__ import annotations

import struct
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Graph, Operator, Options, Subgraph

_TRANSPOSED_CONVOLUTION = b"Convolution2DTransposeBias"
_WITHOUT_BUILTIN = (b"MaxPoolingWithArgmax2D", b"MaxUnpooling2D")
_SETTINGS = struct.Struct("<3i")  # the padding and both strides, as the runtime's own C struct holds them
_PADDINGS = {1: 0, 2: 1}  # SAME and VALID, from that struct's numbers to the schema's
_WITH_BIAS = 3  # the version of TRANSPOSE_CONV that has one


def needs_delegate(graph: Graph) -> bool:
    return any(operator.custom_code in (_TRANSPOSED_CONVOLUTION, *_WITHOUT_BUILTIN) for operator in graph.operators)


def with_builtin_convolutions(graph: Graph) -> Graph:
    """The transposed convolution is older than LiteRT's own with a bias, which has integer kernels."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            is_custom = operator.custom_code == _TRANSPOSED_CONVOLUTION
            editor.append(_as_builtin(editor, operator) if is_custom else operator)

    return editor.rebuilt(build)


def _as_builtin(editor: LiteRtEditor, operator: Operator) -> Operator:
    given, weight, bias = operator.inputs
    output = editor.tensors[operator.outputs[0]]
    if output.free_axes:  # the builtin one is told its output's shape
        return operator
    padding, stride_w, stride_h = _SETTINGS.unpack_from(bytes(operator.fields["customOptions"]))
    options = Options("TransposeConvOptions", {"padding": _PADDINGS[padding], "strideW": stride_w, "strideH": stride_h})
    shape = editor.constant(f"{output.name}/shape", np.array(output.shape, np.int32))
    return replace(
        operator,
        code="TRANSPOSE_CONV",
        inputs=(shape, weight, given, bias),
        options=options,
        version=_WITH_BIAS,
        custom_code=None,
        fields={},
    )
