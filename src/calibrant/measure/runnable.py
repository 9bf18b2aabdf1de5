"""`Runnable`: what verification asks of a model, float or quantized, whichever backend holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

from calibrant.data import Batch, Feed
from calibrant.measure.kernels import Audit
from calibrant.network.graph import Network

Run = Callable[[Feed, str], Mapping[str, Any]]
"""Calls a whole model on a feed, and gives its outputs by name. The text names the batch in errors."""


class Execution(StrEnum):
    """How close a model came to running on its target."""

    RUN = "run"  # by the target itself
    SIMULATOR = "simulator"  # by the simulator of the target's maker
    BUILT = "built"  # the target compiled it, and another runtime computed the outputs
    SIMULATED = "simulated"  # another runtime computed the outputs, and the target never saw it


_WORDING = {
    Execution.RUN: "run on {}",
    Execution.SIMULATOR: "run on the simulator of {}",
    Execution.BUILT: "built by {} but not run; the accuracy is simulated",
    Execution.SIMULATED: "simulated on {}, not run on the target",
}


@dataclass(frozen=True)
class Runtime:
    """What a model was verified on.

    Attributes:
        name: The runtime, with its version.
        execution: What it did with the model.
        is_timed: Whether the time of a run says anything about the target.
        advice: What to install in order to get closer to the target.
    """

    name: str
    execution: Execution
    is_timed: bool = False
    advice: str = ""

    def __str__(self) -> str:
        what_happened = _WORDING[self.execution].format(self.name)
        return f"{what_happened}. {self.advice}" if self.advice else what_happened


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
        """Its operators and constants."""

    @property
    def metadata(self) -> Mapping[str, str]:
        """What its exporter noted, such as the names of its classes."""

    def start(self) -> Run:
        """Load it into the runtime."""

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        """What runs on integers. `reasons` say why nodes were left in float; a batch lets multiply-adds be counted."""
