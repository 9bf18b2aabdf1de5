"""Chooses precisions from the table of option, error, bytes and time.

Errors add up, so widening is a knapsack problem, and is solved greedily: the move that removes the most error for its
cost comes first. The result is a list of ever more accurate choices. The default stops where a further choice no
longer pays; a budget goes on until a measurement says that it is met.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calibrant.core.recipes.rules import Override

# What a decibel is worth, as a share of the model's time, up to each SQNR. A model that has collapsed is worth any
# cost; a good one keeps every layer on its integer kernel. Chosen on the leaderboard's models.
_WORTH_OF_A_DECIBEL = {20.0: 0.12, 26.0: 0.05, 31.0: 0.01}
# The same for operators that are added beside the integer kernels, at any SQNR between these two.
_WORTH_FOR_ADDED_OPERATORS = 0.02
_SQNR_FOR_ADDED_OPERATORS = (25.0, 40.0)
# Making the file twice as large counts as much as this share of the time.
_COST_OF_SIZE = 0.5
# The estimates vary by about this share of the time with the samples, so a tie goes to a choice that is 1 dB better.
_TIE = 0.01
_CLEARLY_BETTER = 10**0.1
_PRICE_EXPONENTS = (-60.0, 60.0)
_HALVINGS = 40
_LEAST_COST = 1e-4  # so that a move that is free by this count still has to remove some error


@dataclass(frozen=True)
class Precision:
    """One option for a unit."""

    name: str
    changes: Mapping[str, Any]  # to its settings
    error: float  # of its weights
    size: float  # in bytes
    time: float = 0.0  # beyond that on integer kernels
    rounds_activations: bool = False
    is_float: bool = False


@dataclass(frozen=True)
class Unit:
    """The layers that use one weight, or an embedding table with its Gathers."""

    name: str
    operators: tuple[str, ...]
    precisions: tuple[Precision, ...]  # the least accurate first
    start: int  # the one that the recipe gives
    is_layer: bool = True


@dataclass(frozen=True)
class ActivationError:
    """The error of a quantized activation. It lasts for as long as any of `units` rounds its activations."""

    error: float
    units: frozenset[str]


@dataclass(frozen=True)
class OptionTable:
    units: Mapping[str, Unit]
    roundings: Sequence[ActivationError]


def decibels(error: float) -> float:
    """The SQNR that a relative squared error stands for."""
    return -10 * math.log10(max(error, 1e-20))


def price_of_time(least_error: float) -> float:
    """The error that is as bad as doubling the model's time, for a model whose error can get this low."""
    lowest, highest = _SQNR_FOR_ADDED_OPERATORS
    error = float(np.clip(least_error, 10 ** (-highest / 10), 10 ** (-lowest / 10)))
    error_per_decibel = error * math.log(10) / 10
    return error_per_decibel / _WORTH_FOR_ADDED_OPERATORS


@dataclass(frozen=True, eq=False)
class Choice:
    """A precision for every unit, by its index among the unit's own."""

    table: OptionTable
    indices: Mapping[str, int]

    @classmethod
    def as_placed(cls, table: OptionTable) -> Choice:
        return cls(table, {name: unit.start for name, unit in table.units.items()})

    def precision(self, unit: str) -> Precision:
        return self.table.units[unit].precisions[self.indices[unit]]

    def lasts(self, rounding: ActivationError) -> bool:
        return not rounding.units or any(self.precision(unit).rounds_activations for unit in rounding.units)

    @cached_property
    def error(self) -> float:
        weights = sum(self.precision(unit).error for unit in self.indices)
        return weights + sum(rounding.error for rounding in self.table.roundings if self.lasts(rounding))

    @cached_property
    def size(self) -> float:
        return sum(self.precision(unit).size for unit in self.indices)

    @cached_property
    def time(self) -> float:
        return sum(self.precision(unit).time for unit in self.indices)

    def moved(self, indices: Mapping[str, int]) -> Choice:
        return Choice(self.table, {**self.indices, **indices})

    @property
    def quantizes_a_layer(self) -> bool:
        return any(not self.precision(name).is_float for name, unit in self.table.units.items() if unit.is_layer)

    def overrides(self, unit: str, purpose: str) -> dict[str, Override]:
        """The changes to the recipe that give a unit its precision. `purpose` completes "moved to float ..."."""
        if self.indices[unit] == self.table.units[unit].start:
            return {}
        precision = self.precision(unit)
        override = Override(precision.changes, f"moved to {precision.name} {purpose}")
        return dict.fromkeys(self.table.units[unit].operators, override)


def widening_choices(start: Choice, most_size: float = math.inf) -> Iterator[Choice]:
    """`start`, and then ever more accurate choices, none larger than `most_size`."""
    appraiser = _Appraiser(start)
    choice = start
    while True:
        yield choice
        moves = [move for move in _widenings(choice) if choice.size + appraiser.growth(choice, move) <= most_size]
        if not moves:
            return
        choice = choice.moved(max(moves, key=lambda move: appraiser.gain(choice, move) / appraiser.cost(choice, move)))


def best_trade(start: Choice, enough_sqnr: float = math.inf) -> Choice:
    """The widening with the most accuracy for its time and size. None past `enough_sqnr` is tried."""

    def value(choice: Choice) -> float:
        return _worth(decibels(choice.error)) - choice.time - _COST_OF_SIZE * choice.size / (start.size or 1)

    choices = []
    for choice in widening_choices(start):
        choices.append(choice)
        if decibels(choice.error) >= min(enough_sqnr, max(_WORTH_OF_A_DECIBEL)):
            break
    best = max(choices, key=value)
    ties = [
        each for each in choices if value(each) >= value(best) - _TIE and each.error <= best.error / _CLEARLY_BETTER
    ]
    return ties[0] if ties else best


def shrunk_to(choice: Choice, most_size: float) -> Choice:
    """Narrow the units that lose the least for each byte, until the size fits or nothing can get smaller."""
    appraiser = _Appraiser(choice)
    while choice.size > most_size:
        moves = [
            {unit: index}
            for unit, current in choice.indices.items()
            for index in range(current)
            if appraiser.growth(choice, {unit: index}) < 0
        ]
        if not moves:
            break
        losses = [appraiser.gain(choice, move) / appraiser.growth(choice, move) for move in moves]
        choice = choice.moved(moves[int(np.argmin(losses))])
    return choice


def priced_within(table: OptionTable, most_size: float) -> Choice:
    """Each unit takes the least error plus size, at the lowest price of a byte that makes all fit. It is fast.

    Shared roundings are not looked at. If nothing fits, each takes its smallest.
    """
    most = max(len(unit.precisions) for unit in table.units.values())
    errors, sizes = np.full((2, len(table.units), most), np.inf)
    for row, unit in enumerate(table.units.values()):
        errors[row, : len(unit.precisions)] = [precision.error for precision in unit.precisions]
        sizes[row, : len(unit.precisions)] = [precision.size for precision in unit.precisions]

    def indices_at(exponent: float) -> np.ndarray:
        return (errors + 10.0**exponent * sizes).argmin(axis=1)

    low, high = _PRICE_EXPONENTS
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        fits = np.take_along_axis(sizes, indices_at(middle)[:, None], axis=1).sum() <= most_size
        low, high = (low, middle) if fits else (middle, high)
    return Choice(table, dict(zip(table.units, indices_at(high).tolist(), strict=True)))


Move = Mapping[str, int]  # the new index of some units


def _widenings(choice: Choice) -> Iterator[Move]:
    """List the moves that widen a choice.

    A move gives one unit more bits, or removes a shared activation quantizer by widening all the units that read it.
    """
    units = choice.table.units
    for name, index in choice.indices.items():
        yield from ({name: wider} for wider in range(index + 1, len(units[name].precisions)))
    for rounding in choice.table.roundings:
        holding = [name for name in sorted(rounding.units) if choice.precision(name).rounds_activations]
        move = {name: choice.indices[name] + 1 for name in holding}
        if len(move) > 1 and all(index < len(units[name].precisions) for name, index in move.items()):
            yield move


class _Appraiser:
    """Judges a move by the units that it touches, without adding up the whole table."""

    def __init__(self, start: Choice) -> None:
        self._units = start.table.units
        self._total_size = start.size or 1
        self._roundings_of: dict[str, list[ActivationError]] = defaultdict(list)
        for rounding in start.table.roundings:
            for name in rounding.units:
                self._roundings_of[name].append(rounding)

    def gain(self, choice: Choice, move: Move) -> float:
        """The error that it removes."""
        after = self._after(move)
        gain = sum(choice.precision(name).error - precision.error for name, precision in after.items())
        touched = {id(rounding): rounding for name in move for rounding in self._roundings_of[name]}
        for rounding in touched.values():
            would_last = any((after.get(name) or choice.precision(name)).rounds_activations for name in rounding.units)
            gain += rounding.error * (int(choice.lasts(rounding)) - int(would_last))
        return gain

    def growth(self, choice: Choice, move: Move) -> float:
        return sum(precision.size - choice.precision(name).size for name, precision in self._after(move).items())

    def cost(self, choice: Choice, move: Move) -> float:
        time = sum(precision.time - choice.precision(name).time for name, precision in self._after(move).items())
        return max(time + _COST_OF_SIZE * self.growth(choice, move) / self._total_size, _LEAST_COST)

    def _after(self, move: Move) -> dict[str, Precision]:
        return {name: self._units[name].precisions[index] for name, index in move.items()}


def _worth(sqnr: float) -> float:
    """Of reaching this SQNR from 0 dB, as a share of the model's time."""
    bounds: Sequence[float] = [-math.inf, *_WORTH_OF_A_DECIBEL]
    worth = 0.0
    for lower, (upper, per_decibel) in zip(bounds, _WORTH_OF_A_DECIBEL.items(), strict=False):
        if sqnr > lower:
            worth += per_decibel * (min(sqnr, upper) - max(lower, 0.0))
    return worth
