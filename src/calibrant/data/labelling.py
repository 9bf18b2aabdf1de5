"""`Labeller`: gives the samples of a batch their labels, from `Data.labels` or from the data itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from calibrant.data.cutting import Rows
from calibrant.data.label_values import class_names, plain_label
from calibrant.data.labels import LabelsInOrder, open_labels
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.sources import can_be_read_again
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError


class Labeller:
    """Labels samples. `parts` reads the data's rows again, to count them or to find their classes."""

    def __init__(self, data: Data, specs: Sequence[InputSpec], parts: Callable[[], Iterator[Rows]]) -> None:
        self._data = data
        self._parts = parts
        self._given = open_labels(data, specs)
        if isinstance(self._given, LabelsInOrder) and can_be_read_again(data):
            # Labels that are out of step are better found before the work, which may not read to the end.
            self.check_count(sum(rows.count for rows in parts()))

    def samples(self, group: Sequence[Rows], first_index: int) -> tuple[Sample, ...]:
        samples = [sample for rows in group for sample in self._with_own_labels(rows)]
        if self._given is not None:
            return tuple(self._given.attach(sample, index) for index, sample in enumerate(samples, first_index))
        return tuple(self._with_classes(sample) for sample in samples)

    def check_count(self, sample_count: int) -> None:
        if sample_count and isinstance(self._given, LabelsInOrder):
            self._given.check_count(sample_count)

    def _with_own_labels(self, rows: Rows) -> list[Sample]:
        samples = [rows.sample(row) for row in range(rows.count)]
        if rows.labels is None:
            return samples
        try:
            labels = [plain_label(label) for label in rows.labels.whole()]
        except CalibrantError:
            if self._data.labels is None:
                return samples  # pickled, for instance, and nobody asked for them
            raise
        return [replace(sample, label=label) for sample, label in zip(samples, labels, strict=True)]

    def _with_classes(self, sample: Sample) -> Sample:
        if isinstance(sample.label, str) and not sample.classes:
            return replace(sample, classes=self._own_classes)
        return sample

    @cached_property
    def _own_classes(self) -> tuple[str, ...]:
        if not can_be_read_again(self._data):
            return ()
        parts = self._parts()
        try:
            return class_names(sample.label for rows in parts for sample in self._with_own_labels(rows))
        except CalibrantError:
            if self._data.labels is not None:
                raise
            return ()  # the faulty file is reported if the reading gets that far
