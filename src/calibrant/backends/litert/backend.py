"""`LITERT`: the backend of .tflite and .circle files, behind the interface that the jobs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calibrant.backends.litert.analysis import analyse
from calibrant.backends.litert.model import LiteRtModel
from calibrant.backends.litert.runnable import LiteRtRunnable
from calibrant.backends.litert.schema import SCHEMAS, Schema
from calibrant.backends.litert.specification import breaches
from calibrant.backends.litert.stored import StoredModel
from calibrant.backends.litert.trial import open_interpreter
from calibrant.backends.model import Providers
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.evaluate.analysis import Analysis
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.check import messages_for
from calibrant.support.files import PathLike, atomic_write


class LiteRtBackend:
    """`backends.model.Backend` describes its methods. A file's suffix chooses among the schemas."""

    name = "litert"

    def __init__(self, *schemas: Schema) -> None:
        self._schemas = {schema.suffix: schema for schema in schemas}
        self.suffixes = tuple(self._schemas)

    def holds(self, model: object) -> bool:
        return isinstance(model, StoredModel)

    def load(self, model: Any) -> StoredModel:
        if isinstance(model, StoredModel):
            return model
        return StoredModel.load(model, self._schemas[Path(model).suffix.lower()])

    def default_target(self, stored: StoredModel) -> str:
        return stored.schema.target

    def prepare(self, stored: StoredModel, providers: Providers, fingerprint: str | None) -> LiteRtModel:
        _refuse(providers)
        return LiteRtModel.of(stored)

    def runnable(self, stored: StoredModel, target: Target | None, providers: Providers) -> LiteRtRunnable:
        _refuse(providers)
        return LiteRtRunnable(stored, target)

    def session(self, stored: StoredModel, target: Target | None, providers: Providers) -> Any:
        interpreter = open_interpreter(stored.runnable_content, keeps_all=False)
        interpreter.allocate_tensors()
        return interpreter

    def analyse(self, reference: StoredModel, quantized: StoredModel, batches: Sequence[Batch]) -> Analysis:
        return analyse(reference, quantized, batches)

    def broken_rules(self, quantized: StoredModel, target: Target) -> list[str]:
        return messages_for(breaches(quantized.graph, LiteRtRunnable(quantized).network, target), target)

    def versions(self, stored: StoredModel) -> Mapping[str, Any]:
        keys = [(signature.key or b"").decode(errors="replace") for signature in stored.graph.signatures]
        return {"format": stored.schema.name, "subgraphs": len(stored.graph.subgraphs), "signatures": ", ".join(keys)}

    def in_memory(self, stored: StoredModel) -> bytes:
        return stored.content

    def save(self, stored: StoredModel, path: PathLike) -> None:
        with atomic_write(path) as temporary:
            temporary.write_bytes(stored.content)


def _refuse(providers: Providers) -> None:
    if providers:
        raise CalibrantError("Execution providers are ONNX Runtime's, and this model runs on LiteRT. Leave them out.")


LITERT = LiteRtBackend(*SCHEMAS)
