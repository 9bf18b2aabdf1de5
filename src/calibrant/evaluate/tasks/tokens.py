"""A class for each token or frame, as in tagging, masked language models and CTC. Padding does not count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, ratio
from calibrant.evaluate.tasks.maps import MapAgreement, compare_maps, label_map, map_agreement, map_change
from calibrant.evaluate.tasks.margins import Contenders
from calibrant.evaluate.tasks.scores import NO_CLASS, are_probabilities, chosen_classes
from calibrant.evaluate.tasks.signature import Signature, image_input, real_tokens
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task


@dataclass(frozen=True)
class Tagged:
    """One sample's tokens. The last three are 0 without labels."""

    agreement: MapAgreement
    contenders: Contenders
    labelled: int = 0
    float_correct: int = 0
    quantized_correct: int = 0


@dataclass(frozen=True, eq=False)
class TokenClassification(Task):
    name = "token-classification"

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Tagged]:
        scores = want[self.outputs[0]]
        float_classes = chosen_classes(scores, axis=2)
        quantized_classes = chosen_classes(got[self.outputs[0]], axis=2)
        is_real = real_tokens(feed, scores.shape[:2])
        from_probabilities = are_probabilities(scores[:1, :1])
        records = []
        for row, (sample, real) in enumerate(zip(samples, is_real, strict=False)):
            before = float_classes[row]
            after = quantized_classes[row]
            agreement = compare_maps(before[real], after[real])
            contenders = Contenders.of(scores[row][real], got[self.outputs[0]][row][real], from_probabilities)
            if sample.label is None:
                records.append(Tagged(agreement, contenders))
                continue
            labels = label_map(sample, before.shape, scores.shape[2])
            counted = real & (labels != NO_CLASS)
            correct = [int(np.sum((classes == labels) & counted)) for classes in (before, after)]
            records.append(Tagged(agreement, contenders, int(counted.sum()), *correct))
        return records

    def agreement(self, records: Sequence[Tagged], sampling: Sampling) -> Agreement:
        contenders = [record.contenders for record in records]
        return map_agreement([record.agreement for record in records], "token", sampling, contenders)

    def metric(self, records: Sequence[Tagged], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        labelled = [record.labelled for record in records]
        return Metric(
            "token accuracy",
            ratio([record.float_correct for record in records], labelled),
            ratio([record.quantized_correct for record in records], labelled),
            trials=sum(labelled),
        )

    def changes(self, records: Sequence[Tagged]) -> list[Change]:
        return [map_change(record.agreement, "token") for record in records]


def find(signature: Signature, named: bool) -> TokenClassification | None:
    sequences = [output for output in signature.per_sample if output.is_float and len(output.shape) == 3]
    sequences = [output for output in sequences if output.shape[2] > 1]
    scores = [output for output in sequences if output.holds_scores and output.producer != "Sigmoid"]
    if named:
        scores = (scores or sequences)[:1]
    elif image_input(signature.feed) and len(signature.outputs) > 1:
        return None  # more likely a detector of a form that is not known
    return TokenClassification((scores[0].name,)) if len(scores) == 1 else None
