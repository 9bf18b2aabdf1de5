"""Runs the float model over batches, and feeds its tensors to their statistics.

The interpreter shows only the main subgraph. So each subgraph that a loop, a branch or a composite runs is run again
by itself, on the values that it was called with.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calibrant.backends.litert.graph import DTYPES, Graph, Operator, Subgraph
from calibrant.backends.litert.session import LiteRtSession
from calibrant.core.stats import Collector, View
from calibrant.data import Batch, Feed
from calibrant.graph.planning.needs import Needs

# A subgraph with one of these would not do the same when it is run again.
_UNREPEATABLE = ("HASHTABLE", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "VAR_HANDLE")

_Calls = dict[str, list[np.ndarray]]  # each tensor's values, one for each time that its subgraph ran


class LiteRtObserver:
    """Runs a LiteRT model and counts its tensors. It may run on several threads, and can be pickled."""

    def __init__(self, graph: Graph, name: str, needs: Needs) -> None:
        self._graph = graph
        self._name = name
        self._needs = needs
        self._views: dict[str, list[View]] = defaultdict(list)
        for view in needs.views:
            self._views[view.tensor].append(view)
        self._per_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return LiteRtObserver, (self._graph, self._name, self._needs)

    def observe(self, batch: Batch, collector: Collector) -> None:
        """Add one batch's tensors to the collector."""
        calls: _Calls = defaultdict(list)
        self._run(0, [batch.feed[name] for name in self._graph.main.inputs], batch.record.origin, calls)
        for name, arrays in calls.items():
            filled = [array for array in arrays if array.size]
            collector.observe(batch.record, name, filled, self._views.get(name, ()))

    def trace(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        """Every input and computed tensor of the main subgraph, by name."""
        main = self._graph.main
        session = self._session(0)
        session.invoke([feed[name] for name in main.inputs], origin)
        computed = [name for operator in main.operators for name in operator.outputs if name]
        return {**feed, **session.fetch(computed)}

    def _run(self, number: int, inputs: Sequence[np.ndarray], origin: str, calls: _Calls) -> list[np.ndarray]:
        """Run a subgraph and all that it calls, note their tensors, and give its outputs."""
        subgraph = self._graph.subgraphs[number]
        session = self._session(number)
        session.invoke(inputs, origin)
        for name, values in session.fetch(filter(self._needs.tensors.__contains__, subgraph.tensor_numbers)).items():
            calls[name].append(values)
        for operator in subgraph.operators:
            if operator.callees and self._can_repeat(operator):
                given = session.fetch(operator.inputs)
                self._repeat(operator, [given[name] for name in operator.inputs], origin, calls)
        outputs = session.fetch(subgraph.outputs)
        return [outputs[name] for name in subgraph.outputs if name in outputs]

    def _repeat(self, operator: Operator, inputs: list[np.ndarray], origin: str, calls: _Calls) -> None:
        if operator.code == "WHILE":
            while self._run(operator.option("condSubgraphIndex"), inputs, origin, calls)[0].all():
                inputs = self._run(operator.option("bodySubgraphIndex"), inputs, origin, calls)
        elif operator.code == "IF":
            branch = "thenSubgraphIndex" if inputs[0].all() else "elseSubgraphIndex"
            self._run(operator.option(branch), inputs[1:], origin, calls)
        elif operator.code == "STABLEHLO_COMPOSITE":
            self._run(operator.option("decompositionSubgraphIndex"), inputs, origin, calls)

    def _can_repeat(self, operator: Operator) -> bool:
        tensors = self._graph.tensors
        if not all(name and tensors[name].type in DTYPES for name in (*operator.inputs, *operator.outputs)):
            return False
        inner = [op for subgraph in _called_by(self._graph, operator) for op in subgraph.operators]
        has_state = any(tensors[name].is_variable for op in inner for name in op.inputs if name)
        return not has_state and not any(op.code in _UNREPEATABLE for op in inner)

    def _session(self, number: int) -> LiteRtSession:
        sessions: Mapping[int, LiteRtSession] = vars(self._per_thread).setdefault("sessions", {})
        if number not in sessions:
            graph = self._graph.starting_at(self._graph.subgraphs[number])
            self._per_thread.sessions[number] = LiteRtSession.keeping_all(graph, self._name)
        return sessions[number]


def _called_by(graph: Graph, operator: Operator) -> Iterator[Subgraph]:
    """Directly or through others."""
    pending = set(operator.callees)
    seen = set(pending)
    while pending:
        subgraph = graph.subgraphs[pending.pop()]
        yield subgraph
        unseen = {number for inner in subgraph.operators for number in inner.callees} - seen
        seen |= unseen
        pending |= unseen
