"""How far one output is from its reference, summed over batches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.data import Feed

BEST_SQNR = 200.0  # dB; stands for no error, since JSON has no infinity
_MASK = 1e30
_CHUNK = 1 << 21


@dataclass(frozen=True)
class OutputComparison:
    """Figures that do not apply to an output are None. For integers and text, `top1_agreement` is the equal share."""

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    float_perplexity: float | None = None
    quantized_perplexity: float | None = None
    mismatched_batches: int = 0  # their shapes differ, so they count in no figure


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return BEST_SQNR
    return (
        max(-BEST_SQNR, min(10 * math.log10(signal / noise), BEST_SQNR)) if signal and noise < math.inf else -BEST_SQNR
    )


class Error:
    """Signal and noise. Masks in the reference are skipped; a new NaN or infinity is endless noise."""

    def __init__(self) -> None:
        self.signal = self.noise = self.energy = 0.0

    def add(self, reference: np.ndarray, actual: np.ndarray, mask: float = _MASK) -> None:
        reference, actual = reference.reshape(-1), actual.reshape(-1)
        for start in range(0, reference.size, _CHUNK):
            want, got = (array[start : start + _CHUNK].astype(np.float64) for array in (reference, actual))
            if not (real := np.abs(want) < mask).all():
                want, got = want[real], got[real]
            with np.errstate(all="ignore"):
                self.signal += float(want @ want)
                self.energy += float(got @ got)
                got -= want
                noise = float(got @ got)
            self.noise += math.inf if math.isnan(noise) else noise

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float:
        if not (self.signal and self.energy and math.isfinite(self.noise)):
            return float(self.noise == 0)
        return min((self.signal + self.energy - self.noise) / (2 * math.sqrt(self.signal * self.energy)), 1.0)


class OutputError:
    def __init__(self, name: str, logits: bool) -> None:
        self._name, self._logits = name, logits
        self._error: Error | None = None
        self._rows = self._agreeing = self._mismatched = self._tokens = 0
        self._divergence: float | None = None
        self._surprise = np.zeros(3)  # at the next token for both models, and at the present one for the reference

    def add(self, reference: Any, actual: Any, feed: Feed) -> None:
        reference, actual = _as_array(reference), _as_array(actual)
        if reference.shape != actual.shape:
            self._mismatched += 1
        elif reference.dtype.kind != "f":
            self._rows += reference.size
            self._agreeing += int(np.sum(reference == actual))
        else:
            self._error = self._error or Error()
            self._error.add(reference, actual)
            scores = reference.reshape(reference.shape[:2]) if set(reference.shape[2:]) == {1} else reference
            if self._logits and scores.size and 1 <= scores.ndim <= 3 and scores.shape[-1] > 1:
                self._add_scores(scores, actual.reshape(scores.shape), feed)

    def result(self) -> OutputComparison:
        error = self._error
        # A masked language model has logits of the same shape, but for the present token.
        causal = self._tokens and self._surprise[0] < self._surprise[2] + self._tokens
        perplexities = np.exp(np.minimum(self._surprise[:2] / self._tokens, 700)).tolist() if causal else (None, None)
        return OutputComparison(
            self._name,
            error.sqnr_db if error else None,
            error.cosine if error else None,
            self._agreeing / self._rows if self._rows else None,
            max(self._divergence / self._rows, 0.0) if self._divergence is not None and self._rows else None,
            perplexities[0],
            perplexities[1],
            self._mismatched,
        )

    def _add_scores(self, reference: np.ndarray, actual: np.ndarray, feed: Feed) -> None:
        rows, classes = reference.shape[:-1], reference.shape[-1]
        ids, mask = feed.get("input_ids"), feed.get("attention_mask")
        real = (mask != 0) if mask is not None and mask.shape == rows else np.ones(rows, bool)
        is_text = ids is not None and len(rows) == 2 and ids.shape == rows and 0 <= ids.min() <= ids.max() < classes
        scored, tokens = np.zeros(rows, bool), np.zeros((2, real.size), np.int64)
        if is_text and ids is not None:
            scored[:, :-1] = real[:, :-1] & real[:, 1:]
            tokens[:] = np.roll(ids, -1, axis=1).ravel(), ids.ravel()
        reference, actual = reference.reshape(-1, classes), actual.reshape(-1, classes)
        probabilities = bool(
            reference.min() >= 0 and np.allclose(reference.sum(axis=1, dtype=np.float64), 1, atol=1e-2)
        )
        numbers = np.flatnonzero(real)
        for part in np.array_split(numbers, numbers.size * classes // _CHUNK + 1):
            want, got = (_log_probabilities(array[part], probabilities) for array in (reference, actual))
            self._rows += len(part)
            self._agreeing += int(np.sum(want.argmax(axis=1) == got.argmax(axis=1)))
            self._divergence = (self._divergence or 0.0) + float(np.sum(np.exp(want) * (want - got), dtype=np.float64))
            at = np.flatnonzero(scored.ravel()[part])
            following, present = tokens[:, part[at]]
            self._tokens += len(at)
            self._surprise -= [want[at, following].sum(), got[at, following].sum(), want[at, present].sum()]


def _log_probabilities(scores: np.ndarray, probabilities: bool) -> np.ndarray:
    values = np.clip(np.nan_to_num(scores.astype(np.float32), copy=False), -_MASK, _MASK)
    values = np.log(np.maximum(values, 1e-12)) if probabilities else values
    values -= values.max(axis=1, keepdims=True, initial=-np.inf)
    values -= np.log(np.exp(values).sum(axis=1, keepdims=True))
    return values


def _as_array(output: Any) -> np.ndarray:
    """Sequences and maps are compared as all their values in a row."""
    if isinstance(output, list | Mapping):
        parts = [_as_array(part).ravel() for part in (output.values() if isinstance(output, Mapping) else output)]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)
    return np.asarray(output)
