"""Holds a checkpoint's config against the headers of its weights, before anything of the config's size is made."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder

_COUNT_OF_MODULES = re.compile(r"(num_|n_)?\w*(layers?|blocks)|depths?")
_MOST_SHARED = 256  # layers that one set of weights may serve, as in ALBERT
_MOST_UNSTORED = 10**7  # weights, such as those of an unused head, which transformers makes up
_REMEDY = "Check that config.json belongs to these weights."


def check_layer_counts(folder: ModelFolder) -> None:
    """Refuse more layers than there are tensors. Call it first: transformers may list something for each layer."""
    tensors = sum(1 for _ in _stored_sizes(folder))
    for key, count in _counts(folder.config):
        if count > max(tensors, _MOST_SHARED):
            raise CalibrantError(
                f"The config of {folder.name} has {key} = {count}, but its weights hold {tensors} tensors. {_REMEDY}"
            )


def check_config_fits(folder: ModelFolder, make: Callable[[], torch.nn.Module]) -> None:
    """`make` builds the config's model. A smaller misfit shows when the tensors are matched with the model's."""
    stored = sum(_stored_sizes(folder))
    with torch.device("meta"):
        wanted = sum(parameter.numel() for parameter in make().parameters())
    if wanted > 2 * stored + _MOST_UNSTORED:
        raise CalibrantError(
            f"The config of {folder.name} asks for {wanted:,} weights, but its files hold {stored:,}. {_REMEDY}"
        )


def _stored_sizes(folder: ModelFolder) -> Iterator[int]:
    for path in folder.weights:
        try:
            with safe_open(path, framework="np") as shard:
                yield from (math.prod(shard.get_slice(name).get_shape()) for name in shard.keys())  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CalibrantError(f"{path} is damaged or truncated ({error}). Download or save it again.") from error


def _counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Those of layers, for each of which modules are made."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _counts(value)
        elif _COUNT_OF_MODULES.fullmatch(key):
            yield from ((key, count) for count in (value if isinstance(value, list) else [value]) if type(count) is int)
