"""Mixed precision: moves the fewest layers to a wider type, or to float, until a budget is met."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calibrant.backends.model import Model
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.save import Stage, staging
from calibrant.backends.onnx.session import Session
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.measure.metrics import BEST_SQNR, OutputComparison
from calibrant.pipeline.ranking import Harm, rank
from calibrant.pipeline.verification import Verifier
from calibrant.planning.entries import Mode
from calibrant.planning.placement import PlacedLayer
from calibrant.planning.plan import Plan
from calibrant.planning.planner import Planner
from calibrant.planning.rules import Override
from calibrant.planning.schemes import activation_format
from calibrant.planning.target import Target

_RANKING_SAMPLES = 8
_FLOAT = {"exclude": True}


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None = None
    metric: Callable[[Any], float] | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.max_drop is None):
            raise CalibrantError(
                "metric and max_drop go together: a score of an InferenceSession, and how far it may fall."
            )
        if not math.isfinite(self.min_sqnr or 0) or not 0 <= (self.max_drop or 0) < math.inf:
            raise CalibrantError("min_sqnr must be a finite number of decibels, and max_drop a finite number from 0.")

    def __bool__(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None

    def __str__(self) -> str:
        parts = [f"{self.min_sqnr:g} dB"] if self.min_sqnr is not None else []
        return " and ".join(parts + [f"a drop of at most {self.max_drop}"] * bool(self.metric))


class Search:
    """Layers are ranked and counted on `tuning` batches; more are moved if `confirming` ones disagree."""

    def __init__(
        self,
        model: Model[LoadedModel],
        planner: Planner,
        verifier: Verifier,
        budget: Budget,
        tuning: Sequence[Batch],
        confirming: Sequence[Batch],
        spare_ruled: bool = False,
    ) -> None:
        self._planner, self._verifier, self._budget = planner, verifier, budget
        self._tuning, self._confirming = tuning or confirming, confirming or tuning
        self._model = model
        session = verifier.float_session()
        run = verifier.module or session.run
        self._wanted = {id(batch): run(batch.feed, batch.record.origin) for batch in (*tuning, *confirming)}
        self._lowest_score = self._score(session) - (budget.max_drop or 0)
        self._placement = planner.place()
        self._units = {name: [name] for name, placed in self._placement.layers.items() if placed.scheme}
        self._units |= {name: [op.name for op in gathers] for name, gathers in self._placement.tables.items()}
        if spare_ruled:
            settings, defaults = self._placement.settings, self._placement.defaults
            self._units = {
                name: ops for name, ops in self._units.items() if all(settings[op] == defaults for op in ops)
            }
        self._ranked: list[tuple[str, str]] = []
        self._verdicts: dict[tuple[int, int], tuple[bool, bool]] = {}
        self._last_passed: dict[tuple[int, int], Plan] = {}  # usually the answer; only one, since plans are large

    def run(self, first: Plan, most_moved: float = 1.0) -> tuple[Plan, bool]:
        """The plan and whether it meets the budget. If none does with anything left quantized, the closest."""
        if (met := self._judge(first)[1]) or not self._units:
            return first, met
        self._rank()
        most = min(len(self._ranked) - 1, math.ceil(most_moved * len(self._ranked)))
        moved = self._fewest(lambda count: self._verdict(count, count), 1, most)
        if moved > most:
            widest = len(self._ranked), 0
            return (
                (self._plan(*widest), True)
                if most_moved == 1 and self._verdict(*widest)[1]
                else (self._plan(most, most), False)
            )
        return self._plan(moved, self._fewest(lambda count: self._verdict(moved, count), 0, moved - 1)), True

    @staticmethod
    def _fewest(verdict: Callable[[int], tuple[bool, bool]], least: int, most: int) -> int:
        """The smallest count that passes, or `most + 1`."""
        count = _first_passing(lambda count: verdict(count)[0], least, most)
        return _first_passing(lambda count: verdict(count)[1], count if count <= most else least, most)

    def _rank(self) -> None:
        """By the error at the model's output with only that layer quantized."""
        batches: list[Batch] = []
        for batch in self._tuning:
            batches += [batch] * (
                sum(taken.record.samples for taken in batches) < _RANKING_SAMPLES and len(batches) < 2
            )
        with staging() as stage:

            def measure(units: Sequence[str]) -> Harm:
                others = (op for name, ops in self._units.items() if name not in units for op in ops)
                plan = replace(self._planner, walk=None).plan({op: Override(_FLOAT, "") for op in others})
                outputs = self._outputs(self._session(plan, stage), batches)
                return Harm(_worst(outputs), sum(o.kl_divergence or 0 for o in outputs if o.float_perplexity))

            floor = None if self._budget.metric else self._budget.min_sqnr
            self._ranked = list(rank(list(self._units), measure, floor).items())

    def _plan(self, moved: int, floats: int) -> Plan:
        """The first `moved` layers are wider, and the first `floats` of them float."""
        if (moved, floats) in self._last_passed:
            return self._last_passed[moved, floats]
        rules: dict[str, Override] = {}
        for place, (unit, evidence) in enumerate(self._ranked[:moved]):
            placed = self._placement.layers.get(unit)
            wider = wider_settings(placed, self._planner.target) if placed and place >= floats else None
            reason = f"moved to meet the budget of {self._budget}; {evidence}"
            rules |= {op: Override(wider or _FLOAT, reason) for op in self._units[unit]}
        return self._planner.plan(rules)

    def _verdict(self, moved: int, floats: int) -> tuple[bool, bool]:
        if (moved, floats) not in self._verdicts:
            plan = self._plan(moved, floats)
            self._verdicts[moved, floats] = _, confirmed = self._judge(plan)
            if confirmed:
                self._last_passed = {(moved, floats): plan}
        return self._verdicts[moved, floats]

    def _judge(self, plan: Plan) -> tuple[bool, bool]:
        """Whether the plan meets the budget on the tuning batches, and on the confirming ones."""
        session, floor = self._session(plan), self._budget.min_sqnr
        if not any(layer.grid for layer in plan.layers) or self._score(session) < self._lowest_score:
            return False, False
        if floor is None:
            return True, True
        tuned = _worst(self._outputs(session, self._tuning)) >= floor
        return tuned, tuned if self._confirming is self._tuning else _worst(
            self._outputs(session, self._confirming)
        ) >= floor

    def _session(self, plan: Plan, stage: Stage | None = None) -> Session:
        return self._verifier.session(self._model.write(plan, self._planner.target), stage)

    def _score(self, session: Session) -> float:
        score = float(self._budget.metric(session.raw)) if self._budget.metric else 0.0
        if math.isnan(score):
            raise CalibrantError(f"The metric gave NaN for {session.name}. It must return a number, higher for better.")
        return score

    def _outputs(self, session: Session, batches: Sequence[Batch]) -> list[OutputComparison]:
        errors = self._verifier.errors()
        for batch in batches:
            got = session.run(batch.feed, batch.record.origin)
            for name, error in errors.items():
                error.add(self._wanted[id(batch)][name], got[name], batch.feed)
        return [error.result() for error in errors.values()]


def _first_passing(passes: Callable[[int], bool], least: int, most: int) -> int:
    """Or `most + 1`. Each try costs a whole plan, and the answer is usually small, so the steps double from below."""
    upper, step = least, 1
    while upper <= most and not passes(upper):
        least, upper, step = upper + 1, upper + step, 2 * step
    return bisect_left(range(min(upper, most + 1)), True, least, key=passes)


def _worst(outputs: Sequence[OutputComparison]) -> float:
    found = [-BEST_SQNR if output.mismatched_batches else output.sqnr_db for output in outputs]
    return min((sqnr for sqnr in found if sqnr is not None), default=BEST_SQNR)


def wider_settings(placed: PlacedLayer, target: Target) -> dict[str, Any] | None:
    """The changes that make a layer more precise without making it float, if the target has such a form."""
    assert placed.scheme
    if placed.scheme.format.bits < 8:
        return {"weights": "int8", "activations": "none"}
    if placed.mode is Mode.WEIGHTS:
        return None
    if "none" in target.activations:
        return {"weights": placed.scheme.dtype, "activations": "none"}
    return {"activations": "uint16"} if activation_format(placed.settings, target) == "uint8" else None
