"""Classification: one class for each sample. The agreement is that of the top class, and the metric its accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, ratio
from calibrant.evaluate.tasks.labels import class_indices, is_class
from calibrant.evaluate.tasks.margins import Contenders, expected_drop, expected_flips
from calibrant.evaluate.tasks.scores import (
    NO_CLASS,
    are_probabilities,
    chosen_classes,
    in_unit_range,
    log_probabilities,
    sigmoid,
)
from calibrant.evaluate.tasks.signature import Output, Signature, image_input
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_WELL_KNOWN_COUNTS = (10, 1000, 1001)  # the classes of MNIST and CIFAR-10, and of ImageNet without and with background


@dataclass(frozen=True)
class ChosenClass:
    """One model's class for one sample."""

    index: int
    confidence: float | None  # None if the model gives only the class


@dataclass(frozen=True, eq=False)
class Classified:
    """One sample's class by the float model, and by the quantized one."""

    before: ChosenClass
    after: ChosenClass
    contenders: Contenders | None = None  # None if the model gives only the class


@dataclass(frozen=True, eq=False)
class Classification(Task):
    name = "classification"

    count: int | None = None  # of classes; None if the output is the class itself
    class_names: tuple[str, ...] = ()
    gives_probabilities: bool = False

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Classified]:
        pairs = list(zip(self._choices(want), self._choices(got), strict=True))[: len(samples)]
        if self.count is None:
            return [Classified(before, after) for before, after in pairs]
        contenders = Contenders.of(self._scores(want), self._scores(got), self.gives_probabilities)
        return [Classified(before, after, contenders.row(row)) for row, (before, after) in enumerate(pairs)]

    def agreement(self, records: Sequence[Classified], sampling: Sampling) -> Agreement:
        answered = [int(record.before.index != NO_CLASS) for record in records]
        kept = [NO_CLASS != record.before.index == record.after.index for record in records]
        contenders = _contenders(records)
        expected = expected_flips(contenders, answered, sampling) if contenders else None
        is_telling = len({record.before.index for record in records}) > 1
        return Agreement("top-1 agreement", sampling.share(kept, answered, expected), is_telling=is_telling)

    def metric(self, records: Sequence[Classified], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        labels = class_indices(samples, self.count, self.class_names)
        float_classes = np.array([record.before.index for record in records])
        quantized_classes = np.array([record.after.index for record in records])
        # Some ImageNet models put a background class first. The float model shows whether the labels count it.
        if self.count == 1001 and np.sum(float_classes == labels + 1) > np.sum(float_classes == labels):
            labels = labels + 1
        contenders = _contenders(records)
        return Metric(
            "top-1 accuracy",
            ratio(float_classes == labels),
            ratio(quantized_classes == labels),
            trials=len(records),
            chance=1 / self.count if self.count else None,
            expected_drop=expected_drop(contenders, labels.tolist(), sampling) if contenders else None,
        )

    def check_labels(self, samples: Sequence[Sample]) -> None:
        if all(sample.classes or not isinstance(sample.label, str) for sample in samples):  # else more names may come
            class_indices(samples, self.count, self.class_names)

    def changes(self, records: Sequence[Classified]) -> list[Change]:
        changes = []
        for record in records:
            before = record.before
            after = record.after
            if before.index != after.index:
                loss = 1 + (before.confidence or 0)  # a sure answer that changed is worse than a close call
            else:
                loss = abs((before.confidence or 0) - (after.confidence or 0))
            changes.append(Change(loss, f"{self._describe(before)} -> {self._describe(after)}"))
        return changes

    def _scores(self, outputs: Outputs) -> np.ndarray:
        """As (samples, classes). A single score is that of class 1."""
        array = outputs[self.outputs[0]]
        scores = array.reshape(len(array), -1)
        if scores.shape[1] > 1:
            return scores
        return np.hstack([1 - scores if self.gives_probabilities else np.zeros_like(scores), scores])

    def _choices(self, outputs: Outputs) -> list[ChosenClass]:
        array = outputs[self.outputs[0]]
        if self.count is None:
            return [ChosenClass(int(index), None) for index in array.ravel()]
        scores = array.reshape(len(array), -1)
        if scores.shape[1] == 1:
            positive = np.nan_to_num(scores if self.gives_probabilities else sigmoid(scores))[:, 0]
            confidences = np.maximum(positive, 1 - positive)
        else:
            confidences = np.exp(log_probabilities(scores, self.gives_probabilities).max(axis=1))
        classes = chosen_classes(scores, axis=1, threshold=0.5 if self.gives_probabilities else 0.0)
        return [
            ChosenClass(int(index), float(confidence)) for index, confidence in zip(classes, confidences, strict=True)
        ]

    def _describe(self, choice: ChosenClass) -> str:
        if choice.index == NO_CLASS:
            return "NaN"
        is_named = 0 <= choice.index < len(self.class_names)
        name = self.class_names[choice.index] if is_named else f"class {choice.index}"
        return name if choice.confidence is None else f"{name} ({choice.confidence:.0%})"


def _contenders(records: Sequence[Classified]) -> list[Contenders]:
    return [record.contenders for record in records if record.contenders]


def find(signature: Signature, named: bool) -> Classification | None:
    vectors = [output for output in signature.per_sample if output.is_float and len(output.shape) <= 2]
    scores = [output for output in vectors if _holds_classes(output, signature)]
    if named:
        scores = scores or [output for output in vectors if output.holds_scores] or vectors
    if scores and (named or _choose_alike(scores)):
        return _from_scores(scores[0], signature)
    for output in signature.per_sample:
        is_one_each = output.is_integer and output.example[0].size == 1
        if is_one_each and (named or (output.producer == "ArgMax" and not scores)):
            return Classification((output.name,), None, signature.class_names)
    return None


def _holds_classes(output: Output, signature: Signature) -> bool:
    width = output.example[0].size
    has_class_label = signature.label is not None and is_class(signature.label)
    if width == 1:
        is_probability = output.producer == "Sigmoid" and (has_class_label or output.holds_scores)
        return is_probability or (output.is_named("logit") and has_class_label)
    if output.producer == "Sigmoid":
        return False  # any number of the classes may hold at once
    if output.holds_scores:
        return True
    if not output.may_hold_scores or len(signature.outputs) > 1:
        return False
    is_well_known = width in _WELL_KNOWN_COUNTS and image_input(signature.feed) is not None
    return has_class_label or is_well_known or width == len(signature.class_names)


def _choose_alike(outputs: Sequence[Output]) -> bool:
    """True for logits beside their softmax, and false for several heads, of which none is the whole answer."""
    first = outputs[0]
    return all(
        other.shape == first.shape and np.array_equal(other.example.argmax(-1), first.example.argmax(-1))
        for other in outputs[1:]
    )


def _from_scores(output: Output, signature: Signature) -> Classification:
    scores = output.example.reshape(len(output.example), -1)
    if scores.shape[1] == 1:
        gives_probabilities = output.producer == "Sigmoid" or (output.is_named("prob") and in_unit_range(scores))
    else:
        gives_probabilities = are_probabilities(scores)
    count = max(scores.shape[1], 2)
    names = signature.class_names if len(signature.class_names) == count else ()
    return Classification((output.name,), count, names, gives_probabilities)
