"""`LiteRtRunnable`: a model as verification sees it, run by LiteRT's interpreter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.backends.litert.describe import describe
from calibrant.backends.litert.kernels import node_kernels, notices
from calibrant.backends.litert.micro import MICRO, may_run_on_micro, on_micro
from calibrant.backends.litert.reading import refusing_damage
from calibrant.backends.litert.schema import TFLITE
from calibrant.backends.litert.session import LiteRtSession, runtime_name
from calibrant.backends.litert.stored import StoredModel
from calibrant.core.network.graph import Network
from calibrant.data import Batch
from calibrant.evaluate.kernels import Audit, account_for_weights
from calibrant.evaluate.runnable import Execution, Run, Runtime
from calibrant.evaluate.second_runtime import SecondRuntime
from calibrant.graph.planning.target import Target


@dataclass(frozen=True, eq=False)
class LiteRtRunnable:
    stored: StoredModel
    target: Target | None = None

    @property
    def runtime(self) -> Runtime:
        if self.stored.schema is not TFLITE:
            return Runtime(runtime_name(), Execution.SIMULATED)
        return Runtime(runtime_name(), Execution.RUN, is_timed=True)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def size(self) -> int:
        return self.stored.size

    @cached_property
    def network(self) -> Network:
        with refusing_damage(self.name, self.stored.schema):
            return describe(self.stored.graph)

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.stored.metadata

    @property
    def second_runtime(self) -> SecondRuntime | None:
        stored = self.stored
        if stored.schema is not TFLITE or not may_run_on_micro(stored.content):
            return None
        return SecondRuntime(MICRO, lambda: on_micro(stored.graph, stored.content))

    def start(self) -> Run:
        return LiteRtSession(self.stored.graph, self.stored.runnable_content, self.name)

    def tensors(self, batch: Batch, names: Collection[str]) -> Mapping[str, np.ndarray]:
        graph = self.stored.schema.for_interpreter(self.stored.graph)
        session = LiteRtSession.keeping_all(graph, self.name)
        session(batch.feed, batch.record.origin)
        return session.fetch(name for name in names if name in graph.main.tensor_numbers)

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        graph = self.stored.graph
        kernels = node_kernels(graph, self.network, reasons)
        weights = account_for_weights(self.network, kernels, reasons)
        has_accepted_the_types = batch and self.runtime.execution is Execution.RUN
        fusion = "observed" if has_accepted_the_types else "predicted"
        return Audit(fusion, kernels, weights, list(notices(graph, self.network, self.target)))
