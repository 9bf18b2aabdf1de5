"""`CheckpointFiles`: a checkpoint's config, and its tensors, which are read one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import transformers
import xxhash
from safetensors import SafetensorError, safe_open

from calibrant.backends.torch.fitting import check_layer_counts
from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder
from calibrant.hub.companions import is_licence

_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class CheckpointFiles:
    """Tensors have the names that they have in the files. Opening reads only the headers."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.name = folder.name
        check_layer_counts(folder)
        self.config = _causal_config(folder)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._shard_of: dict[str, Path] = {}
        for path in folder.weights:
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118, it is no dict
                    self._list(name, shard.get_slice(name), path)

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """A tensor or some of its rows, as stored. The shard is closed again, so that mapped pages do not add up."""
        with _opened(self._shard_of[name]) as shard:
            if rows is None or rows == slice(None):
                return shard.get_tensor(name)
            start, stop, _ = rows.indices(self.shapes[name][0])
            return shard.get_slice(name)[start:stop]

    @property
    def size(self) -> int:
        """The bytes of all shards."""
        return sum(path.stat().st_size for path in self.folder.weights)

    @cached_property
    def fingerprint(self) -> str:
        """Of the contents of the configs, the tokenizer and the shards."""
        digest = xxhash.xxh3_128()
        for path in (*filterfalse(is_licence, self.folder.companions), *self.folder.weights):
            with path.open("rb") as file:
                while chunk := file.read(1 << 22):
                    digest.update(chunk)
        return f"checkpoint:{digest.hexdigest()}"

    def _list(self, name: str, header: Any, path: Path) -> None:
        if header.get_dtype() not in _DTYPES:
            raise CalibrantError(
                f"{self.name} stores {name!r} as {header.get_dtype()}, so it is quantized already. "
                "Give the float checkpoint."
            )
        self.shapes[name] = tuple(header.get_shape())
        self.dtypes[name] = np.dtype(_DTYPES[header.get_dtype()])
        self._shard_of[name] = path


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="np") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise CalibrantError(f"{path} cannot be read as safetensors: {error}. Download or save it again.") from error


def _causal_config(model: ModelFolder) -> Any:
    if "quantization_config" in model.config:
        raise CalibrantError(f"{model.name} is quantized already. Give the float checkpoint.")
    try:
        config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, by what is wrong in the file
        cause = str(error).strip().splitlines()[0]
        raise CalibrantError(
            f"transformers cannot read the config of {model.name}: {cause} Check config.json, or upgrade "
            "transformers. Code that comes with a checkpoint is never run."
        ) from error
    declared = config.architectures or []
    has_other_head = any(name.endswith(("Classification", "QuestionAnswering", "MaskedLM")) for name in declared)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    # BERT and its like are causal only where their config says so.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        is_causal = is_causal and getattr(config, "is_decoder", False)
    if not is_causal or has_other_head:
        kind = ", ".join(declared) or config.model_type
        raise CalibrantError(
            f"{model.name} is a {kind}, and this target takes only causal language models. "
            "Leave out the target, and give a folder as the output, to get ONNX."
        )
    return config
