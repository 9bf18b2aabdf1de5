"""Meets a budget: a list of ever more accurate choices says what to try, and measurements say where to stop."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from calibrant.backends.model import Prepared, Stored
from calibrant.core.algorithms.mixed_precision import Choice, shrunk_to, widening_choices
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.evaluate.accuracy import Accuracy
from calibrant.evaluate.budget import Budget
from calibrant.evaluate.verdict import lacks_samples
from calibrant.graph.jobs.verification import Verifier
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.planner import Planner
from calibrant.support.progress import announce, working_on

_SIZE_TRIES = 8  # the table's sizes leave out the nodes, so each try corrects for those


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    model: Stored


class Search:
    """The choices start at the one made without a budget, and each is more accurate than the one before."""

    def __init__(self, model: Prepared, planner: Planner, verifier: Verifier, budget: Budget) -> None:
        self._model = model
        self._planner = planner
        self._verifier = verifier
        self._budget = budget
        self._default = planner.default_choice(narrow=budget.max_bytes is not None)
        start, most_size = self._within_size()
        choices = list(widening_choices(start, most_size)) if budget.bounds_accuracy else [start]
        self._choices = [start, *(index for index in choices[1:] if index.quantizes_a_layer)]
        self.score = cache(self._score)

    def candidate(self, index: int) -> Candidate:
        return self._candidate(self._choices[index])

    def final_candidate(self, index: int) -> Candidate:
        """The candidate to ship, whose layers below 8 bits are solved for its own mix."""
        self.score.cache_clear()
        return self._candidate(self._choices[index], is_final=True)

    def lowest_passing(self, batches: Sequence[Batch], least: int = 0) -> int:
        """The first choice from `least` on that needs no more bits, by these batches; the last one if all do."""
        budget = self._budget
        if not budget.bounds_accuracy:
            return 0
        if budget.needs_samples and not batches:
            raise CalibrantError(
                "A budget is checked by running the model, which needs samples. Give --data or --eval-data."
            )
        judge = self._verifier.reference(batches) if budget.needs_samples else None

        @working_on("Trying a mix of precisions")
        def passes(index: int) -> bool:
            accuracy = judge(self.candidate(index).model) if judge else None
            if budget.min_sqnr is not None and accuracy and accuracy.sqnr_db is None:
                raise CalibrantError(
                    "No output of this model has an SQNR, so that budget cannot be checked. Give --max-drop instead."
                )
            is_enough = not self.wants_more_bits(index, accuracy)
            self._announce_round(index, accuracy, is_enough)
            return is_enough

        return first_passing(passes, least, len(self._choices) - 1)

    def wants_more_bits(self, index: int, accuracy: Accuracy | None) -> bool:
        """Whether a later choice is worth trying. `accuracy` is this one's, if the budget needs samples."""
        if not self.meets_own_metric(index):
            return True
        if accuracy is None or any(output.is_noisy for output in accuracy.evidence):
            return False
        demands = self._budget.demands(accuracy)
        if lacks_samples(accuracy.scoring):
            return any(demand.is_broken for demand in demands)
        return any(demand.wants_more_bits for demand in demands)

    def meets_own_metric(self, index: int) -> bool:
        """True also if the user gave none. Its scores come without samples, and so without an interval."""
        budget = self._budget
        return budget.metric is None or self.float_score - self.score(index) <= (budget.max_drop or 0) + 1e-12

    def is_last(self, index: int) -> bool:
        return index == len(self._choices) - 1

    def _announce_round(self, index: int, accuracy: Accuracy | None, is_enough: bool) -> None:
        figures = [demand.shown for demand in self._budget.demands(accuracy)] if accuracy else []
        if self._budget.metric:
            figures.append(f"the metric is {self.score(index):.4g}, against {self.float_score:.4g} in float")
        outcome = "" if is_enough else " It needs more bits."
        announce(f"Mix {index + 1} of {len(self._choices)}: {'; '.join(figures)}.{outcome}")

    def _score(self, index: int) -> float:
        model = self.candidate(index).model
        return self._score_of(self._verifier.session(model), model.name)

    @cached_property
    def float_score(self) -> float:
        return self._score_of(self._verifier.float_session(), self._model.name)

    def _score_of(self, session: Any, name: str) -> float:
        """By the user's own metric."""
        assert self._budget.metric
        score = float(self._budget.metric(session))
        if math.isnan(score):
            raise CalibrantError(f"The metric gave NaN for {name}. It must return a number, higher for better.")
        return score

    @working_on("Choosing ranges and rounding weights")
    def _candidate(self, choice: Choice, is_final: bool = False) -> Candidate:
        plan = self._planner.plan_for(choice, self._default, f"to meet the budget of {self._budget}", is_final)
        return Candidate(plan, self._model.write(plan, self._planner.target))

    def _within_size(self) -> tuple[Choice, float]:
        """The first choice, and how large any choice may be by the table's count."""
        choice = self._default
        if self._budget.max_bytes is None:
            return choice, math.inf
        for _ in range(_SIZE_TRIES):
            size = self._candidate(choice).model.size
            announce(f"A mix takes {size / 1e6:.4g} MB, of at most {self._budget.max_bytes / 1e6:.4g} MB.")
            room = self._budget.max_bytes - size
            smaller = shrunk_to(choice, choice.size + room)
            if smaller.size == choice.size:
                break
            choice = smaller
        return choice, choice.size + room


def first_passing(passes: Callable[[int], bool], least: int, most: int) -> int:
    """The smallest number that passes, or else `most`.

    Each try costs a run of the model, and the answer is usually small, so the steps double from below.
    """
    upper = least
    step = 1
    while upper < most and not passes(upper):
        least = upper + 1
        upper += step
        step *= 2
    return bisect_left(range(min(upper, most)), True, lo=least, key=passes)
