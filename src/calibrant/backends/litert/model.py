"""`LiteRtModel`: a prepared model, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from calibrant.backends.litert.describe import describe
from calibrant.backends.litert.graph import Graph
from calibrant.backends.litert.observe import LiteRtObserver
from calibrant.backends.litert.prepare import fingerprint, prepared
from calibrant.backends.litert.reading import refusing_damage
from calibrant.backends.litert.schema import SCHEMAS, TFLITE
from calibrant.backends.litert.stored import StoredModel
from calibrant.backends.litert.write.model import write_plan
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.data import Batch, InputSpec
from calibrant.errors import CalibrantError
from calibrant.flow.walk import Section
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target


@dataclass(frozen=True, eq=False)
class LiteRtModel:
    """A model that is ready to be quantized. `backends.model.Prepared` describes its methods."""

    loaded: StoredModel  # as the user gave it
    graph: Graph  # its prepared form
    network: Network  # describes `graph`
    folded_away: frozenset[str] = frozenset()

    @classmethod
    def of(cls, stored: StoredModel) -> LiteRtModel:
        with refusing_damage(stored.name, stored.schema):
            graph = prepared(stored.graph)
            network = describe(graph, fingerprint(stored.graph))
        has_grids = any(tensor.is_quantized_activation for tensor in graph.tensors.values())
        has_float_weights = any(constant.is_float and constant.size > 1 for constant in network.constants.values())
        if stored.schema is TFLITE and has_grids and not has_float_weights:
            raise CalibrantError(
                f"{stored.name} is already quantized. Give the float model, or judge this one with calibrant compare."
            )
        return cls(stored, graph, network)

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def inputs(self) -> Sequence[InputSpec]:
        return self.loaded.specs

    def observer(self, needs: Needs) -> AbstractContextManager[LiteRtObserver]:
        return nullcontext(LiteRtObserver(self.loaded.schema.for_interpreter(self.graph), self.name, needs))

    def sections(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Section]:
        """Only weights below 8 bits are walked, and neither LiteRT's target nor Circle's has any."""
        return iter(())

    def write(self, plan: Plan, target: Target) -> StoredModel:
        written = write_plan(self.graph, self.network, plan, target)
        schema = next(schema for schema in SCHEMAS if schema.target == target.name)
        return StoredModel.of(written, schema, "the quantized model", self.loaded.attached)
