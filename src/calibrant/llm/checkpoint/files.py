"""`CheckpointFiles`: a checkpoint's config, and its tensors, which are read one at a time."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from itertools import filterfalse
from typing import Any

import ml_dtypes
import numpy as np
import transformers
import xxhash

from calibrant.backends.torch.fitting import check_layer_counts
from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder
from calibrant.hub.companions import is_licence
from calibrant.llm.checkpoint.stored import StoredTensor, tensors_of

_QUANTIZED = {np.dtype(np.int8): "I8", np.dtype(ml_dtypes.float8_e4m3fn): "F8_E4M3"}


class CheckpointFiles:
    """Tensors have the names that they have in the files. Opening reads only the headers."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.name = folder.name
        check_layer_counts(folder)
        self.config = _causal_config(folder)
        self.takes_images = _takes_images(self.config)
        self.is_causal_lm = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self.auto_class = (
            transformers.AutoModelForCausalLM if self.is_causal_lm else transformers.AutoModelForImageTextToText
        )
        self.config_json: Mapping[str, Any] = folder.config
        self._hold(tensors_of(folder))
        if folder.pools_tokens and not any(name.endswith("lm_head.weight") for name in self.shapes):
            self.config.tie_word_embeddings = True  # an embedding model needs no head, and llama.cpp ties a missing one
        if packed := next((name for name, dtype in self.dtypes.items() if dtype in _QUANTIZED), None):
            raise CalibrantError(
                f"{self.name} stores {packed!r} as {_QUANTIZED[self.dtypes[packed]]}, so it is quantized already. "
                "Give the float checkpoint."
            )

    def with_vision(self) -> CheckpointFiles:
        """To be loaded with its vision encoder, also where transformers has a class for its language model alone."""
        other = copy.copy(self)
        other.auto_class = transformers.AutoModelForImageTextToText
        return other

    def seen_as(
        self, tensors: Mapping[str, StoredTensor], config_json: Mapping[str, Any] | None = None
    ) -> CheckpointFiles:
        """The same model, with its weights arranged as these tensors, and perhaps with another config for them."""
        other = copy.copy(self)
        other._hold(tensors)
        if config_json is not None:
            other.config_json = config_json
            other.config = transformers.CONFIG_MAPPING[config_json["model_type"]].from_dict(copy.deepcopy(config_json))
        return other

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """A tensor or some of its rows: as stored, or in float32 if it has a factor."""
        stored = self.tensors[name]
        values = stored.read() if rows is None or not stored.shape else stored.read()[rows]
        return values if stored.factor == 1 else np.multiply(values, stored.factor, dtype=np.float32)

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

    def _hold(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.stored_as = {name: tensor.name for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}


def _takes_images(config: Any) -> bool:
    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_listed and getattr(config, "vision_config", None) is not None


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
    generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _takes_images(config)
    is_causal = generates and not config.is_encoder_decoder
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
