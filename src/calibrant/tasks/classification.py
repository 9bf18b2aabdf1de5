"""Classification: one class for each sample. The agreement is that of the top class, and the metric its accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.tasks.labels import class_indices, is_class
from calibrant.tasks.scores import (
    NO_CLASS,
    are_probabilities,
    chosen_classes,
    in_unit_range,
    log_probabilities,
    sigmoid,
)
from calibrant.tasks.signature import Output, Signature, image_input
from calibrant.tasks.statistic import ratio
from calibrant.tasks.task import Agreement, Change, Metric, Outputs, Task

_WELL_KNOWN_COUNTS = (10, 1000, 1001)  # the classes of MNIST and CIFAR-10, and of ImageNet without and with background


@dataclass(frozen=True)
class Choice:
    """One model's class for one sample."""

    index: int
    confidence: float | None  # None if the model gives only the class


@dataclass(frozen=True, eq=False)
class Classification(Task):
    name = "classification"

    count: int | None = None  # of classes; None if the output is the class itself
    class_names: tuple[str, ...] = ()
    gives_probabilities: bool = False

    def compare(
        self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]
    ) -> list[tuple[Choice, Choice]]:
        return list(zip(self._choices(want), self._choices(got), strict=True))[: len(samples)]

    def agreement(self, records: Sequence[tuple[Choice, Choice]]) -> Agreement:
        answered = [before.index != NO_CLASS for before, _ in records]
        kept = [NO_CLASS != before.index == after.index for before, after in records]
        return Agreement("top-1 agreement", ratio(kept, answered), trials=sum(answered))

    def metric(self, records: Sequence[tuple[Choice, Choice]], samples: Sequence[Sample]) -> Metric:
        labels = class_indices(samples, self.count, self.class_names)
        float_classes = np.array([before.index for before, _ in records])
        quantized_classes = np.array([after.index for _, after in records])
        # Some ImageNet models put a background class first. The float model shows whether the labels count it.
        if self.count == 1001 and np.sum(float_classes == labels + 1) > np.sum(float_classes == labels):
            labels = labels + 1
        return Metric(
            "top-1 accuracy",
            ratio(float_classes == labels),
            ratio(quantized_classes == labels),
            trials=len(records),
            chance=1 / self.count if self.count else None,
        )

    def changes(self, records: Sequence[tuple[Choice, Choice]]) -> list[Change]:
        changes = []
        for before, after in records:
            if before.index != after.index:
                loss = 1 + (before.confidence or 0)  # a sure answer that changed is worse than a close call
            else:
                loss = abs((before.confidence or 0) - (after.confidence or 0))
            changes.append(Change(loss, f"{self._describe(before)} -> {self._describe(after)}"))
        return changes

    def _choices(self, outputs: Outputs) -> list[Choice]:
        array = outputs[self.outputs[0]]
        if self.count is None:
            return [Choice(int(index), None) for index in array.ravel()]
        scores = array.reshape(len(array), -1)
        if scores.shape[1] == 1:
            positive = np.nan_to_num(scores if self.gives_probabilities else sigmoid(scores))[:, 0]
            confidences = np.maximum(positive, 1 - positive)
        else:
            confidences = np.exp(log_probabilities(scores, self.gives_probabilities).max(axis=1))
        classes = chosen_classes(scores, axis=1, threshold=0.5 if self.gives_probabilities else 0.0)
        return [Choice(int(index), float(confidence)) for index, confidence in zip(classes, confidences, strict=True)]

    def _describe(self, choice: Choice) -> str:
        if choice.index == NO_CLASS:
            return "NaN"
        is_named = 0 <= choice.index < len(self.class_names)
        name = self.class_names[choice.index] if is_named else f"class {choice.index}"
        return name if choice.confidence is None else f"{name} ({choice.confidence:.0%})"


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
