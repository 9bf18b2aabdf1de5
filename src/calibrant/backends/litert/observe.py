"""Runs the float model over batches, and feeds its tensors to their statistics.

The interpreter shows only the main subgraph. So each subgraph that a loop, a branch or a composite runs is run again
by itself, on the values that it was called with.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backends.litert.graph import DTYPES, Graph, Operator
from calibrant.backends.litert.session import LiteRtSession
from calibrant.backends.litert.signatures import as_text, further_signatures, reached_from
from calibrant.core.stats import Collector, Tally, View
from calibrant.data import Batch, Feed, Player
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
        entry = self._entry(batch.signature)
        if batch.passage is None:
            entry.reset()
            entry(batch.feed, batch.record.origin)
            self._count(entry.number, batch, collector)
            return
        tally = Tally(collector, batch.record)
        for _ in entry.player.play(batch.passage):
            self._count(entry.number, batch, tally)
        tally.close()

    def trace(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        """Every input and computed tensor of the main subgraph, by name."""
        entry = self._entry("")
        entry.reset()
        entry(feed, origin)
        return self._traced(feed)

    def trace_in_stream(self, batch: Batch) -> dict[str, np.ndarray]:
        """As `trace`, for the typical call of a passage."""
        assert batch.passage
        ((feed, _),) = self._entry("").player.play(batch.passage.typical_only())
        return self._traced(feed)

    def _traced(self, feed: Feed) -> dict[str, np.ndarray]:
        computed = [name for operator in self._graph.main.operators for name in operator.outputs if name]
        return {**feed, **self._session(0).fetch(computed)}

    def _count(self, number: int, batch: Batch, collector: Collector | Tally) -> None:
        """The tensors of the call that a subgraph has just had."""
        calls: _Calls = defaultdict(list)
        self._note(number, batch.record.origin, calls)
        for name, arrays in calls.items():
            filled = [array for array in arrays if array.size]
            collector.observe(batch.record, name, filled, self._views.get(name, ()))

    def _note(self, number: int, origin: str, calls: _Calls) -> None:
        """Note the tensors of a subgraph that has just run, and those of all that it called."""
        subgraph = self._graph.subgraphs[number]
        session = self._session(number)
        for name, values in session.fetch(filter(self._needs.tensors.__contains__, subgraph.tensor_numbers)).items():
            calls[name].append(values)
        for operator in subgraph.operators:
            if operator.callees and self._can_repeat(operator):
                given = session.fetch(operator.inputs)
                self._repeat(operator, [given[name] for name in operator.inputs], origin, calls)

    def _run(self, number: int, inputs: Sequence[np.ndarray], origin: str, calls: _Calls) -> list[np.ndarray]:
        """Run a subgraph that another has called, note its tensors, and give its outputs."""
        subgraph = self._graph.subgraphs[number]
        session = self._session(number)
        session.invoke(inputs, origin)
        self._note(number, origin, calls)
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
        called = (self._graph.subgraphs[number] for number in reached_from(self._graph, *operator.callees))
        inner = [op for subgraph in called for op in subgraph.operators]
        has_state = any(tensors[name].is_variable for op in inner for name in op.inputs if name)
        return not has_state and not any(op.code in _UNREPEATABLE for op in inner)

    def _entry(self, key: str) -> _Entry:
        entries: dict[str, _Entry] = vars(self._per_thread).setdefault("entries", {})
        if key not in entries:
            main = self._graph.main
            number = 0
            inputs = {name: name for name in main.inputs}
            outputs = {name: name for name in main.outputs}
            if signature := further_signatures(self._graph).get(key):
                number = signature.subgraph
                names = {tensor: as_text(name) for name, tensor in signature.inputs.items()}
                inputs = {names.get(tensor, tensor): tensor for tensor in self._graph.subgraphs[number].inputs}
                outputs = {as_text(name): tensor for name, tensor in signature.outputs.items()}
            entries[key] = _Entry(self._session(number), number, inputs, outputs)
        return entries[key]

    def _session(self, number: int) -> LiteRtSession:
        sessions: dict[int, LiteRtSession] = vars(self._per_thread).setdefault("sessions", {})
        if number not in sessions:
            graph = self._graph.starting_at(self._graph.subgraphs[number])
            sessions[number] = LiteRtSession.keeping_all(graph, self._name)
        return sessions[number]


class _Entry:
    """A signature's session, which is called with the signature's own names."""

    def __init__(self, session: LiteRtSession, number: int, inputs: dict[str, str], outputs: dict[str, str]) -> None:
        self.number = number
        self.player = Player(self, prefers_given=True)
        self._session = session
        self._inputs = inputs
        self._outputs = outputs

    def __call__(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        self._session.invoke([feed[name] for name in self._inputs], origin)
        values = self._session.fetch(self._outputs.values())
        return {name: values[tensor] for name, tensor in self._outputs.items() if tensor in values}

    def reset(self) -> None:
        self._session.reset()
