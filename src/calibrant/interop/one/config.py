"""qconf.json: the layers whose type or granularity differs from the default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, model_validator

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.recipes.recipe import MAX_FILE_BYTES
from calibrant.errors import CalibrantError, choose, some_names, suggestion, warn
from calibrant.support.files import PathLike, read_json
from calibrant.support.validation import validated


class OnePrecision(NamedTuple):
    """A number format and a granularity, in ONE's words."""

    dtype: str
    granularity: str

    @classmethod
    def checked(cls, dtype: str, granularity: str, weights_only: bool = False) -> OnePrecision:
        dtypes = ("int8", "int16", "int4") if weights_only else ("uint8", "int16")
        dtype = choose("dtype for this stage:", dtype, dtypes)
        granularity = choose("granularity", granularity, ("layer", "channel"))
        if granularity == "layer" and dtype != "uint8":
            raise CalibrantError(f"ONE quantizes {dtype} per channel only. Give the granularity 'channel'.")
        return cls(dtype, granularity)

    def settings(self, with_activations: bool) -> dict[str, Any]:
        """The same in the words of a recipe."""
        return {
            "weights": self.dtype,
            "activations": self.dtype if with_activations else "none",
            "granularity": "tensor" if self.granularity == "layer" else "channel",
            "symmetric_weights": self.dtype != "uint8",
        }


class _Table(BaseModel):
    """A JSON object, with keys in any letter case. ONE's tools add keys of their own, which are kept to be named."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _with_plain_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise CalibrantError(f"expected an object, but found {type(given).__name__}.")
        return {key.strip().lower(): value for key, value in given.items()}


class _Entry(_Table):
    dtype: str
    granularity: str
    name: str | None = None
    names: list[str] | None = None
    alternate: dict[str, list[str]] = {}  # the same layers' names in other versions of the model

    @model_validator(mode="after")
    def _has_names(self) -> _Entry:
        if self.name is None and self.names is None:
            raise CalibrantError("each layer needs a 'name', or a list of 'names'.")
        return self

    @property
    def alternatives(self) -> list[list[str]]:
        first = [self.name] if self.name is not None else self.names or []
        return [first, *self.alternate.values()]


class _Document(_Table):
    layers: list[_Entry]
    default_quantization_dtype: str | None = None
    default_granularity: str | None = None
    model_path: Any = None  # written by ONE's circle-mpqsolver, and of no effect


class Config:
    """A qconf.json, or without a path an empty one. `dtype` and `granularity` are its defaults, if it has any."""

    def __init__(self, path: PathLike | None) -> None:
        self._path = path
        content = read_json(path, MAX_FILE_BYTES) if path else {"layers": []}
        try:
            document = validated(_Document, content)
        except CalibrantError as error:
            raise self._invalid(str(error)) from None
        unknown = {key for table in (document, *document.layers) for key in table.model_extra or ()}
        if unknown:
            warn(f"These keys of {path} have no effect: {some_names(sorted(unknown))}. Check their spelling.")
        self._entries = document.layers
        self.dtype = document.default_quantization_dtype
        self.granularity = document.default_granularity

    def by_operator(self, network: Network, aliases: Mapping[str, str]) -> dict[str, OnePrecision]:
        """The precision of each operator that the config lists. `aliases` has the network's name for other names."""
        producers = _producers(network)
        producers |= {alias: producers[tensor] for alias, tensor in aliases.items() if tensor in producers}
        chosen: dict[str, OnePrecision] = {}
        listed: set[str] = set()
        for entry in self._entries:
            precision = OnePrecision.checked(entry.dtype, entry.granularity)
            for tensor in self._fitting_names(entry, producers):
                operator = producers[tensor]
                if tensor in listed or chosen.get(operator, precision) != precision:
                    raise self._invalid(f"the layer of {tensor!r} is listed twice. Keep one entry.")
                listed.add(tensor)
                chosen[operator] = precision
        return chosen

    def _fitting_names(self, entry: _Entry, producers: Mapping[str, str]) -> list[str]:
        """The one of the entry's alternatives whose names are all in the model."""
        fitting = [names for names in entry.alternatives if all(name in producers for name in names)]
        if not fitting:
            missing = next(name for name in entry.alternatives[0] if name not in producers)
            raise self._invalid(f"no layer has the output {missing!r}.{suggestion(missing, producers)}")
        if len(fitting) > 1:
            raise self._invalid(f"several alternatives for {entry.alternatives[0]} fit the model. Keep one.")
        return fitting[0]

    def _invalid(self, problem: str) -> CalibrantError:
        return CalibrantError(f"The config {self._path} is not valid: {problem}")


def _producers(network: Network) -> dict[str, str]:
    """The operator that each tensor stands for. ONE names a layer by its output after its bias and fused activation."""
    producers = {tensor: op.name for tensor, op in network.producer.items()}
    for op in network.ops:
        if op.kind in ("Add", "Mul"):
            producers[network.after_activation(op.outputs[0])] = op.name
    for layer in find_layers(network):
        producers[layer.output] = layer.name
        producers[network.after_activation(layer.output)] = layer.name
    for op in network.ops:
        if "was_fused" in op.attributes:  # a .circle or .tflite file says which functions belong to another operator
            owner = network.producer[op.inputs[0]] if op.attributes["was_fused"] else op
            producers |= dict.fromkeys(op.outputs, owner.name)
    return producers
