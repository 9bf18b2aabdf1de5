"""qconf.json: the layers whose type or granularity differs from the default."""

from __future__ import annotations

from typing import Any, NamedTuple

from calibrant.errors import CalibrantError, choose, suggestion
from calibrant.files import PathLike, read_json
from calibrant.network.graph import Network
from calibrant.network.layers import find_layers
from calibrant.planning.recipe import MAX_FILE_BYTES


class Precision(NamedTuple):
    dtype: str
    granularity: str

    @classmethod
    def checked(cls, dtype: str, granularity: str, weights_only: bool = False) -> Precision:
        dtypes = ("int8", "int16", "int4") if weights_only else ("uint8", "int16")
        precision = cls(
            choose("dtype for this stage:", dtype, dtypes), choose("granularity", granularity, ("layer", "channel"))
        )
        if precision.granularity == "layer" and precision.dtype != "uint8":
            raise CalibrantError(f"ONE quantizes {precision.dtype} per channel only. Give the granularity 'channel'.")
        return precision

    def settings(self, with_activations: bool) -> dict[str, Any]:
        return {
            "weights": self.dtype,
            "activations": self.dtype if with_activations else "none",
            "granularity": "tensor" if self.granularity == "layer" else "channel",
            "symmetric_weights": self.dtype != "uint8",
        }


class Config:
    def __init__(self, path: PathLike | None) -> None:
        self._path = path
        self._document = self._table(read_json(path, MAX_FILE_BYTES)) if path else {"layers": []}
        self.dtype = self._document.get("default_quantization_dtype")
        self.granularity = self._document.get("default_granularity")

    def by_operator(self, network: Network) -> dict[str, Precision]:
        """A layer is named by its output tensor, after its bias and a fused activation."""
        makers = {name: op.name for name, op in network.producer.items()}
        for op in network.ops:
            if op.kind in ("Add", "Mul"):
                makers[network.after_activation(op.outputs[0])] = op.name
        for layer in find_layers(network):
            makers |= dict.fromkeys((layer.output, network.after_activation(layer.output)), layer.name)
        chosen: dict[str, Precision] = {}
        seen: set[str] = set()
        for entry in map(self._table, self._list(self._document.get("layers"), "'layers'")):
            if not {"dtype", "granularity"} <= entry.keys():
                raise self._invalid("each layer needs a dtype and a granularity.")
            precision = Precision.checked(entry["dtype"], entry["granularity"])
            for name in self._names(entry, makers):
                if name in seen or chosen.setdefault(makers[name], precision) != precision:
                    raise self._invalid(f"the layer of {name!r} is listed twice. Keep one entry.")
                seen.add(name)
        return chosen

    def _names(self, entry: dict[str, Any], known: dict[str, str]) -> list[str]:
        listed = [entry["name"]] if "name" in entry else entry.get("names")
        options = (listed, *self._table(entry.get("alternate", {})).values())
        candidates = [[str(name) for name in self._list(names, "'names'")] for names in options]
        fitting = [names for names in candidates if known.keys() >= set(names)]
        if not fitting:
            name = next(name for name in candidates[0] if name not in known)
            raise self._invalid(f"no layer has the output {name!r}.{suggestion(name, known)}")
        if len(fitting) > 1:
            raise self._invalid(f"several alternatives for {candidates[0]} fit the model. Keep one.")
        return fitting[0]

    def _table(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._invalid(f"expected an object, but found {type(value).__name__}.")
        return {key.strip().lower(): item for key, item in value.items()}

    def _list(self, value: Any, what: str) -> list[Any]:
        if not isinstance(value, list):
            raise self._invalid(f"{what} must be a list.")
        return value

    def _invalid(self, problem: str) -> CalibrantError:
        return CalibrantError(f"The config {self._path} is not valid: {problem}")
