"""`StoredModel`: a model with the bytes of its file, and the files that are attached to it."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from calibrant.backends.litert.describe import describe
from calibrant.backends.litert.graph import DTYPES, Graph, Tensor
from calibrant.backends.litert.limits import MAX_FILE_BYTES
from calibrant.backends.litert.metadata import attached_keys, with_input_metadata
from calibrant.backends.litert.packing import pack
from calibrant.backends.litert.reading import read, refusing_damage
from calibrant.backends.litert.schema import TFLITE, Schema
from calibrant.backends.litert.signatures import entered_by, first_key, further_signatures, keeps_state
from calibrant.data import InputSpec
from calibrant.data.declared import Declared, declared_by
from calibrant.data.states import with_states
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, read_bytes

MAX_ATTACHED_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A model as a file holds it, float or quantized."""

    content: bytes
    graph: Graph
    schema: Schema
    name: str  # what messages call it
    files: Sequence[Path] = ()
    # Labels, vocabularies and the like, which the model's metadata refers to. They follow it as a ZIP archive.
    attached: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def load(cls, path: PathLike, schema: Schema) -> StoredModel:
        content = read_bytes(path, MAX_FILE_BYTES)
        name = str(path)
        return cls(content, read(content, schema, name), schema, name, (Path(path),), _attached(content, name))

    @classmethod
    def of(cls, graph: Graph, schema: Schema, name: str, attached: Mapping[str, bytes] | None = None) -> StoredModel:
        """The graph is packed and read again, so that all that is said about the model is true of its file."""
        file = io.BytesIO(pack(graph, schema))
        if attached:
            with zipfile.ZipFile(file, "a") as archive:
                for member, data in attached.items():
                    archive.writestr(zipfile.ZipInfo(member), data)
        content = file.getvalue()
        return cls(content, read(content, schema, name), schema, name, (), attached or {})

    @property
    def size(self) -> int:
        return len(self.content)

    @cached_property
    def specs(self) -> list[InputSpec]:
        """What a batch must hold, for each signature."""
        if further_signatures(self.graph):
            return [replace(spec, signature=key) for key, part in self.signatures.items() for spec in part.specs]
        graph = self.graph
        declared = declared_by(self.metadata, self.files, gives_boxes=False)
        inputs = [
            self._spec(graph.tensors[name], with_input_metadata(declared, graph.metadata, index))
            for index, name in enumerate(graph.main.inputs)
        ]
        results = (graph.tensors[name] for name in graph.main.outputs)
        outputs = [self._spec(tensor, declared) for tensor in results if tensor.type in DTYPES]
        with refusing_damage(self.name, self.schema):
            has_state = keeps_state(graph)
            inputs = [replace(spec, model_keeps_state=has_state) for spec in inputs]
            return with_states(inputs, outputs, lambda: describe(graph))

    @cached_property
    def signatures(self) -> Mapping[str, StoredModel]:
        """Each as a model of its own. A further one is packed anew, so that its tensors get the signature's names."""
        own = tuple(signature for signature in self.graph.signatures if signature.subgraph == 0)
        parts = {"": replace(self, graph=replace(self.graph, signatures=own))}
        for key, signature in further_signatures(self.graph).items():
            parts[key] = StoredModel.of(replace(entered_by(self.graph, signature), metadata={}), self.schema, self.name)
        return parts

    @property
    def first_signature(self) -> str:
        return first_key(self.graph)

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """What its exporter noted, such as the names of its classes."""
        return attached_keys(self.attached)

    @cached_property
    def runnable_content(self) -> bytes:
        """What LiteRT's interpreter is given."""
        if self.schema is TFLITE:
            return self.content
        return pack(self.schema.for_interpreter(self.graph), TFLITE)

    def _spec(self, tensor: Tensor, declared: Declared) -> InputSpec:
        dtype = np.dtype(object) if tensor.type == "string" else DTYPES.get(tensor.type)
        if dtype is None:
            raise CalibrantError(
                f"Input {tensor.name!r} of {self.name} has the type {tensor.type}. Convert it with inputs of numbers."
            )
        return InputSpec(tensor.name, dtype, tensor.sizes, declared=declared)


def _attached(content: bytes, name: str) -> dict[str, bytes]:
    file = io.BytesIO(content)
    try:
        if not zipfile.is_zipfile(file):
            return {}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_ATTACHED_BYTES:
                raise ValueError(f"they are larger than the limit of {MAX_ATTACHED_BYTES >> 20} MiB")
            return {member.filename: archive.open(member).read(member.file_size) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise CalibrantError(f"The files attached to {name} cannot be read ({error}). Attach them again.") from error
