"""`Signature`: all that a task is recognised from. That is the graph's last steps, the metadata and one batch."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from calibrant.core.network.branches import Branches, find_branches
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import RECURRENT, RESHAPING, SELECTORS, WEIGHTED
from calibrant.data import Feed, Sample
from calibrant.data.spec import batch_rows
from calibrant.evaluate.tasks.pooling import Pooling

SOFTMAX = ("Softmax", "LogSoftmax")
LINEAR = ("Add", "Gemm", "MatMul")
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
    position: int = 0  # among the outputs of its producer
    find_branches: Callable[[], Branches] = dict

    @cached_property
    def branches(self) -> Branches:
        return self.find_branches()

    @property
    def is_float(self) -> bool:
        return self.example.dtype.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.example.dtype.kind in "iu"

    @property
    def shape(self) -> tuple[int, ...]:
        """The example's shape, without the trailing axes of size 1 that a convolutional head leaves."""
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
    operators: frozenset[str] = frozenset()  # the kinds that the model has
    kind: str = ""  # the task that its exporter noted
    pooling: Pooling = field(default_factory=Pooling)
    has_queries: bool = False  # its samples are the two texts of pairs

    @property
    def per_sample(self) -> list[Output]:
        """The outputs whose first axis goes over the samples."""
        return [output for output in self.outputs if output.example.shape[:1] == (batch_rows(self.feed),)]


def signature_of(
    network: Network,
    metadata: Mapping[str, str],
    outputs: Mapping[str, Any],
    feed: Feed,
    samples: Sequence[Sample],
    inner: Mapping[str, np.ndarray],
) -> Signature:
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray) and not is_cache(name)}
    return Signature(
        outputs=[describe_output(network, name, array, inner) for name, array in arrays.items()],
        feed=feed,
        class_names=_class_names(metadata),
        label=samples[0].label if samples else None,
        operators=frozenset(op.kind for op in network.ops),
        kind=metadata.get("task", ""),
        pooling=Pooling.from_metadata(metadata),
        has_queries=any(sample.side for sample in samples),
    )


def describe_output(network: Network, name: str, example: np.ndarray, inner: Mapping[str, np.ndarray]) -> Output:
    """`inner` has the tensors of the run that gave the example, as far as they were fetched."""
    tensor = name
    producer = network.producer.get(tensor)
    while producer is not None and producer.kind in (*RESHAPING, "Cast"):
        tensor = producer.input(0)
        producer = network.producer.get(tensor)
    return Output(
        name,
        example,
        producer.kind if producer else "",
        selected=bool(selectors_of(network, name)),
        position=producer.outputs.index(tensor) if producer else 0,
        find_branches=partial(find_branches, network, name, inner),
    )


def is_cache(name: str) -> bool:
    """Whether an output only carries a decoder's keys and values to its next call."""
    return _CACHE.search(name) is not None


def real_tokens(feed: Feed, shape: tuple[int, ...]) -> np.ndarray:
    """True for each token that is no padding. `shape` is (batch, tokens)."""
    mask = feed.get("attention_mask")
    if mask is None or mask.shape != shape:
        return np.ones(shape, bool)
    return mask != 0


@dataclass(frozen=True)
class ImageSides:
    height: int
    width: int
    channels_last: bool


def image_input(feed: Feed) -> ImageSides | None:
    """The size of the images in a batch, if it has any."""
    for array in feed.values():
        if array.ndim == 4 and array.shape[1] in _IMAGE_CHANNELS:
            return ImageSides(array.shape[2], array.shape[3], channels_last=False)
        if array.ndim == 4 and array.shape[3] in _IMAGE_CHANNELS:
            return ImageSides(array.shape[1], array.shape[2], channels_last=True)
    return None


def selectors_of(network: Network, output: str, through_layers: bool = False) -> list[Op]:
    """The last operators on the ways to an output that pick entries by value. By default, only after the last layer."""
    selectors = []
    waiting = [output]
    seen = {output}
    while waiting:
        producer = network.producer.get(waiting.pop())
        if producer is None or (producer.kind in (*WEIGHTED, *RECURRENT) and not through_layers):
            continue
        if producer.kind in SELECTORS:
            selectors.append(producer)
            continue
        unseen = [name for name in dict.fromkeys(producer.inputs) if name not in seen]
        seen.update(unseen)
        waiting += unseen
    return selectors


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
