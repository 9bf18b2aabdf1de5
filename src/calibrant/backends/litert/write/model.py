"""Writes a whole plan.

A LiteRT operator computes on integers if its tensors are integers. So one whose inputs and outputs all have a grid in
the plan gets them as its types. Any other stays float, with QUANTIZE and DEQUANTIZE wherever the two kinds meet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.fusing import fused
from calibrant.backends.litert.graph import FLOAT, Graph, Operator, Options, Quantization, Subgraph
from calibrant.backends.litert.layouts import file_position
from calibrant.backends.litert.rescalings import with_rescalings
from calibrant.backends.litert.sparsity import with_sparse_constants
from calibrant.backends.litert.write.constants import Constants
from calibrant.backends.litert.write.forms import Form, Forms, same_form
from calibrant.backends.litert.write.lstm import with_integer_state
from calibrant.backends.litert.write.names import with_short_names
from calibrant.backends.litert.write.portable import portable
from calibrant.backends.litert.write.versions import with_least_runtime, with_versions
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import find_layers
from calibrant.core.network.operators import SHAPE_QUERIES
from calibrant.core.numerics import Grid, Scheme
from calibrant.errors import CalibrantError, warn
from calibrant.graph.planning.entries import ActivationPlan, ConstantPlan, Mode
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.litert import LITERT
from calibrant.graph.targets.strategies.everywhere import FUSE_ACTIVATIONS
from calibrant.graph.targets.strategies.whole import edge_types

_MEMORY_PLAN = b"OfflineMemoryAllocation"  # metadata for microcontrollers, with an offset for each tensor
# By the width of the codes, how many times finer than its inputs a sum may be. The kernel adds with 20 or 15 further
# bits, of which it needs one for the carry; one more is spared.
_FINEST_SUM = {8: 2**18, 16: 2**13}


def write_plan(graph: Graph, network: Network, plan: Plan, target: Target) -> Graph:
    """The quantized graph. `network` describes `graph`, which was prepared."""
    decisions = _Decisions(network, plan, target)
    editor = LiteRtEditor(graph)
    written = editor.rebuilt(lambda subgraph: _SubgraphWriter(editor, subgraph, decisions).write())
    metadata = dict(graph.metadata)
    if metadata.pop(_MEMORY_PLAN, None) is not None:
        warn("The model's offline memory plan does not fit the quantized tensors, and was left out. Plan it again.")
    written = replace(written, metadata=metadata)
    if target.name == LITERT.name:
        written = with_least_runtime(with_versions(portable(written)))
        written = with_short_names(with_sparse_constants(written))
    else:
        written = with_versions(fused(written))
    return with_rescalings(written, plan.rescalings)


class _Decisions:
    """The plan's entries, by the names of what they concern."""

    def __init__(self, network: Network, plan: Plan, target: Target) -> None:
        self.network = network
        self.target = target
        self.ops = {op.name: op for op in network.ops}
        self.layers = {layer.name: layer for layer in find_layers(network)}
        self.layer_plans = {entry.name: entry for entry in plan.layers if entry.grid}
        self.tables = {table.name: table for table in plan.tables}
        self.constants: dict[str, list[ConstantPlan]] = defaultdict(list)
        for constant in plan.constants:
            self.constants[constant.op].append(constant)
        self._activations: dict[str, list[ActivationPlan]] = defaultdict(list)
        for activation in plan.activations:
            self._activations[activation.tensor].append(activation)
        self.inputs = self._edges(edge_types(network, network.inputs, plan.edges.inputs, "input"))
        self.outputs = self._edges(edge_types(network, network.outputs, plan.edges.outputs, "output"))

    def common(self, tensor: str) -> Form:
        """The grid that all of a tensor's consumers get it on."""
        return next((entry.grid for entry in self._activations[tensor] if entry.consumers is None), None)

    def own(self, op: Op, tensor: str) -> ActivationPlan | None:
        """What happens to a tensor on its way to this operator only."""
        return next((entry for entry in self._activations[tensor] if op.name in (entry.consumers or ())), None)

    def result(self, tensor: str) -> Form:
        """An integer kernel writes on the grid that follows its activation function, which saturation then applies."""
        network = self.network
        after = network.after_activation(tensor)
        was_fused = network.producer[after].attributes["was_fused"]
        is_one_kernel = was_fused or network.producer[tensor].kind in FUSE_ACTIVATIONS
        return self.common(tensor) or (self.common(after) if is_one_kernel else None)

    def is_integer(self, op: Op) -> bool:
        network = self.network
        results = [name for name in op.outputs if name in network.floats]
        if op.name in self.layers:
            entry = self.layer_plans.get(op.name)
            return entry is not None and entry.mode is Mode.STATIC and all(map(self.result, results))
        if op.kind in SHAPE_QUERIES:
            return True
        if not results:
            given = self.common(op.input(0))
            return op.kind in ("ArgMax", "ArgMin") and given is not None and given.scheme.format.bits == 8
        return all(map(self.result, results))

    def _edges(self, types: Mapping[str, str]) -> dict[str, Grid]:
        return {name: self._edge(name, dtype) for name, dtype in types.items()}

    def _edge(self, tensor: str, dtype: str) -> Grid:
        """The grid of an input or output that is to be of this type."""
        grids = [entry.grid for entry in self._activations[tensor] if entry.grid and not entry.transform]
        if not grids:
            raise CalibrantError(
                f"The plan has no range for {tensor!r}, so that cannot be {dtype}. Quantize with data and that type."
            )
        for grid in grids:
            if grid.scheme.dtype == dtype:
                return grid
        grid = grids[0]
        scheme = Scheme(dtype, symmetric=dtype == "int16")
        if scheme.format.bits != grid.scheme.format.bits:
            return scheme.grid(*grid.range)
        shift = scheme.format.lowest - grid.scheme.format.lowest
        return Grid(scheme, grid.scale, np.asarray(grid.zero_point + shift, np.int32))


class _SubgraphWriter:
    def __init__(self, editor: LiteRtEditor, subgraph: Subgraph, decisions: _Decisions) -> None:
        self._editor = editor
        self._subgraph = subgraph
        self._decisions = decisions
        self._floats = decisions.network.floats
        self._forms = Forms(editor, {name: decisions.outputs.get(name) for name in subgraph.outputs})
        self._constants = Constants(editor)
        self._scaled: dict[ActivationPlan, str] = {}

    def write(self) -> None:
        decisions = self._decisions
        for name in self._floats.intersection(self._subgraph.inputs):
            if name in self._subgraph.outputs and not same_form(
                decisions.inputs.get(name), decisions.outputs.get(name)
            ):
                raise CalibrantError(f"{name!r} is both an input and an output. Give both the same type.")
            self._forms.define(name, decisions.inputs.get(name), is_input=True)
        for operator in self._subgraph.operators:
            self._write_operator(operator, decisions.ops[operator.name])
        for name in dict.fromkeys(self._subgraph.outputs):
            self._forms.give_out(name, decisions.common(name))

    def _write_operator(self, operator: Operator, op: Op) -> None:
        decisions = self._decisions
        is_integer = decisions.is_integer(op)
        if not is_integer and op.kind == "Gather" and op.inputs[0] in decisions.tables:
            self._write_look_up(operator, op)
            return
        if op.kind in SHAPE_QUERIES:
            self._editor.append(operator.with_input(0, self._forms.computed(operator.inputs[0])))
            return

        inputs = [self._read(op, name, is_integer) if name in self._floats else name for name in operator.inputs]
        operator = self._with_constants(replace(operator, inputs=tuple(inputs)), op, is_integer)
        shared = self._shared_grid(operator, op) if is_integer else None
        if shared:
            inputs = [self._forms.converted(name, shared) if self._has_grid(name) else name for name in operator.inputs]
            operator = replace(operator, inputs=tuple(inputs))
        outputs = []
        for name in operator.outputs:
            form = shared or (decisions.result(name) if is_integer else None)
            outputs.append(self._forms.define(name, form) if name in self._floats else name)
        if is_integer and operator.option("potScaleInt16"):  # it would ask for scales that are powers of two
            operator = operator.with_options(potScaleInt16=False)
        operator = replace(operator, outputs=tuple(outputs))
        if is_integer and operator.code in ("ADD", "SUB"):
            self._append_sum(operator)
        elif is_integer and operator.code == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            self._editor.append(with_integer_state(self._editor, operator))
        else:
            self._editor.append(operator)

    def _append_sum(self, operator: Operator) -> None:
        """The kernel aborts if its output's grid is much finer than its inputs'. It then gets a coarser one first."""
        editor = self._editor
        output = editor.tensors[operator.outputs[0]]
        grid = output.grid
        assert grid
        coarsest = max(float(given.scale) for name in operator.inputs if (given := self._forms.form_of(name)))
        least_scale = coarsest / _FINEST_SUM[grid.scheme.format.bits]
        if grid.scale >= least_scale:
            editor.append(operator)
            return
        coarser = Quantization.of(replace(grid, scale=np.array(least_scale, np.float32)))
        first = editor.put(output.like(editor.fresh(f"{output.name}/coarse"), output.type, coarser))
        editor.append(replace(operator, outputs=(first,)))
        editor.compute("QUANTIZE", [first], output)

    def _read(self, op: Op, name: str, is_integer: bool) -> str:
        """The tensor that an operator gets for an activation."""
        forms = self._forms
        tensor = forms.computed(name)
        if common := self._decisions.common(name):
            tensor = forms.converted(tensor, common)
        own = self._decisions.own(op, name)
        if own and own.transform:
            tensor = self._with_gain(tensor, own)
        if own and own.grid:
            tensor = forms.converted(tensor, own.grid)
        return tensor if is_integer else forms.converted(tensor, None)

    def _with_gain(self, tensor: str, plan: ActivationPlan) -> str:
        """The channels of a layer's input are always on its last axis."""
        assert plan.transform
        if plan not in self._scaled:
            editor = self._editor
            floats = self._forms.converted(tensor, None)
            gain = editor.constant(f"{plan.tensor}/gain", plan.transform.gain.ravel())
            scaled = editor.tensors[floats].like(editor.fresh(f"{plan.tensor}/scaled"), FLOAT)
            self._scaled[plan] = editor.compute("MUL", [floats, gain], scaled, Options("MulOptions"))
        return self._scaled[plan]

    def _with_constants(self, operator: Operator, op: Op, is_integer: bool) -> Operator:
        decisions = self._decisions
        for constant in decisions.constants[op.name]:
            if operator.input(file_position(operator, constant.index)):  # or else only the network has it
                operator = self._constants.operand(operator, constant, as_floats=not is_integer)
        entry = decisions.layer_plans.get(op.name)
        if entry is None:
            return operator
        layer = decisions.layers[op.name]
        rounds_at_run_time = entry.mode is Mode.DYNAMIC and operator.code == "FULLY_CONNECTED"
        if rounds_at_run_time:
            options = Options("FullyConnectedOptions", operator.options.fields if operator.options else {})
            operator = replace(operator, options=options).with_options(asymmetricQuantizeInputs=True)
        operator = self._constants.weight(operator, layer, entry, as_floats=not (is_integer or rounds_at_run_time))
        given = operator.inputs[file_position(operator, 1 - layer.weight_index)]
        return self._constants.bias(operator, layer, entry, self._forms.form_of(given) if is_integer else None)

    def _shared_grid(self, operator: Operator, op: Op) -> Form:
        """The grid of all of the operator's tensors, if its kernel cannot rescale."""
        target = self._decisions.target
        if not target.needs_equal_grids:
            return None
        if op.kind in target.keeps_grid:
            return self._forms.form_of(operator.inputs[file_position(operator, 0)])
        return self._decisions.result(op.outputs[0]) if op.kind in target.passes_grid_back else None

    def _has_grid(self, tensor: str) -> bool:
        return bool(tensor) and self._forms.form_of(tensor) is not None

    def _write_look_up(self, operator: Operator, op: Op) -> None:
        table = self._decisions.tables[op.inputs[0]]
        owner = self._decisions.layer_plans[table.layer] if table.layer else table
        assert owner.grid and owner.codes is not None
        output = self._editor.tensors[self._forms.define(op.outputs[0], None)]
        self._constants.look_up(operator, op.inputs[1], output, owner.grid, owner.codes, table.gain)
