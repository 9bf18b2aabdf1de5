"""Widens a plan that was left to "auto", where running it shows that integers would make the model useless.

On a runtime that prefers integers throughout, the estimates alone never take a layer off them. But a detector's few
high scores can be lost at an SQNR that looks fine, and so can scores that share one grid with boxes in pixels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from calibrant.backends.model import Prepared
from calibrant.core.algorithms.mixed_precision import widening_choices
from calibrant.data import Batch
from calibrant.errors import warn
from calibrant.evaluate.accuracy import Accuracy
from calibrant.evaluate.tasks.detection import Detection
from calibrant.evaluate.verdict import Verdict
from calibrant.graph.jobs.search import Candidate, first_passing
from calibrant.graph.jobs.verification import Verifier
from calibrant.graph.planning.planner import Planner

_MOST_SAMPLES = 64  # each try runs them all
# A detector must keep this much of what it finds. It leaves room for the luck of samples that it was calibrated on.
_DETECTIONS_KEPT = 0.95
_LEAST_SQNR = 15.0  # dB, where no task shows what the outputs are still good for


def rescued(
    candidate: Candidate, model: Prepared, planner: Planner, verifier: Verifier, batches: Sequence[Batch]
) -> Candidate:
    """The candidate itself, or the least widening of it that is of use on these batches."""
    if not (batches and planner.may_be_rescued):
        return candidate
    judge = verifier.reference(batches[: max(_MOST_SAMPLES // batches[0].record.samples, 1)])
    if not _is_useless(judge(candidate.model)):
        return candidate

    default = planner.default_choice()
    choices = [choice for choice in widening_choices(default) if choice.quantizes_a_layer]
    if len(choices) < 2:
        return candidate
    purpose = "by auto, since the model loses its answers on integers"

    @cache
    def widened(index: int) -> Candidate:
        plan = planner.plan_for(choices[index], default, purpose)
        return Candidate(plan, model.write(plan, planner.target))

    @cache
    def accuracy_of(index: int) -> Accuracy:
        return judge(widened(index).model)

    def is_of_use(index: int) -> bool:
        found = accuracy_of(index)
        if isinstance(found.scoring.task, Detection):
            return not _is_useless(found)
        return found.verdict not in (Verdict.COLLAPSED, Verdict.DIFFERENT)

    index = first_passing(is_of_use, 1, len(choices) - 1)
    if accuracy_of(index).verdict is Verdict.COLLAPSED:
        return candidate
    moved = sum(choices[index].indices[unit] != start for unit, start in default.indices.items())
    warn(
        f"The model loses its answers on integers, so {moved} of its {len(default.indices)} layers compute in float. "
        "For a device without float kernels, give --activations int8."
    )
    return widened(index)


def _is_useless(accuracy: Accuracy) -> bool:
    task = accuracy.scoring.task
    agreement = accuracy.scoring.agreement
    if accuracy.verdict is Verdict.COLLAPSED:
        return True
    if isinstance(task, Detection) and agreement.kept:
        return min(share.value for share in (agreement.kept, *agreement.others.values())) < _DETECTIONS_KEPT
    return not task.outputs and accuracy.sqnr_db is not None and accuracy.sqnr_db < _LEAST_SQNR
