"""Tunes the weights of a module's linear layers to data, by the same walk as for ONNX models."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import nn

from calibrant.backends.torch.model import TorchModel
from calibrant.backends.torch.probing import find_caller
from calibrant.backends.torch.sections import record_module
from calibrant.core.network.layers import find_layers
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.data import Data
from calibrant.data.split import Splitter, skimmed_batches
from calibrant.errors import some_names, warn
from calibrant.graph.jobs.walk import walk, walk_share
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import PlacedLayer


class TunedWeight(NamedTuple):
    """The matrix of (outputs, inputs) is `grid.dequantize(codes) * gain`."""

    grid: Grid
    codes: np.ndarray
    gain: np.ndarray


def tune(
    module: nn.Module, layers: Mapping[str, nn.Module], scheme: Scheme, data: Data
) -> dict[nn.Module, TunedWeight]:
    """The weights of these layers, which are named as in the module. A warning names any that is left out."""
    caller, data = find_caller(module, data)
    model = TorchModel.of(module, layers, caller)
    stream = skimmed_batches(caller.flat_data(data), caller.specs)
    first = next(stream)
    (tape,) = record_module(caller, model.layers, [first]).values()
    model = model.with_input_shapes(tape)
    if tape.weight_is_read:
        warn(
            f"The weights of {some_names(sorted(tape.weight_is_read))} are used outside their own layers, so they "
            "cannot be tuned to the data, and are rounded to nearest. Leave them out with a filter if that costs much."
        )
    walked = [layer for layer in find_layers(model.network) if layer.name not in tape.weight_is_read]
    if not walked:
        return {}

    splitter = Splitter(walk_share=walk_share(model.network, walked))
    splitter.skim(chain([first], stream))
    placed = [PlacedLayer(layer, Settings(), Mode.WEIGHTS, scheme=scheme) for layer in walked]
    tuned = {}
    for group in walk(model, placed, splitter.split().walking):
        for plan in group.plans:
            assert plan.grid and plan.codes is not None
            gain = group.transform.gain if group.transform else np.ones(plan.codes.shape[1], np.float32)
            tuned[model.layers[plan.name]] = TunedWeight(plan.grid, plan.codes, gain)
    return tuned
