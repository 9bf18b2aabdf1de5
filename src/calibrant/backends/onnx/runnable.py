"""`OnnxRunnable`: an ONNX model as verification sees it, run by ONNX Runtime."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.kernels import observed_kernels, predicted_kernels, with_multiply_adds
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.normalize import flattened
from calibrant.backends.onnx.save import WeightFolder
from calibrant.backends.onnx.session import ORT_NAME, CompiledGraph, Providers, Session
from calibrant.core.network.graph import Network
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.evaluate.kernels import Audit, NodeKernel, account_for_weights
from calibrant.evaluate.runnable import Run
from calibrant.evaluate.runtime import Execution, Runtime
from calibrant.support.files import read_json


@dataclass(frozen=True, eq=False)
class OnnxRunnable:
    loaded: LoadedModel
    providers: Providers = None
    # For another runtime's model, ONNX Runtime only simulates the rounding: it fuses nothing.
    simulated: bool = False
    stage: WeightFolder | None = None  # where its weights may be written already
    advice: str = ""  # what to install so that it need not be simulated

    @property
    def runtime(self) -> Runtime:
        if self.simulated:
            return Runtime(ORT_NAME, Execution.SIMULATED, advice=self.advice)
        return Runtime(ORT_NAME, Execution.RUN, is_timed=True)

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def size(self) -> int:
        return self.loaded.size

    @cached_property
    def network(self) -> Network:
        return describe(self.flattened)

    @property
    def metadata(self) -> Mapping[str, str]:
        return metadata_of(self.loaded)

    def session(self) -> Session:
        level = "none" if self.simulated else "all"
        return Session.of(self.loaded.model, self.name, self.stage, providers=self.providers, level=level)

    def start(self) -> Run:
        return self.session().run

    def tensors(self, batch: Batch, names: Collection[str]) -> Mapping[str, np.ndarray]:
        model = self.flattened.clone()
        returned = set(model.graph.outputs)
        results = [value for node in model.graph for value in node.outputs]
        model.graph.outputs.extend(value for value in results if value.name in names and value not in returned)
        session = Session.of(model, self.name, providers=self.providers, level="none", packed=False)
        return {**batch.feed, **session.run(batch.feed, batch.record.origin)}

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        if not self.simulated:
            with suppress(CompiledGraph):
                kernels = observed_kernels(self.flattened, self.network, self.name, reasons, self.providers)
                return self.audit_of("observed", kernels, reasons, batch)
        return self.audit_of("predicted", predicted_kernels(self.network, reasons), reasons, batch)

    def audit_of(
        self, fusion: str, kernels: list[NodeKernel], reasons: Mapping[str, str], batch: Batch | None
    ) -> Audit:
        """The audit of these kernels, which were "observed" or "predicted"."""
        is_mixed = len({kernel.integer for kernel in kernels}) > 1
        if batch and is_mixed:  # otherwise the share on integers is all or none, without another run
            kernels = with_multiply_adds(kernels, self.flattened, self.network, self.name, batch, self.providers)
        return Audit(fusion, kernels, account_for_weights(self.network, kernels, reasons))

    @cached_property
    def flattened(self) -> ir.Model:
        return flattened(self.loaded.model)


def metadata_of(loaded: LoadedModel) -> dict[str, str]:
    """The model's own, and the names of its classes from a Hugging Face config.json beside it."""
    metadata = dict(loaded.model.metadata_props)
    if not loaded.files:
        return metadata
    try:
        config = read_json(loaded.files[0].with_name("config.json"))
    except CalibrantError:
        return metadata  # there is none, or it is another program's
    if isinstance(config, dict) and "id2label" in config:
        metadata.setdefault("id2label", json.dumps(config["id2label"], ensure_ascii=False))
    return metadata
