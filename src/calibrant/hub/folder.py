"""`ModelFolder`: what a model's folder holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.support.files import read_json


class Layout(StrEnum):
    """Which libraries wrote a folder, and so which load it."""

    CHECKPOINT = "checkpoint"  # transformers: config.json and safetensors
    ONNX = "onnx"  # optimum, sentence-transformers and transformers.js
    GENAI = "genai"  # onnxruntime-genai: genai_config.json names the graph


class GraphRole(StrEnum):
    """A graph's part in its model. The value is the name that optimum gives its file."""

    MODEL = "model"  # the only graph
    ENCODER = "encoder_model"
    DECODER = "decoder_model"  # takes no cache, and so runs the first step
    DECODER_WITH_PAST = "decoder_with_past_model"  # runs the later steps
    DECODER_MERGED = "decoder_model_merged"  # both of those, behind an If


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder on this machine.

    Attributes:
        name: The path or Hub name that the user gave.
        path: The folder.
        layout: Which libraries load it.
        graphs: The ONNX files. A checkpoint has none.
        weights: A checkpoint's safetensors files.
        companions: What goes with the model whatever its precision: configs, the tokenizer and the licence.
        hub_name: The model's name on the Hub, if it came from there.
        card: Its README.md, if it has one.
        origin: The checkpoint's folder, if `path` only holds its export.
    """

    name: str
    path: Path
    layout: Layout
    graphs: Mapping[GraphRole, Path] = field(default_factory=dict)
    weights: tuple[Path, ...] = ()
    companions: tuple[Path, ...] = ()
    hub_name: str | None = None
    card: Path | None = None
    origin: Path | None = None

    @property
    def public_name(self) -> str:
        """What an output may call the model. The name of a folder on this machine is the user's own affair."""
        return self.hub_name or str(self.config.get("model_type") or "model")

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json; empty if there is none."""
        return self.read_config("config.json")

    @property
    def files(self) -> list[Path]:
        """The graphs, weights and companions."""
        return [*self.graphs.values(), *self.weights, *self.companions]

    @property
    def head(self) -> str:
        """The class that was trained, such as "BertForMaskedLM"; empty if the config names none."""
        architectures = self.config.get("architectures")
        return str(architectures[0]) if architectures and isinstance(architectures, list) else ""

    @property
    def is_seq2seq(self) -> bool:
        """Whether it is an encoder with a decoder, as graphs or still as a checkpoint."""
        if self.layout is not Layout.CHECKPOINT:
            return GraphRole.ENCODER in self.graphs
        generates = self.head.endswith(("ForConditionalGeneration", "EncoderDecoderModel", "MTModel"))
        return generates and bool(self.config.get("is_encoder_decoder"))

    @property
    def pools_tokens(self) -> bool:
        """Whether sentence-transformers makes one embedding of the model's outputs."""
        return bool(self._pooling_modules())

    @property
    def pooling(self) -> dict[str, Any]:
        """The config of sentence-transformers' pooling module; empty if there is none."""
        steps = self._pooling_modules()
        return self.read_config(f"{steps[0].get('path') or '.'}/config.json") if steps else {}

    def read_config(self, name: str) -> dict[str, Any]:
        """The object in the JSON file called `name`; empty if there is no such file."""
        return read_config(self.path / name)

    def place(self, role: GraphRole) -> Path:
        """The path of a graph within the folder, which is also its path within the quantized folder."""
        return self.graphs[role].relative_to(self.path)

    def _pooling_modules(self) -> list[dict[str, Any]]:
        return [module for module in read_modules(self.path) if str(module.get("type")).endswith(".Pooling")]


def read_config(file: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not file.exists():
        return {}
    config = read_json(file)
    if not isinstance(config, dict):
        raise CalibrantError(f"{file} does not hold a JSON object. Download or export the model again.")
    return config


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """The steps of a sentence-transformers model, from modules.json; empty for any other model."""
    listing = folder / "modules.json"
    if not listing.exists():
        return []
    modules = read_json(listing)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CalibrantError(f"{listing} does not hold a list of modules. Download or save the model again.")
    return modules
