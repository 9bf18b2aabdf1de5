"""Runs a model through ONNX Runtime's QNN provider on Qualcomm's HTP, which on x86 is the HTP's simulator."""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.backends.onnx.kernels import unquantized_operand
from calibrant.backends.onnx.marks import marked, marks_in, marks_of, without_marks
from calibrant.backends.onnx.runtimes.vendor import Refusal, VendorRunnable
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.session import Session, ort
from calibrant.core.network.operators import QDQ
from calibrant.core.network.weighted import weighted_nodes
from calibrant.data import Batch
from calibrant.errors import CalibrantError, import_extra, some_names
from calibrant.evaluate.kernels import Audit, NodeKernel
from calibrant.evaluate.runnable import Run
from calibrant.evaluate.runtime import Execution, Runtime

# A process can register a name only once, so the usual one is left for the program that calls Calibrant.
_PROVIDER = "CalibrantQNNExecutionProvider"
_SIMULATED_CHIP = "57"  # QNN's number for the Snapdragon 8 Gen 3; with none, compiling fails now and then
_STANDARD_OUTPUT = 1
_MULTIPLYING = re.compile("Conv[123]d|FullyConnected|MatMul|Lstm|Gru")
_FLOAT_TYPES = (0x0216, 0x0232)  # QNN_DATATYPE_FLOAT_16 and _32


class _Kernel(NamedTuple):
    name: str
    kind: str
    is_integer: bool


class _Compiled(NamedTuple):
    session: Session
    kernels: list[_Kernel]


class QnnRunnable(VendorRunnable):
    title = "QNN"
    module = "onnxruntime_qnn"

    @property
    def runtime(self) -> Runtime:
        if isinstance(self._htp, Refusal):
            return self.refused_runtime()
        version = import_extra(self.module, "qnn").__version__
        execution = Execution.RUN if _has_npu() else Execution.SIMULATOR
        return Runtime(f"Qualcomm's HTP (onnxruntime-qnn {version})", execution)

    def start(self) -> Run:
        return super().start() if isinstance(self._htp, Refusal) else self._htp.session.run

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        if isinstance(self._htp, Refusal):
            return self.refused_audit(self._htp, reasons, batch)
        on_cpu = _nodes(self._htp.session, on_htp=False)
        marks_on_cpu = {mark for node in on_cpu for mark in marks_in(node.name)}
        by_mark = {mark: kernel for kernel in self._htp.kernels for mark in marks_in(kernel.name)}
        marks = marks_of(self.network)
        found = []
        for node in weighted_nodes(self.network):
            name = node.op.name
            kernel = by_mark.get(marks[name])
            if marks[name] in marks_on_cpu:
                found.append(NodeKernel(name, node.kind, False, "", "QNN leaves it to the CPU"))
            elif kernel is None:
                found.append(NodeKernel(name, node.kind, False, "", "it is not in the HTP's graph"))
            elif kernel.is_integer:
                found.append(NodeKernel(name, node.kind, True, kernel.kind, ""))
            else:
                reason = reasons.get(name) or unquantized_operand(node) or "the HTP runs it in float"
                found.append(NodeKernel(name, node.kind, False, kernel.kind, reason))
        audit = self.audit_of("observed", found, reasons, batch)
        return replace(audit, warnings=[_fallback_warning(on_cpu)] if on_cpu else [])

    @cached_property
    def _htp(self) -> _Compiled | Refusal:
        model = marked(self.flattened, marks_of(self.network))
        with staging() as stage, _silenced_output():
            folder = stage.weights.parent
            try:
                session = Session.of(model, self.name, stage, add_provider=partial(_add_htp, graphs_to=folder))
            except CalibrantError as error:
                return Refusal(without_marks(str(error.__cause__ or error)))
            kernels = list(_multiplying_kernels(folder))
        if not _nodes(session, on_htp=True):
            return Refusal("it takes none of the model's operators, as happens when input shapes are not fixed")
        return _Compiled(session, kernels)


def _add_htp(options: Any, graphs_to: Path) -> None:
    """Have a session with these options run all that it can on the HTP, and tell what went where."""
    settings = {
        "backend_path": import_extra(QnnRunnable.module, "qnn").get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",  # else the first Q and the last DQ go to the CPU
        "dump_json_qnn_graph": "1",
        "json_qnn_graph_dir": str(graphs_to),
    }
    if not _has_npu():
        settings["soc_model"] = _SIMULATED_CHIP
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(_devices(), settings)


def _multiplying_kernels(folder: Path) -> Iterator[_Kernel]:
    """From the graphs that the provider handed to the HTP. It writes other JSON files beside them."""
    for path in folder.glob("*.json"):
        graph = json.loads(path.read_bytes()).get("graph", {})
        for name, node in graph.get("nodes", {}).items():
            if _MULTIPLYING.search(node["type"]):
                data_type = graph["tensors"][node["input_names"][0]]["data_type"]
                yield _Kernel(name, node["type"], data_type not in _FLOAT_TYPES)


def _devices() -> list[Any]:
    if _PROVIDER not in ort.get_available_providers():
        ort.register_execution_provider_library(_PROVIDER, import_extra(QnnRunnable.module, "qnn").get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]


def _has_npu() -> bool:
    return any(device.device.type == ort.OrtHardwareDeviceType.NPU for device in _devices())


def _nodes(session: Session, on_htp: bool) -> list[Any]:
    """Those that went to the HTP, or those that did not. A Q or DQ only follows the node beside it."""
    parts = [part for part in session.raw.get_provider_graph_assignment_info() if (part.ep_name == _PROVIDER) == on_htp]
    return [node for part in parts for node in part.get_nodes() if node.op_type not in QDQ]


def _fallback_warning(on_cpu: list[Any]) -> str:
    names_by_kind: dict[str, list[str]] = {}
    for node in on_cpu:
        names_by_kind.setdefault(node.op_type, []).append(without_marks(node.name))
    listed = "; ".join(f"{kind} {some_names(names, 3)}" for kind, names in names_by_kind.items())
    return (
        f"QNN leaves these to the CPU: {listed}. Each one inside the model costs a trip off the NPU and back. "
        "Export the model without them, or move them to the end."
    )


@contextmanager
def _silenced_output() -> Iterator[None]:
    """Qualcomm's libraries print to the process's standard output, where --json allows nothing else."""
    sys.stdout.flush()
    original = os.dup(_STANDARD_OUTPUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_OUTPUT)
        yield
    finally:
        # C buffers what goes to a pipe, and would print it when the process ends.
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(original, _STANDARD_OUTPUT)
        os.close(original)
