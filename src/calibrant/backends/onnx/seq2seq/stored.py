"""`Parts`: the graphs of an encoder and its decoder, float or quantized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.onnx.seq2seq.decoding import Decoding, read_decoding
from calibrant.data import InputSpec
from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder, Role

# The names that optimum gives the inputs and outputs.
STATES = "last_hidden_state"
GIVEN_STATES = "encoder_hidden_states"
INPUT_TOKENS = "input_ids"
SCORES = "logits"
CACHE_SWITCH = "use_cache_branch"

_EXPORT_AGAIN = "Export the model again with `optimum-cli export onnx`."


@dataclass(frozen=True, eq=False)
class Parts:
    """A model of several graphs, as `backends.model.Stored` describes it.

    Attributes:
        name: What messages call it.
        folder: Where it came from, or the float model that it was made from.
        graphs: Those that generation runs.
        decoding: Which tokens it may generate.
        tokenizer: Turns tokens into text, in any form that `Data` takes.
        reasons: Why nodes were left in float, for each graph that a plan was written into.
    """

    name: str
    folder: ModelFolder
    graphs: Mapping[Role, LoadedModel]
    decoding: Decoding
    tokenizer: Any
    reasons: Mapping[Role, Mapping[str, str]] = field(default_factory=dict)

    @property
    def first_step(self) -> Role:
        """The graph that runs before there is a cache. It holds all of the decoder's weights."""
        return Role.DECODER_MERGED if Role.DECODER_MERGED in self.graphs else Role.DECODER

    @property
    def later_steps(self) -> Role:
        return Role.DECODER_WITH_PAST if Role.DECODER_WITH_PAST in self.graphs else self.first_step

    @property
    def files(self) -> Sequence[Path]:
        return [file for graph in self.graphs.values() for file in graph.files]

    @property
    def size(self) -> int:
        return sum(graph.size for graph in self.graphs.values())

    @property
    def specs(self) -> Sequence[InputSpec]:
        """The encoder's. The decoder's inputs come from generating."""
        return self.graphs[Role.ENCODER].specs


def load_parts(folder: ModelFolder, tokenizer: Any = None) -> Parts:
    """Open the graphs that generation runs. By default the tokenizer is the folder's."""
    roles = _roles_in_use(folder)
    decoding = read_decoding(folder)
    graphs = {role: load(folder.graphs[role]) for role in roles}
    parts = Parts(folder.name, folder, graphs, decoding, tokenizer or folder.path)
    _require(graphs[Role.ENCODER], inputs=[], outputs=[STATES])
    _require(graphs[parts.first_step], inputs=[INPUT_TOKENS, GIVEN_STATES], outputs=[SCORES])
    _require(graphs[parts.later_steps], inputs=[INPUT_TOKENS], outputs=[SCORES])
    return parts


def _roles_in_use(folder: ModelFolder) -> list[Role]:
    """A merged decoder holds the other two, and the libraries load it in their place."""
    has_decoder = Role.DECODER_MERGED in folder.graphs or Role.DECODER in folder.graphs
    if Role.ENCODER not in folder.graphs or not has_decoder:
        raise CalibrantError(
            f"{folder.name} must hold {Role.ENCODER}.onnx, and {Role.DECODER_MERGED}.onnx or {Role.DECODER}.onnx. "
            f"{_EXPORT_AGAIN} To quantize one graph alone, give its file."
        )
    if Role.DECODER_MERGED in folder.graphs:
        return [Role.ENCODER, Role.DECODER_MERGED]
    return [role for role in (Role.ENCODER, Role.DECODER, Role.DECODER_WITH_PAST) if role in folder.graphs]


def _require(loaded: LoadedModel, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph = loaded.model.graph
    for kind, names, values in (("input", inputs, graph.inputs), ("output", outputs, graph.outputs)):
        for name in names:
            if all(value.name != name for value in values):
                raise CalibrantError(f"{loaded.name} has no {kind} {name!r}, so it cannot generate. {_EXPORT_AGAIN}")
