"""`observe`: a module and data in, statistics out."""

from __future__ import annotations

from typing import Any

import torch

from calibrant.backends.torch.describe import tensor_name
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.layers import fingerprint, linear_layers
from calibrant.backends.torch.model import TorchModel
from calibrant.backends.torch.observe import observed_parts
from calibrant.backends.torch.probing import find_caller
from calibrant.core.stats import DEFAULT_ROWS, Statistics, View
from calibrant.data import Data
from calibrant.graph.jobs.collect import Compute, collect
from calibrant.graph.planning.needs import Needs


def observe(module: torch.nn.Module, data: Any, *, rows: int = DEFAULT_ROWS) -> Statistics:
    """Statistics of the input and output of every innermost module, named as "fc.input" and "fc.output".

    Args:
        module: It runs in eval mode, on its own device, and is left as it was.
        data: The samples: a path, an iterable of batches, or `Data`.
        rows: Rows of each linear layer's input to keep for the method "auto". With 0, no activation leaves a GPU.
    """
    caller, samples = find_caller(module, Data.of(data))
    layers = linear_layers(module)
    tensors = [tensor_name(name, side) for name in observed_parts(module) for side in ("input", "output")]
    views = [View(tensor_name(name, "input"), -1) for name in layers] if rows else []
    needs = Needs(frozenset(tensors), frozenset(views))
    weights = fingerprint(module)
    with evaluating(module):  # in training, reading a computed weight may change it
        model = TorchModel.of(module, layers, caller, weights)
    # PyTorch spreads each operator over the cores by itself.
    return collect(model, caller.flat_data(samples), needs, Compute(workers=1), rows=rows)
