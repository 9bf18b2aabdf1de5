"""`ONNX`: the backend of .onnx files, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.analysis import analyse
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.onnx.maps import to_proto
from calibrant.backends.onnx.model import OnnxModel
from calibrant.backends.onnx.normalize import with_types
from calibrant.backends.onnx.prepare import prepare
from calibrant.backends.onnx.runnable import OnnxRunnable
from calibrant.backends.onnx.runtimes import runnable_for
from calibrant.backends.onnx.save import save
from calibrant.backends.onnx.session import Providers
from calibrant.data import Batch
from calibrant.evaluate.analysis import Analysis
from calibrant.graph.planning.target import Target
from calibrant.graph.targets import ONNXRUNTIME, TENSORRT
from calibrant.graph.targets.check import broken_rules
from calibrant.support.files import PathLike


class OnnxBackend:
    """`backends.model.Backend` describes its methods."""

    name = "onnx"
    suffixes: tuple[str, ...] = (".onnx",)

    def holds(self, model: object) -> bool:
        return isinstance(model, LoadedModel)

    def load(self, model: Any) -> LoadedModel:
        return load(model)

    def default_target(self, stored: LoadedModel) -> str:
        """ONNX Runtime has no fp8 kernels for a CPU, and its optimizer breaks such a model."""
        has_fp8 = any(value.dtype == ir.DataType.FLOAT8E4M3FN for value in stored.model.graph.initializers.values())
        return (TENSORRT if has_fp8 else ONNXRUNTIME).name

    def prepare(self, stored: LoadedModel, providers: Providers, fingerprint: str | None) -> OnnxModel:
        return prepare(stored, providers, fingerprint)

    def runnable(self, stored: LoadedModel, target: Target | None, providers: Providers) -> OnnxRunnable:
        return runnable_for(stored, target, providers)

    def session(self, stored: LoadedModel, target: Target | None, providers: Providers) -> Any:
        return runnable_for(stored, target, providers).session().raw

    def analyse(self, reference: LoadedModel, quantized: LoadedModel, batches: Sequence[Batch]) -> Analysis:
        return analyse(reference, quantized, batches)

    def broken_rules(self, quantized: LoadedModel, target: Target) -> list[str]:
        if target.runs_on_onnxruntime:
            return []  # its kernels are observed instead
        return broken_rules(describe(with_types(quantized.model)), target)

    def versions(self, stored: LoadedModel) -> Mapping[str, Any]:
        return {"opset": stored.model.opset_imports.get("")}

    def in_memory(self, stored: LoadedModel) -> onnx.ModelProto:
        return to_proto(stored.model)

    def save(self, stored: LoadedModel, path: PathLike) -> None:
        save(stored.model, path)


ONNX = OnnxBackend()
