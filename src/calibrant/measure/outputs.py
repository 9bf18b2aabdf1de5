"""How far each output is from the float model's, whatever the task: summed over batches, and for each sample."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.data import Feed
from calibrant.measure.distributions import DistributionError
from calibrant.measure.metrics import CHUNK, OutputComparison, decibels
from calibrant.network.graph import Network
from calibrant.tasks import Task
from calibrant.tasks.detection import Detection
from calibrant.tasks.generic import SampleError
from calibrant.tasks.language import LanguageModelling
from calibrant.tasks.parts import Layout, find_layout, padding_of, without_padding
from calibrant.tasks.signature import batch_rows, describe_output, is_cache

_ENDLESS = 1e200  # the noise of a NaN or of another shape; finite, so that it can be multiplied by 0
_ROUNDERS = ("Clip", "Round", "Floor", "Ceil", "Mul")  # before a Cast to a small integer, as for an image
_MOST_MATCHED = 4096  # rows of a list whose order may change; matching takes the square of it


@dataclass(frozen=True, eq=False)
class OutputRule:
    """How one output is compared."""

    name: str
    layout: Layout | None  # None for labels, indices and text, which are either equal or not
    holds_scores: bool = False
    predicts_tokens: bool = False
    is_unordered: bool = False  # the same entries in another order are the same answer
    may_change_length: bool = False


def output_rule(network: Network, task: Task, name: str, examples: Sequence[tuple[Any, Feed]]) -> OutputRule:
    """From what the float model gave for a few batches, and their inputs."""
    if is_cache(name) and as_array(examples[0][0]).dtype.kind == "f":
        return OutputRule(name, Layout())
    output = describe_output(network, name, as_array(examples[0][0]))
    is_quantity = output.is_integer and output.example.itemsize <= 2 and output.producer in _ROUNDERS
    layout = None
    if output.is_float or is_quantity:
        layout = find_layout([without_padding(as_array(value), feed) for value, feed in examples])
    is_judged = name in task.outputs
    lists_boxes = is_judged and isinstance(task, Detection) and task.detector.count is None
    predicts_tokens = is_judged and isinstance(task, LanguageModelling)
    is_joined = layout is not None and layout.parts > 1 and not output.holds_scores
    return OutputRule(
        name,
        layout,
        holds_scores=predicts_tokens or (output.may_hold_scores and not lists_boxes and not is_joined),
        predicts_tokens=predicts_tokens,
        is_unordered=output.selected or lists_boxes,
        may_change_length=lists_boxes,
    )


class OutputError:
    """One output's error, summed over batches."""

    def __init__(self, rule: OutputRule) -> None:
        self._rule = rule
        self._parts = rule.layout.parts if rule.layout else 0
        self._sums = np.zeros((3, self._parts))  # of the squares of the float values, the quantized ones and the errors
        self._squared_signals = np.zeros(self._parts)  # the sum, over samples, of the square of each one's signal
        self._values = 0
        self._real = 0
        self._undefined = 0
        self._entries = 0
        self._unequal = 0
        self._mismatched = 0
        self._distribution = DistributionError(rule.predicts_tokens)

    def add(self, reference: Any, actual: Any, feed: Feed, samples: int | None = None) -> SampleError:
        """Gives the sums of each of the batch's samples, in arrays whose first axis goes over them."""
        want = np.atleast_1d(as_array(reference))
        got = np.atleast_1d(as_array(actual))
        rows = batch_rows(feed)
        samples = samples or rows
        is_batched = len(want) == len(got) == rows
        if self._rule.is_unordered and self._rule.layout:
            got = _in_order_of(want, got, is_batched, self._rule.may_change_length)
        if self._rule.layout is None:
            error = self._add_entries(want, got, samples if is_batched else None)
        elif want.shape != got.shape:
            self._mismatched += 1
            error = _of_values(np.zeros((1, self._parts)), np.full((1, self._parts), _ENDLESS))
        else:
            error = self._add_values(self._rule.layout, want, got, feed, samples if is_batched else None)
        error = _spread(error, samples)
        self._squared_signals += np.square(error.signal).sum(axis=0)
        return error

    def result(self) -> OutputComparison:
        result = OutputComparison(self._rule.name, mismatched_batches=self._mismatched)
        if self._entries:
            return replace(result, top1_agreement=1 - self._unequal / self._entries)
        if self._values > self._real and not self._real:
            return replace(result, undefined_share=1.0 if self._undefined else 0.0)
        if not self._real or self._rule.layout is None:
            return result
        by_part = [decibels(signal, noise) for signal, _, noise in self._sums.T]
        return replace(
            self._distribution.added_to(result),
            sqnr_db=min(by_part),
            cosine=_cosine(*self._sums.sum(axis=1)),
            worst_part=self._rule.layout.part_name(int(np.argmin(by_part))),
            telling_samples=self._telling_samples(),
            undefined_share=self._undefined / self._values,
        )

    def _telling_samples(self) -> float | None:
        """Kish's effective sample size, (sum of w)**2 / sum of w**2, with each sample's signal as its w."""
        has_signal = self._squared_signals > 0
        sizes = np.square(self._sums[0, has_signal]) / self._squared_signals[has_signal]
        return float(sizes.min()) if sizes.size else None

    def _add_entries(self, want: np.ndarray, got: np.ndarray, samples: int | None) -> SampleError:
        """`samples` is None if the first axis does not go over them."""
        if samples is None:
            want = want[None]
            got = got[None]
        want = want[:samples]
        got = got[:samples]
        if self._rule.is_unordered and want.ndim == got.ndim:
            counts = np.array([_unordered_counts(*pair, samples is None) for pair in zip(want, got, strict=True)])
        elif want.shape == got.shape:
            counts = np.array([(np.size(a), np.sum(a != b)) for a, b in zip(want, got, strict=True)])
        else:
            self._mismatched += 1
            return SampleError(np.zeros((1, 0)), np.zeros((1, 0)), np.ones((1, 1)), np.ones((1, 1)))
        self._entries += int(counts[:, 0].sum())
        self._unequal += int(counts[:, 1].sum())
        nothing = np.zeros((len(counts), 0))
        return SampleError(nothing, nothing, counts[:, :1], counts[:, 1:])

    def _add_values(
        self, layout: Layout, want: np.ndarray, got: np.ndarray, feed: Feed, samples: int | None
    ) -> SampleError:
        if not want.size:
            return _of_values(np.zeros((1, self._parts)), np.zeros((1, self._parts)))
        if self._rule.holds_scores:
            self._distribution.add(want, got, feed, samples)
        padding = padding_of(want.shape, feed)
        want = want[:samples]
        got = got[:samples]
        layout = layout.fitted(want.shape)

        # As (lines, columns, rest), so that any number of lines can be taken at once.
        axis = layout.axis or max(want.ndim - 1, 1)
        shape = (math.prod(want.shape[:axis]), math.prod(want.shape[axis : axis + 1]), -1)
        if layout.axis is None:
            shape = (shape[0], 1, -1)
        counted = np.broadcast_to(True if padding is None else ~padding[:samples], want.shape)
        arrays = [array.reshape(shape) for array in (want, got, counted)]
        step = max(CHUNK // arrays[0][0].size, 1)
        by_line = [
            self._line_sums(layout, *(array[start : start + step] for array in arrays))
            for start in range(0, shape[0], step)
        ]
        sums = np.concatenate(by_line, axis=1).reshape(3, samples or 1, -1, self._parts).sum(axis=2)
        self._sums += sums.sum(axis=1)
        return _of_values(sums[0], sums[2])

    def _line_sums(self, layout: Layout, want: np.ndarray, got: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The three sums of squares, as (3, lines, parts)."""
        want = want.astype(np.float64)
        got = got.astype(np.float64)
        real = layout.is_real(want) & counted
        self._values += int(np.count_nonzero(counted))
        self._real += int(np.count_nonzero(real))
        with np.errstate(all="ignore"):
            error = got - want
            if not real.all():
                self._undefined += int(np.count_nonzero(np.isnan(want) & counted))
                error = np.where(real, error, _lost_masks(layout, want, got, real) * counted)
            squares = []
            for values in (want, got):
                values -= layout.offsets[:, None]
                values[~real] = 0
            for values in (want, got, error):
                squares.append(np.einsum("ijk,ijk->ij", values, values))
        by_column = np.minimum(np.nan_to_num(squares, nan=_ENDLESS), _ENDLESS)
        return by_column @ np.eye(self._parts)[layout.part_of]


def _lost_masks(layout: Layout, want: np.ndarray, got: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The error at masks: none while one stays far beyond the real values, and else how far it has come back."""
    reach = 2 * np.abs(want[real]).max(initial=0)
    is_mask = ~layout.is_real(want) & ~np.isnan(want)
    return np.where(is_mask, np.maximum(reach - np.sign(want) * np.nan_to_num(got), 0), 0)


def _of_values(signal: np.ndarray, noise: np.ndarray) -> SampleError:
    nothing = np.zeros((len(signal), 0))
    return SampleError(signal, noise, nothing, nothing)


def _spread(error: SampleError, samples: int) -> SampleError:
    """Sums of a whole batch are shared evenly among its samples."""
    if len(error.signal) == samples:
        return error
    arrays = (error.signal, error.noise, error.entries, error.unequal)
    return SampleError(*(np.repeat(array / samples, samples, axis=0) for array in arrays))


def _cosine(signal: float, energy: float, noise: float) -> float:
    if not (signal and energy) or noise >= _ENDLESS:
        return float(noise == 0)
    return float(np.clip((signal + energy - noise) / (2 * math.sqrt(signal) * math.sqrt(energy)), -1, 1))


def _unordered_counts(want: np.ndarray, got: np.ndarray, by_rows: bool) -> tuple[int, int]:
    """The number of entries in the longer of two lists, and how many of them the other lacks."""
    first = _as_bag(want, by_rows)
    second = _as_bag(got, by_rows)
    entries = max(first.total(), second.total())
    return entries, entries - (first & second).total()


def _as_bag(array: np.ndarray, by_rows: bool) -> Counter[Any]:
    """Its rows, or else its entries, of which each list along the last axis is a set of its own."""
    if by_rows and array.ndim > 1:
        return Counter(tuple(row.ravel().tolist()) for row in array)
    return Counter((index[:-1], entry) for index, entry in np.ndenumerate(np.atleast_1d(array)))


def _in_order_of(want: np.ndarray, got: np.ndarray, is_batched: bool, may_change_length: bool) -> np.ndarray:
    """For each entry in the float model's lists, the nearest one in the quantized model's."""
    if want.ndim != got.ndim or (want.shape != got.shape and not may_change_length):
        return got
    is_many = is_batched and want.ndim > 1 and not (may_change_length and want.ndim == 2 and len(want) == 1)
    lists = zip(want, got, strict=True) if is_many else [(want, got)]
    nearest = [_nearest_rows(*pair) for pair in lists]
    return np.stack(nearest) if is_many else nearest[0]


def _nearest_rows(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    if want.shape[1:] != got.shape[1:] or max(len(want), len(got)) > _MOST_MATCHED:
        return got
    if not (want.size and got.size):
        return np.zeros_like(want)
    if want.shape == got.shape and want.ndim == 1:
        # Among many numbers, one is always near. Sorting pairs them off.
        return np.sort(got)[np.argsort(np.argsort(want))]
    first, second = (np.nan_to_num(array.reshape(len(array), -1).astype(np.float64)) for array in (want, got))
    with np.errstate(all="ignore"):
        distances = np.square(second).sum(axis=1) - 2 * first @ second.T
    return got[distances.argmin(axis=1)]


def as_array(output: Any) -> np.ndarray:
    """Sequences and maps are compared as all their values in a row."""
    if not isinstance(output, list | Mapping):
        return np.asarray(output)
    entries = output.values() if isinstance(output, Mapping) else output
    parts = [as_array(entry).ravel() for entry in entries]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)
