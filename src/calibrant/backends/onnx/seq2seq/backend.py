"""`PARTS`: the backend of an encoder with its decoder, behind the interface that the pipeline uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from calibrant.backends.model import Providers
from calibrant.backends.onnx.backend import ONNX
from calibrant.backends.onnx.seq2seq.model import PartsModel, completer
from calibrant.backends.onnx.seq2seq.runnable import PartsRunnable, joined_as_stored
from calibrant.backends.onnx.seq2seq.stored import Parts
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.evaluate.analysis import Analysis
from calibrant.graph.planning.target import Target
from calibrant.hub import Role
from calibrant.support.files import PathLike


class PartsBackend:
    """`backends.model.Backend` describes its methods. Its models are opened from a folder, and saved as one."""

    name = ONNX.name
    suffixes: tuple[str, ...] = ()

    def holds(self, model: object) -> bool:
        return isinstance(model, Parts)

    def load(self, model: Parts) -> Parts:
        return model

    def default_target(self, stored: Parts) -> str:
        return ONNX.default_target(stored.graphs[Role.ENCODER])

    def prepare(self, stored: Parts, providers: Providers, fingerprint: str | None) -> PartsModel:
        return PartsModel.of(stored, providers)

    def runnable(self, stored: Parts, target: Target | None, providers: Providers) -> PartsRunnable:
        return PartsRunnable(stored, target, providers)

    def session(self, stored: Parts, target: Target | None, providers: Providers) -> Any:
        raise _no_single("session")

    def analyse(self, reference: Parts, quantized: Parts, batches: Sequence[Batch]) -> Analysis:
        complete = completer(reference, None, {})
        with_texts = [replace(batch, feed=complete(batch.feed, batch.record.origin)) for batch in batches]
        del complete  # the analysis holds one model at a time
        return ONNX.analyse(joined_as_stored(reference), joined_as_stored(quantized), with_texts)

    def broken_rules(self, quantized: Parts, target: Target) -> list[str]:
        return [message for graph in quantized.graphs.values() for message in ONNX.broken_rules(graph, target)]

    def versions(self, stored: Parts) -> Mapping[str, Any]:
        return ONNX.versions(stored.graphs[Role.ENCODER])

    def in_memory(self, stored: Parts) -> Any:
        raise _no_single("graph")

    def save(self, stored: Parts, path: PathLike) -> None:
        raise _no_single("file")


def _no_single(thing: str) -> CalibrantError:
    return CalibrantError(f"An encoder with its decoder has no single {thing}. Save the result as a folder.")


PARTS = PartsBackend()
