"""`PartSums`: the signal and the error in each part of a float output, and what they show of that part."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.evaluate.division import Division
from calibrant.evaluate.intervals import Estimate, Sampling
from calibrant.evaluate.metrics import CHUNK, ENDLESS
from calibrant.evaluate.tasks.parts import PartLayout

_NO_SIGNAL = 1e-60
_MOST_PLACES = 1 << 22  # values of a sample whose means over the samples are kept one by one
_CONSTANT = 1e-9  # of the signal; less variation than this is the rounding of the sums
_FIRES = 0.05  # a probability below this is no answer yet

_RUINED = 0.1  # noise over signal in one sample: 10 dB
_FEWEST_TO_RUIN = 8  # values in a sample's part; fewer can all be near 0 by chance

# Rounding spreads its error over the columns. One is lost if its error is all of these, in more than a few samples.
_LOST_OF_ITS_SIGNAL = 0.25
_LOST_OF_THE_OTHERS_ERROR = 25.0
_LOST_OF_THE_MEAN_SIGNAL = 0.01
_FEWEST_TO_LOSE = 4.0


@dataclass(frozen=True)
class Part:
    """What the samples show of one part of an output.

    Attributes:
        name: Such as "columns 4 to 84"; empty if it is the whole output.
        error: Its noise over its signal.
        judged_error: The same, with a bound for which a sample that was not seen is at worst ruined. No hundred samples
            rule out a rare bad one, and how far below 10 dB it lies is then of no account.
        is_decoded: The task reads it.
        is_probability: The float model's values all lie from 0 to 1.
        is_idle: It is a probability that stayed near 0 in both models.
        varying_share: How much of its signal differs between samples; None if that is not known.
        telling_samples: About how many samples hold its signal.
        ruined: The share of samples in which it is below 10 dB; None if there is no such sample.
        lost_column: One whose signal is lost, although the part as a whole may be close.
    """

    name: str
    error: Estimate
    judged_error: Estimate
    is_decoded: bool
    is_probability: bool
    is_idle: bool
    varying_share: float | None
    telling_samples: float | None
    ruined: Estimate | None
    lost_column: int | None


class PartSums:
    """Sums squares for each sample and part, and over all samples for each column of each group of rows."""

    def __init__(self, division: Division) -> None:
        self._division = division
        cells = (division.row_groups, len(division.layout.part_of))
        self._signal = np.zeros(cells)
        self._noise = np.zeros(cells)
        self._squared_noise = np.zeros(cells)  # the sum, over samples, of the square of each one's noise
        self._counts = np.zeros(cells)
        self._totals = np.zeros(cells)
        self._ranges = np.zeros((3, *cells))  # the highest float value, minus the lowest, and the highest quantized one
        self._places: _Places | None = None
        self._has_fixed_places = True
        self.energy = 0.0  # of the quantized model's values
        self.values = 0
        self.real = 0  # those that are neither masks nor NaN
        self.undefined = 0

    def add(
        self, want: np.ndarray, got: np.ndarray, weights: np.ndarray | None, is_batched: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the signal and the noise as (samples, parts). Without `is_batched`, all is one sample.

        `weights` broadcast to the values, and are 0 for those that do not count.
        """
        division = self._division
        layout = division.layout.fitted(want.shape)
        groups = division.group_of_rows(want.shape) if layout is division.layout else np.zeros(want.shape, int)
        groups = (groups[0] if is_batched else groups).ravel()
        weights = np.broadcast_to(np.float32(1) if weights is None else weights, want.shape)
        tables = [_as_table(array, layout.axis, is_batched) for array in (want, got, weights)]
        samples, rows, columns = tables[0].shape
        self._note_places(rows, columns, groups)

        sums = np.zeros((2, samples, division.row_groups, columns))
        step = max(CHUNK // (samples * columns), 1)
        for start in range(0, rows, step):
            chosen = slice(start, start + step)
            sums += self._add_rows(layout, chosen, groups[chosen], *(table[:, chosen] for table in tables))
        signal, noise = np.minimum(np.nan_to_num(sums, nan=ENDLESS), ENDLESS)
        self._signal[:, :columns] += signal.sum(axis=0)
        self._noise[:, :columns] += noise.sum(axis=0)
        self._squared_noise[:, :columns] += np.square(np.minimum(noise, 1e100)).sum(axis=0)
        return self._by_part(signal, layout), self._by_part(noise, layout)

    def parts(self, signal: np.ndarray, noise: np.ndarray, sampling: Sampling) -> list[Part]:
        """From what `add` gave for all samples. Parts that hold nothing in either model are left out."""
        division = self._division
        measured = np.flatnonzero(signal.any(axis=0) | noise.any(axis=0))
        variation = self._variation(sampling.distinct)
        found = []
        for part in measured.tolist():
            cells = (part // division.layout.parts, division.columns_of(part))
            highest, minus_lowest, highest_got = self._ranges[:, cells[0], cells[1]].max(axis=1)
            is_probability = bool(highest <= 1.001 and minus_lowest <= 0.001)
            total = float(signal[:, part].sum())
            varying_share = float(variation[cells].sum()) / total if total else 0.0
            can_be_ruined = not is_probability and self._counts[cells].sum() >= _FEWEST_TO_RUIN * len(sampling)
            sums = (noise[:, part], np.maximum(signal[:, part], _NO_SIGNAL))
            found.append(
                Part(
                    division.part_name(part),
                    sampling.loss(*sums, rivals=len(measured)),
                    sampling.loss(*sums, rivals=len(measured), worst_unseen=_RUINED),
                    division.is_decoded(part),
                    is_probability,
                    is_idle=is_probability and total > 0 and max(highest, highest_got) < _FIRES,
                    varying_share=min(varying_share, 1.0) if varying_share > _CONSTANT else None,
                    telling_samples=_effective_count(signal[:, part]),
                    ruined=_ruined(signal[:, part], noise[:, part], sampling) if can_be_ruined else None,
                    lost_column=self._lost_column(*cells),
                )
            )
        return found

    def _add_rows(
        self,
        layout: PartLayout,
        rows: slice,
        groups: np.ndarray,
        want: np.ndarray,
        got: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Returns the signal and the noise as (2, samples, groups of rows, columns)."""
        want = want.astype(np.float64)
        got = got.astype(np.float64)
        counted = weights > 0
        real = layout.is_real(want) & counted
        self.values += int(np.count_nonzero(counted))
        self.real += int(np.count_nonzero(real))
        with np.errstate(all="ignore"):
            at_masks = 0.0
            if not real.all():
                self.undefined += int(np.count_nonzero(np.isnan(want) & counted))
                at_masks = _lost_masks(layout, want, got, real) * counted
                want[~real] = 0
                got[~real] = 0
            self._note_ranges(groups, want, got)
            for values in (want, got):
                if self._division.centres_rows:
                    values -= values.sum(axis=2, keepdims=True) / np.maximum(real.sum(axis=2, keepdims=True), 1)
                else:
                    values -= layout.offsets
                values *= real if weights.strides == (0, 0, 0) else real * np.sqrt(weights)
            self.energy += float(np.vdot(got, got))
            got += at_masks - want

            columns = want.shape[2]
            self._counts[:, :columns] += self._by_group(real.sum(axis=0), groups)
            self._totals[:, :columns] += self._by_group(want.sum(axis=0), groups)
            if self._places:
                self._places.totals[rows] += want.sum(axis=0)
                self._places.counts[rows] += real.sum(axis=0)
            return np.array([self._by_group(np.square(values, out=values), groups) for values in (want, got)])

    def _by_group(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Sums the rows of each group. The last two axes go over the rows and the columns."""
        if self._division.row_groups == 1:
            return values.sum(axis=-2, keepdims=True)
        return np.stack([values[..., groups == group, :].sum(-2) for group in range(self._division.row_groups)], -2)

    def _by_part(self, sums: np.ndarray, layout: PartLayout) -> np.ndarray:
        return (sums @ np.eye(self._division.layout.parts)[layout.part_of]).reshape(len(sums), -1)

    def _note_ranges(self, groups: np.ndarray, want: np.ndarray, got: np.ndarray) -> None:
        by_row = np.array([want.max(axis=0), -want.min(axis=0), got.max(axis=0)])
        for group in np.unique(groups):
            seen = self._ranges[:, group, : want.shape[2]]
            np.maximum(seen, by_row[:, groups == group].max(axis=1), out=seen)

    def _note_places(self, rows: int, columns: int, groups: np.ndarray) -> None:
        """Each value has a place of its own only while all samples have one shape."""
        if self._places is None and self._has_fixed_places and rows * columns <= _MOST_PLACES:
            self._places = _Places(np.zeros((rows, columns)), np.zeros((rows, columns), np.int32), groups)
        if self._places is None or self._places.totals.shape != (rows, columns):
            self._places = None
            self._has_fixed_places = False

    def _variation(self, samples: int) -> np.ndarray:
        """The signal that is left without each place's mean over the samples, or else without each column's."""
        if self._places and self._places.totals.shape[1] == self._signal.shape[1]:
            constant = np.square(self._places.totals) / np.maximum(self._places.counts, 1)
            return (self._signal - self._by_group(constant, self._places.groups)) * samples / max(samples - 1, 1)
        return self._signal - np.square(self._totals) / np.maximum(self._counts, 1)

    def _lost_column(self, group: int, columns: np.ndarray) -> int | None:
        if len(columns) < 2:
            return None
        signal = self._signal[group, columns]
        noise = np.minimum(self._noise[group, columns], 1e100)
        of_the_others = (noise.sum() - noise) / (len(columns) - 1)
        is_lost = (
            (noise > _LOST_OF_ITS_SIGNAL * signal)
            & (noise > _LOST_OF_THE_OTHERS_ERROR * of_the_others)
            & (noise > _LOST_OF_THE_MEAN_SIGNAL * signal.mean())
            & (np.square(noise) >= _FEWEST_TO_LOSE * self._squared_noise[group, columns])
        )
        return int(columns[np.argmax(noise * is_lost)]) if is_lost.any() else None


@dataclass(frozen=True, eq=False)
class _Places:
    """The float model's values, summed over the samples, as (rows, columns)."""

    totals: np.ndarray
    counts: np.ndarray
    groups: np.ndarray  # of the rows


def _as_table(array: np.ndarray, column_axis: int | None, is_batched: bool) -> np.ndarray:
    """As (samples, rows, columns)."""
    moved = array[..., None] if column_axis is None else np.moveaxis(array, column_axis, -1)
    return moved.reshape(len(moved) if is_batched else 1, -1, moved.shape[-1])


def _lost_masks(layout: PartLayout, want: np.ndarray, got: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The error at masks: none while one stays far beyond the real values, and else how far it has come back."""
    reach = 2 * np.abs(want[real]).max(initial=0)
    is_mask = ~layout.is_real(want) & ~np.isnan(want)
    return np.where(is_mask, np.maximum(reach - np.sign(want) * np.nan_to_num(got), 0), 0)


def _effective_count(weights: np.ndarray) -> float | None:
    """Kish's effective sample size, (sum of w)**2 / sum of w**2."""
    peak = weights.max()
    return float(np.sum(weights / peak) ** 2 / np.sum(np.square(weights / peak))) if peak else None


def _ruined(signal: np.ndarray, noise: np.ndarray, sampling: Sampling) -> Estimate | None:
    is_ruined = (noise > _RUINED * signal) & (signal > 0)
    kept = sampling.share(~is_ruined, np.ones(len(signal))) if is_ruined.any() else None
    return kept and kept.mapped(lambda share: 1 - share)


def cosine(signal: float, energy: float, noise: float) -> float:
    """From the sums of the squares of the float values, the quantized ones and the errors."""
    if not (signal and energy) or noise >= ENDLESS or not math.isfinite(energy):
        return float(noise == 0)
    return float(np.clip((signal + energy - noise) / (2 * math.sqrt(signal) * math.sqrt(energy)), -1, 1))
