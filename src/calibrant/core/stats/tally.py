"""`Tally`: counts the tensors of a batch that is many calls of the model, without keeping them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from calibrant.core.stats.contents import BatchRecord
from calibrant.core.stats.statistics import Collector
from calibrant.core.stats.summary import Summary, as_float32, summarize
from calibrant.core.stats.views import View

_WAITING_VALUES = 1 << 16  # of a tensor; small arrays are counted together, which is many times faster


@dataclass
class _Tensor:
    views: Sequence[View]
    waiting: list[np.ndarray] = field(default_factory=list)
    waiting_values: int = 0
    summary: Summary = field(default_factory=Summary)
    counted: int = 0  # arrays


class Tally:
    """Stands in for a collector while one batch runs. `close` hands over what is left."""

    def __init__(self, collector: Collector, batch: BatchRecord) -> None:
        self._collector = collector
        self._batch = batch
        self._tensors: dict[str, _Tensor] = {}

    def observe(self, batch: BatchRecord, name: str, calls: Sequence[Any], views: Iterable[View] = ()) -> None:
        """As `Collector.observe`, any number of times for a tensor."""
        tensor = self._tensors.get(name) or self._tensors.setdefault(name, _Tensor(tuple(views)))
        tensor.waiting += calls
        tensor.waiting_values += sum(np.size(array) for array in calls)
        if tensor.waiting_values >= _WAITING_VALUES:
            self._count(tensor)

    def close(self) -> None:
        for name, tensor in self._tensors.items():
            self._count(tensor)
            self._collector.add_summary(self._batch, name, tensor.summary)

    def _count(self, tensor: _Tensor) -> None:
        for shape, alike in groupby(tensor.waiting, np.shape):
            arrays = list(alike)
            first_axis_has_rows = len(shape) > 1 and all(view.axis % len(shape) for view in tensor.views)
            for array in map(as_float32, [np.concatenate(arrays)] if first_axis_has_rows else arrays):
                tensor.summary += summarize(array)
                for view in tensor.views:
                    self._collector.add_rows(self._batch, view, array, tensor.counted)
                tensor.counted += 1
        tensor.waiting = []
        tensor.waiting_values = 0
