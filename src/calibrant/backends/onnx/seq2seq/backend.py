"""`SEQ2SEQ`: the backend of an encoder with its decoder, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from calibrant.backends.model import Providers
from calibrant.backends.onnx.backend import ONNX
from calibrant.backends.onnx.seq2seq.model import Seq2SeqModel, completer
from calibrant.backends.onnx.seq2seq.runnable import Seq2SeqRunnable, joined_as_stored
from calibrant.backends.onnx.seq2seq.stored import Seq2Seq
from calibrant.data import Batch
from calibrant.evaluate.analysis import Analysis
from calibrant.graph.planning.target import Target
from calibrant.hub import GraphRole


class Seq2SeqBackend:
    """`backends.model.Backend` describes its methods. Its models are opened from a folder, and saved as one."""

    name = ONNX.name
    suffixes: tuple[str, ...] = ()

    def holds(self, model: object) -> bool:
        return isinstance(model, Seq2Seq)

    def load(self, model: Seq2Seq) -> Seq2Seq:
        return model

    def default_target(self, stored: Seq2Seq) -> str:
        return ONNX.default_target(stored.graphs[GraphRole.ENCODER])

    def prepare(self, stored: Seq2Seq, providers: Providers, fingerprint: str | None) -> Seq2SeqModel:
        return Seq2SeqModel.of(stored, providers)

    def runnable(self, stored: Seq2Seq, target: Target | None, providers: Providers) -> Seq2SeqRunnable:
        return Seq2SeqRunnable(stored, target, providers)

    def analyse(self, reference: Seq2Seq, quantized: Seq2Seq, batches: Sequence[Batch]) -> Analysis:
        complete = completer(reference, None, {})
        with_texts = [replace(batch, feed=complete(batch.feed, batch.record.origin)) for batch in batches]
        del complete  # the analysis holds one model at a time
        return ONNX.analyse(joined_as_stored(reference), joined_as_stored(quantized), with_texts)

    def broken_rules(self, quantized: Seq2Seq, target: Target) -> list[str]:
        return [message for graph in quantized.graphs.values() for message in ONNX.broken_rules(graph, target)]

    def versions(self, stored: Seq2Seq) -> Mapping[str, Any]:
        return ONNX.versions(stored.graphs[GraphRole.ENCODER])


SEQ2SEQ = Seq2SeqBackend()
