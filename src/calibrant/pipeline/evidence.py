"""The batches that a result is verified on, and what they are to the model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice

from calibrant.backends.onnx.load import LoadedModel
from calibrant.data import Batch, Data, batches
from calibrant.measure.comparison import Comparison
from calibrant.pipeline.split import Split
from calibrant.pipeline.verification import Verifier
from calibrant.stats import Statistics

_LISTED_BATCHES = 32


class Evidence:
    def __init__(
        self, split: Split, evaluation: Data | None, source: LoadedModel, stats: Statistics | None, replay: bool
    ) -> None:
        self._evaluation, self._specs = evaluation, source.specs
        self._rest = batches(evaluation, self._specs) if evaluation else iter(split.held_out or split.tuning)
        self._listed: list[Batch] = []
        self._calibrated = {batch.digest for batch in (stats.batches if stats else ())} | split.calibrated
        self._unknown = replay or (stats is not None and not stats.batches)

    def listed(self) -> list[Batch]:
        """The first of them, kept in memory for a search."""
        self._listed += islice(self._rest, _LISTED_BATCHES - len(self._listed))
        return self._listed

    def measure(self, verifier: Verifier, quantized: LoadedModel, reasons: Mapping[str, str]) -> Comparison:
        self._listed = self._listed or list(islice(self._rest, 1))
        if not self._listed:
            return verifier.audit(quantized, reasons)
        seen: set[int] = set()
        comparison = verifier.compare(quantized, self._all(seen), "given" if self._unknown else "held-out", reasons)
        return replace(comparison, data="calibration") if seen & self._calibrated else comparison

    def _all(self, digests: set[int]) -> Iterator[Batch]:
        """Beyond those listed, only files can be read a second time."""
        if self._evaluation and self._evaluation.is_path:
            stream = batches(self._evaluation, self._specs)
        else:
            stream = chain(self.listed(), self._rest)
        for batch in stream:
            digests.add(batch.record.digest)
            yield batch
