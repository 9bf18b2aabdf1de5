"""`Seq2Seq`: the graphs of an encoder and its decoder, float or quantized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.onnx.seq2seq.decoding import Decoding, read_decoding
from calibrant.data import InputSpec
from calibrant.errors import CalibrantError
from calibrant.hub import GraphRole, ModelFolder

# The names that optimum gives the inputs and outputs.
STATES = "last_hidden_state"
GIVEN_STATES = "encoder_hidden_states"
INPUT_TOKENS = "input_ids"
SCORES = "logits"
CACHE_SWITCH = "use_cache_branch"

_EXPORT_AGAIN = "Export the model again with `optimum-cli export onnx`."


@dataclass(frozen=True, eq=False)
class Seq2Seq:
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
    graphs: Mapping[GraphRole, LoadedModel]
    decoding: Decoding
    tokenizer: Any
    reasons: Mapping[GraphRole, Mapping[str, str]] = field(default_factory=dict)

    @property
    def first_step(self) -> GraphRole:
        """The graph that runs before there is a cache. It holds all of the decoder's weights."""
        return GraphRole.DECODER_MERGED if GraphRole.DECODER_MERGED in self.graphs else GraphRole.DECODER

    @property
    def later_steps(self) -> GraphRole:
        return GraphRole.DECODER_WITH_PAST if GraphRole.DECODER_WITH_PAST in self.graphs else self.first_step

    @property
    def files(self) -> Sequence[Path]:
        return [file for graph in self.graphs.values() for file in graph.files]

    @property
    def size(self) -> int:
        return sum(graph.size for graph in self.graphs.values())

    @property
    def specs(self) -> Sequence[InputSpec]:
        """The encoder's. The decoder's inputs come from generating."""
        return self.graphs[GraphRole.ENCODER].specs


def load_seq2seq(folder: ModelFolder, tokenizer: Any = None) -> Seq2Seq:
    """Open the graphs that generation runs. By default the tokenizer is the folder's."""
    roles = _roles_in_use(folder)
    decoding = read_decoding(folder)
    graphs = {role: load(folder.graphs[role]) for role in roles}
    seq2seq = Seq2Seq(folder.name, folder, graphs, decoding, tokenizer or folder.path)
    _require(graphs[GraphRole.ENCODER], inputs=[], outputs=[STATES])
    _require(graphs[seq2seq.first_step], inputs=[INPUT_TOKENS, GIVEN_STATES], outputs=[SCORES])
    _require(graphs[seq2seq.later_steps], inputs=[INPUT_TOKENS], outputs=[SCORES])
    return seq2seq


def _roles_in_use(folder: ModelFolder) -> list[GraphRole]:
    """A merged decoder holds the other two, and the libraries load it in their place."""
    has_decoder = GraphRole.DECODER_MERGED in folder.graphs or GraphRole.DECODER in folder.graphs
    if GraphRole.ENCODER not in folder.graphs or not has_decoder:
        raise CalibrantError(
            f"{folder.name} must hold {GraphRole.ENCODER}.onnx, and {GraphRole.DECODER_MERGED}.onnx or "
            f"{GraphRole.DECODER}.onnx. {_EXPORT_AGAIN} To quantize one graph alone, give its file."
        )
    if GraphRole.DECODER_MERGED in folder.graphs:
        return [GraphRole.ENCODER, GraphRole.DECODER_MERGED]
    return [
        role for role in (GraphRole.ENCODER, GraphRole.DECODER, GraphRole.DECODER_WITH_PAST) if role in folder.graphs
    ]


def _require(loaded: LoadedModel, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph = loaded.model.graph
    for kind, names, values in (("input", inputs, graph.inputs), ("output", outputs, graph.outputs)):
        for name in names:
            if all(value.name != name for value in values):
                raise CalibrantError(f"{loaded.name} has no {kind} {name!r}, so it cannot generate. {_EXPORT_AGAIN}")
