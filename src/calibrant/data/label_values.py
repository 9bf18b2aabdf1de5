"""What labels are called, and how they are turned from cells and arrays into plain values."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError, some_names, warn

_USUAL_KEYS = ("label", "labels", "target", "targets", "y")
_INTEGER = re.compile(r"[+-]?\d{1,18}")
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_NO_NUMBER = re.compile(r"[+-]?(nan|inf|infinity)|n/?a|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)  # also "#DIV/0!"
_NEARLY_A_NUMBER = re.compile(r"[\d\s.,+-]+")
# If this many labels are numbers, all are taken to be. More would delay the first batch of a long file.
_LABELS_INSPECTED = 10_000


class AmbiguousLabels(CalibrantError):
    """Labels that can be read in two ways. They are refused even where the user did not ask for them."""


def find_key(keys: Iterable[Any], wanted: Iterable[str]) -> Any:
    """The key that is the earliest of `wanted`, whatever its letter case and surrounding spaces, or None."""
    by_plain_name: dict[str, Any] = {}
    for key in keys:
        by_plain_name.setdefault(str(key).strip().lower(), key)
    for name in wanted:
        if name.strip().lower() in by_plain_name:
            return by_plain_name[name.strip().lower()]
    return None


def label_key(keys: Sequence[Any], column: str | None, origin: str) -> Any:
    """The key that `column` names. Without `column`, one that is named as labels usually are, or None."""
    if column is None:
        return find_key(keys, _USUAL_KEYS)
    key = find_key(keys, [column])
    if key is None:
        raise CalibrantError(
            f"--labels {column!r} is neither a file, the data's folder, nor a column or key of {origin}, "
            f"which has {some_names(keys)}. Check the name."
        )
    return key


def plain_label(value: Any) -> Any:
    """A Python number or text for a single value, and an array of its own for several."""
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            return value  # ragged, so it stays as given
    if isinstance(value, np.ndarray) and value.ndim > 0:
        return value.copy()
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value


def class_names(labels: Iterable[Any]) -> tuple[str, ...]:
    """The labels that are text, sorted and each once."""
    return tuple(sorted({label for label in labels if isinstance(label, str)}))


def class_names_in_cells(cells: Iterable[Any]) -> tuple[str, ...]:
    """The class names in a file's column of labels. There are none if it holds numbers, even written as text."""
    unread = iter(cells)
    first = list(islice(unread, _LABELS_INSPECTED))
    texts = [cell for cell in first if isinstance(label_in_cell(cell, ()), str)]
    if not texts:
        _refuse_grouped_digits(first)
        return ()
    if sum(1 for cell in first if _NEARLY_A_NUMBER.fullmatch(str(cell))) > len(first) / 2:
        warn(
            f"Most labels look like numbers, but {texts[0]!r} is no plain one, so they are taken as names of classes. "
            "If they are numbers, write all of them as in 1200 or 0.5."
        )
    return class_names(cell.strip() or None for cell in chain(first, unread) if isinstance(cell, str))


def _refuse_grouped_digits(cells: Sequence[Any]) -> None:
    """Much of the world writes 1200 as 1.200. One other label such as 0.125 or 1.5 shows that the point is decimal."""
    dotted = [cell.strip() for cell in cells if isinstance(cell, str) and "." in cell]
    if dotted and all(map(_GROUPED_DIGITS.fullmatch, dotted)):
        raise AmbiguousLabels(
            f"The point in the label {dotted[0]!r} may be decimal, or may separate thousands. Write the labels as in "
            f"{dotted[0].replace('.', '')}, or with another number of decimals as in {dotted[0]}0."
        )


def label_in_cell(cell: Any, classes: Sequence[str]) -> Any:
    """The label in one cell of a column with these class names. An empty cell holds none, nor does "n/a"."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    if not isinstance(cell, str):
        return plain_label(cell)
    text = cell.strip()
    if not text:
        return None
    if classes:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return None if _NO_NUMBER.fullmatch(text) else text
