"""Activation functions that are options of other operators: taken out for planning, and put back for writing."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Graph, Operator, Subgraph, Tensor

_OPTION = "fusedActivationFunction"
_FUNCTIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}  # by their number in that option
_NUMBERS = {code: number for number, code in _FUNCTIONS.items()}

# Their output may lie on any grid, so it can as well be that of the function's result.
_FREE_OUTPUT = ("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "DIV", "FULLY_CONNECTED", "MUL", "SUB", "TRANSPOSE_CONV")
_USUALLY_FUSED = ("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL")  # in every runtime
# In recurrent operators, the option means something else: the function inside the cell.
_APPLY_IT_LAST = (*_FREE_OUTPUT, "AVERAGE_POOL_2D", "CONCATENATION", "INSTANCE_NORM", "L2_POOL_2D", "MAX_POOL_2D")


def unfused(graph: Graph) -> Graph:
    """Each function becomes an operator, whose output has the old name. The value before it can then be observed."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            function = _FUNCTIONS.get(operator.option(_OPTION))
            if function is None or operator.code not in _APPLY_IT_LAST:
                editor.append(operator)
                continue
            (output,) = (graph.tensors[name] for name in operator.outputs)
            before = output.like(editor.fresh(f"{output.name}/before_{function}"), output.type, output.quantization)
            editor.append(replace(operator.with_options(**{_OPTION: 0}), outputs=(editor.put(before),)))
            name = editor.fresh(f"{operator.name}/{function}")
            editor.append(Operator(name, function, (before.name,), (output.name,), was_fused=True))

    return editor.rebuilt(build)


def fused(graph: Graph, also_separate_ones: bool = False) -> Graph:
    """Each function that was an option is one again, unless its operator's kernel could not then give its grid.

    `also_separate_ones` makes options of the functions on integers that the float model has as operators.
    """
    editor = LiteRtEditor(graph)

    def may_be_an_option(operator: Operator) -> bool:
        is_on_integers = operator.code in _NUMBERS and graph.tensors[operator.inputs[0]].grid is not None
        return operator.was_fused or (also_separate_ones and is_on_integers)

    def build(subgraph: Subgraph) -> None:
        uses = Counter(name for operator in subgraph.operators for name in operator.inputs)
        uses.update(subgraph.outputs)
        functions = {operator.inputs[0]: operator for operator in subgraph.operators if may_be_an_option(operator)}
        absorbed = set()
        for operator in subgraph.operators:
            function = functions.get(operator.outputs[0]) if operator.outputs else None
            if function and uses[operator.outputs[0]] == 1 and _can_fuse(graph, operator, function):
                absorbed.add(function)
                editor.append(
                    replace(operator.with_options(**{_OPTION: _NUMBERS[function.code]}), outputs=function.outputs)
                )
            elif operator not in absorbed:
                editor.append(operator)

    return editor.rebuilt(build)


def _can_fuse(graph: Graph, operator: Operator, function: Operator) -> bool:
    before = graph.tensors[operator.outputs[0]]
    after = graph.tensors[function.outputs[0]]
    if operator.code not in _APPLY_IT_LAST or function.code == "TANH":  # LiteRT's kernels ignore a fused TANH
        return False
    has_room = operator.options is not None and not operator.option(_OPTION)
    if not (function.was_fused or (has_room and operator.code in _USUALLY_FUSED)):
        return False
    return before.type == after.type and (operator.code in _FREE_OUTPUT or _parameters(before) == _parameters(after))


def _parameters(tensor: Tensor) -> object:
    return tensor.quantization and tensor.quantization.key
