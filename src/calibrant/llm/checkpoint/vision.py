"""`Vision`: a vision-language model's encoders. They are never quantized, so each image goes through them once."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.parameters import Parameters

Images = Mapping[str, np.ndarray]
"""What the model's processor gives for one prompt, besides the tokens. Empty for a prompt without images."""


class Vision:
    """A model that reads only text has no `encoders`."""

    def __init__(self, parameters: Parameters, files: CheckpointFiles, device: Device) -> None:
        self._parameters = parameters
        self._files = files
        self._device = device
        self._owner = parameters.module.base_model
        self._features: dict[int, Any] = {}
        self.encoders = _encoders(parameters.module) if hasattr(self._owner, "get_image_features") else []
        self.parameter_names = {name for encoder in self.encoders for name in parameters.names_in(encoder)}

    @contextmanager
    def seeing(self, images: Images) -> Iterator[dict[str, torch.Tensor]]:
        """Yields the arguments with which the model, within this context, sees these images."""
        if not images:
            yield {}
            return
        digest = xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in images.values()))
        encode = self._owner.get_image_features

        def features(*args: Any, **kwargs: Any) -> Any:
            if digest not in self._features:
                with self._parameters.loaded(self.parameter_names, self._files.read):
                    self._features[digest] = encode(*args, **kwargs)
                self._features[
                    digest
                ].last_hidden_state = None  # the largest part, which the language model never reads
            return copy.copy(self._features[digest])

        self._owner.get_image_features = features
        try:
            yield {name: self._device.copy(array) for name, array in images.items()}
        finally:
            del self._owner.get_image_features


def _encoders(module: Any) -> list[str]:
    """The parts beside the language model that have layers of their own."""
    decoder = module.get_decoder()
    beside = {part for part in module.base_model.children() if decoder not in part.modules()}
    layered = {part for part in beside if any(isinstance(inner, nn.ModuleList) for inner in part.modules())}
    return [name for name, part in module.named_modules() if part in layered]
