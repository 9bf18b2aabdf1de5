"""Tells whether the rest of a template, which `matching` did not find by its rows, comes from this checkpoint too.

A fine-tuned model may differ from its base in a few matrices or only in its norms, and a file that mixed the two would
be neither. So each tensor must be explained by one of the things that llama.cpp's converter does to values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.llm.gguf.matching import Patterns

_MOST_CHANGED_VALUES = 1 << 20  # of a tensor that is tried with the changes below
# What the converter does to some norms, and to a state-space layer's decay.
_CHANGES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (lambda values: values + 1, lambda values: -np.exp(values))
_MOST_PIECES = 8  # a much larger tensor has any few values by chance
_PRECISION = 2.0**-6  # a few roundings to bfloat16


@dataclass(frozen=True, eq=False)
class Values:
    """A tensor's values, whatever their order."""

    patterns: Patterns
    floats: Callable[[slice], np.ndarray]  # some of its rows, as float32

    @cached_property
    def size(self) -> int:
        return math.prod(self.patterns.shape)

    @cached_property
    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The bit patterns that it has, and how often."""
        counts = np.sum([np.bincount(chunk.ravel(), minlength=1 << 16) for chunk in self.patterns.chunks()], axis=0)
        present = np.flatnonzero(counts)
        return present, counts[present]

    @cached_property
    def digest(self) -> int:
        return hash(np.concatenate(self.histogram).tobytes())

    def is_within(self, other: Values) -> bool:
        """Whether it could be a piece of the other, or all of it."""
        if not self.size <= other.size <= _MOST_PIECES * self.size:
            return False
        (own, own_counts), (others, other_counts) = self.histogram, other.histogram
        places = np.searchsorted(others, own).clip(max=len(others) - 1)
        return bool((others[places] == own).all() and (other_counts[places] >= own_counts).all())

    def is_made_of(self, other: Values) -> bool:
        """Whether it is the other after one of the known changes, or times a constant."""
        if self.size != other.size:
            return False
        if self.size <= _MOST_CHANGED_VALUES:
            with np.errstate(over="ignore"):
                if any(_are_close(self._sorted, np.sort(change(other._sorted))) for change in _CHANGES):
                    return True
        return self.is_matrix and self.patterns.shape == other.patterns.shape and self._is_multiple_of(other)

    @property
    def is_matrix(self) -> bool:
        return min(self.patterns.row_count, self.patterns.shape[-1]) > 1

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self.floats(slice(None)), axis=None)

    def _is_multiple_of(self, other: Values) -> bool:
        own, others = (
            each.floats(slice(_MOST_CHANGED_VALUES // self.patterns.shape[-1] + 1)) for each in (self, other)
        )
        factor = np.vdot(own, others) / (np.vdot(others, others) or 1)
        return abs(factor - 1) > _PRECISION and _are_close(own, factor * others)


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(np.allclose(one, other, rtol=_PRECISION, atol=1e-3 * float(np.abs(one).mean())))


def foreign_tensors(
    template: Mapping[str, Values], matrices: Collection[str], checkpoint: Mapping[str, Values]
) -> list[str]:
    """The template's tensors that hold other weights.

    Args:
        template: Those that were not found by their rows.
        matrices: Which of them can be quantized.
        checkpoint: The tensors that have rows which were not found in the template.
    """
    by_digest: dict[int, list[str]] = {}
    for name, values in checkpoint.items():
        by_digest.setdefault(values.digest, []).append(name)
    digests = {values.digest for values in template.values()}
    others = {name: values for name, values in checkpoint.items() if values.digest not in digests}

    unexplained = []
    used: set[str] = set()
    for name, values in template.items():
        if values.digest not in by_digest:
            sources = [key for key, other in others.items() if values.is_within(other) or values.is_made_of(other)]
            used.update(sources)
            unexplained += [] if sources else [name]
    # Some small tensors come from the config, as rotary frequencies do. They stand in for none of the checkpoint's.
    missing_sizes = {values.size for name, values in others.items() if name not in used}
    return [name for name in unexplained if name in matrices or template[name].size in missing_sizes]
