"""`LiteRtRunnable`: a model as verification sees it, run by LiteRT's interpreter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.backends.litert.describe import describe
from calibrant.backends.litert.kernels import node_kernels, not_run, notices
from calibrant.backends.litert.reading import refusing_damage
from calibrant.backends.litert.schema import TFLITE
from calibrant.backends.litert.session import LiteRtSession, runtime_name
from calibrant.backends.litert.stored import StoredModel
from calibrant.core.network.graph import Network
from calibrant.data import Batch
from calibrant.evaluate.kernels import Audit, account_for_weights
from calibrant.evaluate.runnable import Execution, Run, Runtime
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

    def start(self) -> Run:
        return LiteRtSession(self.stored.graph, self.stored.runnable_content, self.name).run

    def tensors(self, batch: Batch, names: Collection[str]) -> Mapping[str, np.ndarray]:
        graph = self.stored.schema.for_interpreter(self.stored.graph)
        session = LiteRtSession.keeping_all(graph, self.name)
        session.run(batch.feed, batch.record.origin)
        return session.fetch(name for name in names if name in graph.main.tensor_numbers)

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        graph = self.stored.graph
        kernels = node_kernels(graph, self.network, reasons)
        weights = account_for_weights(self.network, kernels, reasons)
        has_accepted_the_types = batch and self.runtime.execution is Execution.RUN
        fusion = "observed" if has_accepted_the_types else "predicted"
        return Audit(fusion, kernels, weights, list(notices(graph, self.network, self.target)), not_run=not_run(graph))
