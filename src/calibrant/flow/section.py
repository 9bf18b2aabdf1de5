"""`Section`: what a backend gives the walk, so that it can run a model up to one group of layers after another."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from calibrant.core.network.layers import Layer
from calibrant.data import Batch

Live = Mapping[str, Any]
"""One batch's values at a cut through the model, by name. Looking an array up may read it from disk."""


class SectionRunner(Protocol):
    """A section that is loaded. Both methods give the values that the section adds, and may run on several threads."""

    def run_float(self, live: Live, batch: Batch) -> Live:
        """Run the section with the model's own weights."""

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        """Run the section with the rounded weights of all layers solved so far."""


class Section(Protocol):
    """The part of a model between two cuts. It ends just before a group of layers that read one tensor."""

    @property
    def next_layers(self) -> Sequence[Layer]:
        """That group. After the section, its input is live under the first layer's `input`, if the batch reaches it."""

    @property
    def kept(self) -> Collection[str]:
        """The names that stay live after the section. All other values are freed."""

    def load(self, rounded: Mapping[str, np.ndarray]) -> AbstractContextManager[SectionRunner]:
        """Hold the section's weights for as long as the context lasts.

        `rounded` has the matrices of the layers that were solved since the last section, by layer name. The backend
        keeps those that later sections still need.
        """
