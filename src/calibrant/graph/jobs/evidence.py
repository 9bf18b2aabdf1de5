"""The batches that a result is verified on, and what they were to the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from calibrant.backends.model import Stored
from calibrant.core.stats import Statistics
from calibrant.data import Batch, Data, batches
from calibrant.data.split import Split
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.verdict import SampleRole
from calibrant.graph.jobs.verification import Verifier

_LISTED_BATCHES = 32  # of the user's evaluation data; more make a search surer, and slower


class Evidence:
    """The user's evaluation data if there is any, else the held-out batches, else some that were calibrated on."""

    def __init__(
        self, split: Split, evaluation: Data | None, source: Stored, stats: Statistics | None, replay: bool
    ) -> None:
        self._evaluation = evaluation
        self._specs = source.specs
        self._kept = split.held_out or split.tuning
        self._unread = batches(evaluation, self._specs) if evaluation else iter(self._kept)
        self._listed: list[Batch] = []
        self._has_steered = False
        self._calibrated = set(split.calibrated)
        if stats is not None:
            self._calibrated |= {record.digest for record in stats.batches}
        # A plan does not say which batches it was made from, nor do ranges from another tool.
        self._is_history_known = not replay and (stats is None or bool(stats.batches))

    def listed(self) -> list[Batch]:
        """The first of the batches, for a search to steer on. They are then no longer reported as held out."""
        self._has_steered = True
        if self._evaluation is None:
            return list(self._kept)
        self._listed += islice(self._unread, _LISTED_BATCHES - len(self._listed))
        return self._listed

    def measure(self, verifier: Verifier, quantized: Stored, reasons: Mapping[str, str]) -> Comparison:
        """`reasons` say why nodes were left in float."""
        if not self._listed:
            self._listed += islice(self._unread, 1)
        if not self._listed:
            return verifier.audit(quantized, reasons)
        digests: list[int] = []
        may_stop = self._evaluation is None  # the user asked for no particular samples
        comparison = verifier.compare(quantized, self._all(digests), SampleRole.GIVEN, reasons, may_stop)
        seen = sum(digest in self._calibrated for digest in digests)
        return comparison.with_role(self._role(seen), mostly_seen=seen > len(digests) / 2)

    def _all(self, digests: list[int]) -> Iterator[Batch]:
        """Adds each batch's digest to the list. Of a stream, only the listed batches can be read a second time."""
        stream: Iterable[Batch]
        if self._evaluation is None:
            stream = self._kept
        elif self._evaluation.is_path or isinstance(self._evaluation.source, Sequence | Mapping | np.ndarray):
            stream = batches(self._evaluation, self._specs)
        else:
            self._listed += islice(self._unread, _LISTED_BATCHES - len(self._listed))
            stream = chain(self._listed, self._unread)
        for batch in stream:
            digests.append(batch.record.digest)
            yield batch

    def _role(self, calibrated_batches: int) -> SampleRole:
        if calibrated_batches:
            return SampleRole.CALIBRATION
        if self._has_steered:
            return SampleRole.TUNING
        return SampleRole.HELD_OUT if self._is_history_known else SampleRole.GIVEN
