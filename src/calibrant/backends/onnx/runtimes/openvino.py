"""Runs a model on OpenVINO's CPU plug-in, and reads each layer's precision from its execution graph."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import onnx_ir as ir

from calibrant.backends.onnx.kernels import unquantized_operand
from calibrant.backends.onnx.marks import marked, marks_in, marks_of, without_marks
from calibrant.backends.onnx.runtimes.vendor import Refusal, VendorRunnable
from calibrant.backends.onnx.save import staging
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.weighted import weighted_nodes
from calibrant.data import Batch, Feed
from calibrant.errors import CalibrantError, import_extra
from calibrant.evaluate.kernels import Audit, NodeKernel
from calibrant.evaluate.runnable import Run
from calibrant.evaluate.runtime import Execution, Runtime
from calibrant.support.parallel import default_threads

_MULTIPLYING = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq")
_INTEGERS = ("u8", "i8")


class Kernel(NamedTuple):
    """One step of the execution graph."""

    kind: str
    implementation: str
    input_type: str  # of its first input; "" if it has none
    replaces: str  # the names of the model's nodes that were fused into it


class OpenVinoRunnable(VendorRunnable):
    title = "OpenVINO"
    module = "openvino"

    @property
    def runtime(self) -> Runtime:
        if isinstance(self._compiled, Refusal):
            return self.refused_runtime()
        version = import_openvino().__version__.partition("-")[0]
        return Runtime(f"OpenVINO {version}", Execution.RUN, is_timed=True)

    def start(self) -> Run:
        compiled = self._compiled
        if isinstance(compiled, Refusal):
            return super().start()
        request = compiled.create_infer_request()
        output_names = self.network.outputs

        def run(feed: Feed, origin: str) -> dict[str, Any]:
            inputs = {port: feed[name] for port in compiled.inputs for name in port.get_names() if name in feed}
            try:
                results = request.infer(inputs)
            except RuntimeError as error:
                raise CalibrantError(
                    f"{self.name} fails on {origin} in OpenVINO: {without_marks(str(error)).strip()} "
                    "Check that batch's shapes and values."
                ) from error
            return {name: results[index] for index, name in enumerate(output_names)}

        return run

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        compiled = self._compiled
        if isinstance(compiled, Refusal):
            return self.refused_audit(compiled, reasons, batch)
        multiplying = [kernel for kernel in execution_graph(compiled) if kernel.kind in _MULTIPLYING]
        by_mark = {mark: kernel for kernel in multiplying for mark in marks_in(kernel.replaces)}
        marks = marks_of(self.network)
        nodes = weighted_nodes(self.network)
        weighted = {node.op for node in nodes}
        found = []
        for node in nodes:
            candidates = (by_mark.get(marks[op.name]) for op in _with_followers(self.network, node.op, weighted))
            kernel = next(filter(None, candidates), None)
            integer = kernel is not None and kernel.input_type in _INTEGERS
            reason = ""
            if not integer:
                observed = "OpenVINO runs it in float" if kernel else "it is not in the execution graph"
                reason = reasons.get(node.op.name) or unquantized_operand(node) or observed
            found.append(NodeKernel(node.op.name, node.kind, integer, kernel.kind if kernel else "", reason))
        return self.audit_of("observed", found, reasons, batch)

    @cached_property
    def _compiled(self) -> Any:
        """OpenVINO's CompiledModel, or a `Refusal`."""
        model = marked(self.flattened, marks_of(self.network))
        _mark_outputs(model)
        core = import_openvino().Core()
        # Where the CPU has bfloat16, OpenVINO would use it for float layers, whose error is not the quantizer's.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": default_threads()}
        with staging() as stage:
            path = stage.write(stage.skeleton(model))
            try:
                return core.compile_model(core.read_model(path), "CPU", settings)
            except Exception as error:  # the errors of its front ends share no narrower base
                return Refusal(_cause(without_marks(str(error)).replace(str(path), self.name)))


def import_openvino() -> ModuleType:
    """The package, which would otherwise report its own import to Intel."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return import_extra("openvino", "openvino")


def execution_graph(compiled: Any) -> list[Kernel]:
    """The steps that a compiled model runs, in their order."""
    kernels = []
    for step in compiled.get_runtime_model().get_ordered_ops():
        notes = _notes(step)
        replaces = notes["originalLayersNames"]
        if notes["layerType"] in _MULTIPLYING and not marks_in(replaces):
            replaces += _names_after(step)
        input_type = step.input(0).get_element_type().get_type_name() if step.inputs() else ""
        kernels.append(Kernel(notes["layerType"], notes["primitiveType"], input_type, replaces))
    return kernels


def _notes(step: Any) -> dict[str, str]:
    return {key: value.astype(str) for key, value in step.get_rt_info().items()}


def _names_after(step: Any) -> str:
    """A layer's name is on the addition of its bias, and is lost if that is merged into the step that follows."""
    names = ""
    for reader in step.output(0).get_target_inputs():
        notes = _notes(reader.get_node())
        if notes["layerType"] == "Reorder":
            names += _names_after(reader.get_node())
        elif notes["layerType"] not in _MULTIPLYING:
            names += f",{notes['originalLayersNames']}"
    return names


def _mark_outputs(model: ir.Model) -> None:
    """OpenVINO names a node after the model's output, if it gives one."""
    for output in dict.fromkeys(model.graph.outputs):
        if producer := output.producer():
            output.name = f"{output.name}{marks_in(str(producer.name))[-1]}"


def _with_followers(network: Network, first: Op, weighted: set[Op]) -> Iterator[Op]:
    """The operator, and those that may be fused with it. Some fusions keep only the name of a later one."""
    op: Op | None = first
    while op is not None and (op is first or op not in weighted):
        yield op
        op = network.only_consumer(op.outputs[0])


def _cause(message: str) -> str:
    """An error's text, without the lines that only say where in OpenVINO's source it passed."""
    return " ".join(line for line in message.splitlines() if not line.startswith(("Exception from ", "Check '")))
