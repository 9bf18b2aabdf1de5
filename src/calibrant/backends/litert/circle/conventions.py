"""Where a Circle file says the same as a LiteRT one in another way. A `Graph` in memory has LiteRT's way.

- BATCH_MATMUL's options have other names.
- A layer with integer weights and a float input reads the codes itself, with no DEQUANTIZE before it.
- An output that ONE converts to another type has "_Quantize" or "_Dequantize" after the float model's name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from calibrant.backends.litert.circle.operators import check_operators
from calibrant.backends.litert.circle.simulation import holds_codes
from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import FLOAT, Graph, Names, Operator, Options, Subgraph, Tensor
from calibrant.backends.litert.layouts import WEIGHT_INDEX
from calibrant.errors import some_names, warn

CONVERSION_SUFFIXES = {"QUANTIZE": "_Quantize", "DEQUANTIZE": "_Dequantize"}

_CONVERTED = re.compile(f"({'|'.join(CONVERSION_SUFFIXES.values())})+$")
_OPTIONS_IN_FILE = {"adjX": "adjointLhs", "adjY": "adjointRhs"}
_OPTIONS_IN_MEMORY = {in_file: in_memory for in_memory, in_file in _OPTIONS_IN_FILE.items()}
_READ_CODES_THEMSELVES = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_SIGNED = ("int4", "int8", "int16")
_PAD_VALUE = 2  # the position of PADV2's
# Metadata that refers to operators by their position.
_OPERATOR_TABLES = (b"ONE_execution_plan_table", b"ONE_op_table", b"ONE_source_table")


def from_file(graph: Graph) -> Graph:
    check_operators(graph)
    for tensor in filter(holds_codes, graph.tensors.values()):
        _check_scales(tensor)
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            if _reads_codes_beside_floats(graph, operator):
                codes = graph.tensors[operator.inputs[WEIGHT_INDEX]]
                floats = editor.compute("DEQUANTIZE", [codes.name], codes.like(editor.fresh(f"{codes.name}_{FLOAT}")))
                operator = operator.with_input(WEIGHT_INDEX, floats)
            editor.append(_with_option_names(operator, _OPTIONS_IN_MEMORY))

    return _with_float_models_outputs(editor.rebuilt(build))


def to_file(graph: Graph) -> Graph:
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        sources = {op.outputs[0]: op.inputs[0] for op in subgraph.operators if op.code == "DEQUANTIZE"}
        operators = [_with_its_codes(graph, operator, sources) for operator in subgraph.operators]
        for operator in without_unused_conversions(operators, subgraph):
            editor.append(_with_option_names(_with_pad_on_grid(editor, operator), _OPTIONS_IN_FILE))

    metadata = {name: content for name, content in graph.metadata.items() if name not in _OPERATOR_TABLES}
    if dropped := [name.decode() for name in graph.metadata if name not in metadata]:
        warn(f"The metadata {some_names(dropped)} would not fit the new operators, and was left out. Make it again.")
    return replace(editor.rebuilt(build), metadata=metadata)


def without_unused_conversions(operators: list[Operator], subgraph: Subgraph) -> list[Operator]:
    """`operators` are to replace those of the subgraph."""
    used = {*subgraph.outputs, *(name for operator in operators for name in operator.inputs)}
    return [op for op in operators if op.code not in CONVERSION_SUFFIXES or op.outputs[0] in used]


def name_in_file(tensor: Tensor) -> str:
    return tensor.name if not tensor.stored_name else tensor.stored_name.decode(errors="backslashreplace")


def _check_scales(tensor: Tensor) -> None:
    quantization = tensor.quantization
    assert quantization
    count = quantization.scale.size
    fits_an_axis = quantization.axis >= 0 and tensor.shape[quantization.axis : quantization.axis + 1] == (count,)
    if quantization.zero_point.size != count or not (count == 1 or fits_an_axis):
        raise ValueError(f"the scales and zero points of {tensor.name!r} do not fit its shape")


def _reads_codes_beside_floats(graph: Graph, operator: Operator) -> bool:
    if operator.code not in _READ_CODES_THEMSELVES:
        return False
    weight = graph.tensors[operator.inputs[WEIGHT_INDEX]]
    return graph.tensors[operator.inputs[0]].type == FLOAT and weight.is_dense and holds_codes(weight)


def _with_its_codes(graph: Graph, operator: Operator, sources: Mapping[str, str]) -> Operator:
    """`sources` has the input of each DEQUANTIZE, by its output."""
    codes = graph.tensors.get(sources.get(operator.input(WEIGHT_INDEX), ""))
    if operator.code in _READ_CODES_THEMSELVES and codes and codes.is_dense and codes.type in _SIGNED:
        return operator.with_input(WEIGHT_INDEX, codes.name)
    return operator


def _with_pad_on_grid(editor: LiteRtEditor, operator: Operator) -> Operator:
    """A plan has no codes for the minus infinity that is padded with before a pool. The lowest code stands for it."""
    if operator.code != "PADV2":
        return operator
    output = editor.tensors[operator.outputs[0]]
    value = editor.tensors[operator.inputs[_PAD_VALUE]]
    if output.grid is None or value.type != FLOAT or not value.is_dense:
        return operator
    codes = output.grid.quantize(value.values().clip(*output.grid.range))
    stored = Tensor.constant(editor.fresh(value.name), codes, output.quantization)
    return operator.with_input(_PAD_VALUE, editor.put(replace(stored, stored_name=name_in_file(value).encode())))


def _with_option_names(operator: Operator, names: Mapping[str, str]) -> Operator:
    if operator.code != "BATCH_MATMUL" or operator.options is None:
        return operator
    fields = {names.get(name, name): value for name, value in operator.options.fields.items()}
    return replace(operator, options=Options(operator.options.table, fields))


def _with_float_models_outputs(graph: Graph) -> Graph:
    """Each converted output gets its old name back, and the tensor that had it is named by its type."""
    main = graph.main
    names = Names(graph.tensors)
    converted = {op.outputs[0] for op in main.operators if op.code in CONVERSION_SUFFIXES}
    new_names: dict[str, str] = {}
    for name in filter(converted.__contains__, main.outputs):
        old = _CONVERTED.sub("", name)
        if old in graph.tensors and old not in (*main.inputs, *main.outputs, *new_names):
            new_names[name] = old
            new_names[old] = names.fresh(f"{old}_{graph.tensors[old].type}")
    return _renamed(graph, new_names) if new_names else graph


def _renamed(graph: Graph, new_names: Mapping[str, str]) -> Graph:
    """With other names for some activations of the main subgraph. The file's names stay."""

    def each(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new_names.get(name, name) for name in names)

    tensors = {name: tensor for name, tensor in graph.tensors.items() if name not in new_names}
    for old, new in new_names.items():
        tensor = graph.tensors[old]
        tensors[new] = replace(tensor, name=new, stored_name=name_in_file(tensor).encode())
    operators = tuple(replace(op, inputs=each(op.inputs), outputs=each(op.outputs)) for op in graph.main.operators)
    main = replace(graph.main, outputs=each(graph.main.outputs), operators=operators)
    signatures = tuple(
        replace(signature, outputs={key: new_names.get(name, name) for key, name in signature.outputs.items()})
        for signature in graph.signatures
    )
    return replace(graph, tensors=tensors, subgraphs=(main, *graph.subgraphs[1:]), signatures=signatures)
