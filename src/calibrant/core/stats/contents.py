"""The records that statistics are made of, as plain data that can be saved and merged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calibrant.core.stats.activation import ActivationStats
from calibrant.core.stats.channels import ChannelStats
from calibrant.core.stats.views import View

BatchKey = tuple[int, int]
"""A batch's position and digest. Keys sort in the order of the data."""


class BatchRecord(NamedTuple):
    """What is remembered of a batch.

    Attributes:
        position: Its place in the data, from 0.
        digest: A 64-bit hash of its arrays.
        samples: How many samples it holds.
        origin: Where it came from, in words for the user.
        silent: Whether all of its inputs are zero.
    """

    position: int
    digest: int
    samples: int
    origin: str
    silent: bool = False


@dataclass(frozen=True, eq=False)
class Contents:
    """Everything that a `Statistics` holds.

    Args:
        fingerprint: That of the model observed; empty if it is unknown.
        rows: The most rows kept of each view.
        tensors: Each tensor's distribution.
        channels: Each view's extremes and sampled rows.
        batches: The batches observed.
        sensitivities: For each tensor, a float32 estimate from each batch that gave one.
    """

    fingerprint: str
    rows: int
    tensors: Mapping[str, ActivationStats]
    channels: Mapping[View, ChannelStats] = field(default_factory=dict)
    batches: Sequence[BatchRecord] = ()
    sensitivities: Mapping[str, Mapping[BatchKey, np.ndarray]] = field(default_factory=dict)
