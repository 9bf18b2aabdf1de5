"""`Signature`: all that a task is recognised from. That is the graph's last steps, the metadata and one batch."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.network.graph import Network
from calibrant.network.operators import RECURRENT, RESHAPING, WEIGHTED

SOFTMAX = ("Softmax", "LogSoftmax")
LINEAR = ("Add", "Gemm", "MatMul")
_SELECTORS = ("TopK", "NonMaxSuppression", "NonZero", "Unique")
_CACHE = re.compile(r"^(present|past|new_past)|key_values|cache", re.IGNORECASE)
_SCORES = re.compile("logit|score|prob|class|softmax", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|pool|feature|state|present|action|box|mask|coord|landmark", re.IGNORECASE)
_IMAGE_CHANNELS = (1, 3, 4)
_LONGEST_NAME_LIST = 1 << 22  # characters


@dataclass(frozen=True, eq=False)
class Output:
    """One of the model's outputs, and what it held for one batch."""

    name: str
    example: np.ndarray
    producer: str  # the kind of operator that computes it, past any that only reshape or cast
    selected: bool  # its entries were picked or sorted by value, so a small error can change their order

    @property
    def is_float(self) -> bool:
        return self.example.dtype.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.example.dtype.kind in "iu"

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the example, without the trailing axes of size 1 that a convolutional head leaves."""
        shape = self.example.shape
        return shape[:2] if set(shape[2:]) == {1} else shape

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    @property
    def holds_scores(self) -> bool:
        """Whether its name or its producer says that it holds logits or probabilities."""
        if not self.is_float or self.selected:
            return False
        if self.is_named("logit"):
            return True
        if _FEATURES.search(self.name):
            return False
        return _SCORES.search(self.name) is not None or self.producer in SOFTMAX

    @property
    def may_hold_scores(self) -> bool:
        """As `holds_scores`, but it is enough that a linear layer gives a vector for each sample."""
        is_plain = self.is_float and not self.selected and not _FEATURES.search(self.name)
        is_linear_head = self.example.ndim == 2 and self.producer in LINEAR
        return self.holds_scores or (is_plain and (is_linear_head or self.is_named("pred")))


@dataclass(frozen=True, eq=False)
class Signature:
    outputs: Sequence[Output]  # those that are arrays, without a decoder's caches
    feed: Feed
    class_names: tuple[str, ...]  # from the metadata; empty if it has none
    label: Any  # that of the first sample, or None

    @property
    def per_sample(self) -> list[Output]:
        """The outputs whose first axis goes over the samples."""
        return [output for output in self.outputs if output.example.shape[:1] == (batch_rows(self.feed),)]


def signature_of(
    network: Network, metadata: Mapping[str, str], outputs: Mapping[str, Any], feed: Feed, samples: Sequence[Sample]
) -> Signature:
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray) and not is_cache(name)}
    return Signature(
        outputs=[describe_output(network, name, array) for name, array in arrays.items()],
        feed=feed,
        class_names=_class_names(metadata),
        label=samples[0].label if samples else None,
    )


def describe_output(network: Network, name: str, example: np.ndarray) -> Output:
    producer = network.producer.get(name)
    while producer is not None and (producer.kind in RESHAPING or producer.kind == "Cast"):
        producer = network.producer.get(producer.input(0))
    return Output(name, example, producer.kind if producer else "", _is_selected(network, name))


def is_cache(name: str) -> bool:
    """Whether an output only carries a decoder's keys and values to its next call."""
    return _CACHE.search(name) is not None


def batch_rows(feed: Feed) -> int:
    """The length of a batch's first axis, with any rows that only fill it up."""
    return next((len(array) for array in feed.values() if array.ndim), 1)


def real_tokens(feed: Feed, shape: tuple[int, ...]) -> np.ndarray:
    """True for each token that is no padding. `shape` is (batch, tokens)."""
    mask = feed.get("attention_mask")
    if mask is None or mask.shape != shape:
        return np.ones(shape, bool)
    return mask != 0


@dataclass(frozen=True)
class ImageInput:
    height: int
    width: int
    channels_last: bool


def image_input(feed: Feed) -> ImageInput | None:
    """The size of the images in a batch, if it has any."""
    for array in feed.values():
        if array.ndim == 4 and array.shape[1] in _IMAGE_CHANNELS:
            return ImageInput(array.shape[2], array.shape[3], channels_last=False)
        if array.ndim == 4 and array.shape[3] in _IMAGE_CHANNELS:
            return ImageInput(array.shape[1], array.shape[2], channels_last=True)
    return None


def _is_selected(network: Network, output: str) -> bool:
    """Whether an operator that picks entries by value comes after the last layer on a way to this output."""
    waiting = [output]
    seen = {output}
    while waiting:
        producer = network.producer.get(waiting.pop())
        if producer is None or producer.kind in (*WEIGHTED, *RECURRENT):
            continue
        if producer.kind in _SELECTORS:
            return True
        unseen = set(producer.inputs) - seen
        seen |= unseen
        waiting += unseen
    return False


def _class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Ultralytics notes them as a Python literal under "names", and Hugging Face as JSON under "id2label"."""
    text = metadata.get("names") or metadata.get("id2label") or ""
    try:
        names = ast.literal_eval(text[:_LONGEST_NAME_LIST])
        if isinstance(names, dict):
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index[index] for index in range(len(by_index))]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        return ()  # another tool uses the key for something else
    return tuple(map(str, names)) if isinstance(names, list) else ()
