"""`Runnable`: what verification asks of a model, float or quantized, whichever backend holds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.data import Batch, Feed, Player
from calibrant.evaluate.kernels import Audit
from calibrant.evaluate.runtime import Execution as Execution
from calibrant.evaluate.runtime import Runtime

Run = Callable[[Feed, str], Mapping[str, Any]]
"""Calls a whole model on a feed, and gives its outputs by name. The text names the batch in errors."""


def answering(run: Run) -> Callable[[Batch], Mapping[str, Any]]:
    """Runs a model on batches. The outputs for a passage are those of all its calls, joined as `Batch.joined` is."""
    player = Player(run)
    return lambda batch: player.joined_outputs(batch.passage) if batch.passage else run(batch.feed, batch.record.origin)


class Runnable(Protocol):
    @property
    def runtime(self) -> Runtime:
        """What it runs on."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def size(self) -> int:
        """In bytes, as stored."""

    @property
    def network(self) -> Network:
        """The model's operators and constants."""

    @property
    def metadata(self) -> Mapping[str, str]:
        """What its exporter noted, such as the names of its classes."""

    def start(self) -> Run:
        """Load it into the runtime."""

    def tensors(self, batch: Batch, names: Collection[str]) -> Mapping[str, np.ndarray]:
        """Run it once, and give these activations of its main graph, as far as they can be had."""

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        """What runs on integers. `reasons` say why nodes were left in float; a batch lets multiply-adds be counted."""
