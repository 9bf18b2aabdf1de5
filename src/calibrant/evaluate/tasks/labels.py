"""Maps the labels that the user gave onto a model's classes, or says why that cannot be done."""

from __future__ import annotations

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from calibrant.data import Sample
from calibrant.errors import CalibrantError, some_names

# What transformers and Ultralytics call the classes of a model that nobody has named.
_PLACEHOLDER = re.compile(r"(label|class)?_?\d+", re.IGNORECASE)


class LabelMismatch(CalibrantError):
    """The labels cannot be those of this model's task. The message says why, to follow "The labels do not fit: "."""


def wrong_kind(sample: Sample, needed: str) -> LabelMismatch:
    label = sample.label
    found = f"an array of shape {label.shape}" if isinstance(label, np.ndarray) else f"a {type(label).__name__}"
    return LabelMismatch(f"the task needs {needed}, and the label of {sample.name} is {found}")


def numbers(sample: Sample, count: int) -> np.ndarray:
    """A label that must be this many finite numbers."""
    needed = "a number" if count == 1 else f"{count} numbers"
    try:
        values = np.asarray(sample.label, np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise wrong_kind(sample, needed) from error
    if values.size != count or not np.isfinite(values).all():
        raise wrong_kind(sample, needed)
    return values


def is_class(label: Any) -> bool:
    """Whether a label is one name or one whole number, by its type."""
    return isinstance(label, str) or (np.size(label) == 1 and np.asarray(label).dtype.kind in "iubU")


def class_of(sample: Sample) -> int | str:
    """A sample's class, as a number or a name. A one-hot vector stands for its index."""
    label = sample.label
    if isinstance(label, np.ndarray) and label.size == 1:
        label = label.item()
    if isinstance(label, np.ndarray) and label.ndim == 1 and np.count_nonzero(label) == 1 and label.max() == 1:
        return int(label.argmax())
    if isinstance(label, str):
        return label
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    raise wrong_kind(sample, "one class for each sample")


def class_indices(samples: Sequence[Sample], count: int | None, names: Sequence[str]) -> np.ndarray:
    """Each sample's class, as an index into the model's `count` classes, which its metadata may give `names`."""
    classes = [class_of(sample) for sample in samples]
    texts = {label for label in classes if isinstance(label, str)}
    if texts:
        all_texts = texts.union(*{sample.classes for sample in samples})
        index_of = _indices_of_names(sorted(all_texts), count, names)
        classes = [index_of[label] if isinstance(label, str) else label for label in classes]
    for sample, index in zip(samples, classes, strict=True):
        if int(index) < 0 or (count is not None and int(index) >= count):
            raise LabelMismatch(f"{sample.name} has the class {index}, and the model has {count}, counted from 0")
    return np.array(classes)


def indices_by_name(texts: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The class number of each text that names a class. "tench, Tinca tinca" answers to both its names."""
    known: dict[str, int] = {}
    for index, name in enumerate(names):
        for synonym in name.split(","):
            known.setdefault(_plain(synonym), index)
    known |= {_plain(name): index for index, name in enumerate(names)}
    return {text: known[_plain(text)] for text in texts if _plain(text) in known}


def _indices_of_names(texts: Sequence[str], count: int | None, names: Sequence[str]) -> dict[str, int]:
    by_name = indices_by_name(texts, names)
    if len(by_name) == len(texts):
        return by_name
    if all(text.isdecimal() for text in texts):
        return {text: int(text) for text in texts}
    if by_name or not all(map(_PLACEHOLDER.fullmatch, names)):
        unknown = next(text for text in texts if text not in by_name)
        raise LabelMismatch(
            f"the model names its classes ({some_names(names, 5)}), and {unknown[:60]!r} is none of them. "
            "Give its names, or class numbers"
        )
    # Training tools number class folders in sorted order. That can only be repeated with all of them at hand.
    if count is None or len(texts) == count or (len(texts), count) == (1000, 1001):
        return {text: index for index, text in enumerate(texts)}
    raise LabelMismatch(
        f"they name {len(texts)} classes and the model has {count}, so it is not known which is which. "
        "Give class numbers"
    )


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", " ")
