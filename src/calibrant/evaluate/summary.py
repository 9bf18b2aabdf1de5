"""The result as a short table, for a terminal or a notebook, and as plain values for JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from calibrant.errors import printable
from calibrant.evaluate.advice import next_step
from calibrant.evaluate.budget import BudgetOutcome
from calibrant.evaluate.kernels import WeightAccount
from calibrant.evaluate.metrics import BEST_SQNR, OutputComparison
from calibrant.evaluate.notices import is_hardly_smaller, is_slower, remarks_of
from calibrant.evaluate.scoring import WorstSample
from calibrant.evaluate.timing import TimedCall
from calibrant.evaluate.verdict import NOT_MEASURED, Verdict
from calibrant.evaluate.wording import (
    describe_agreement,
    describe_latency,
    describe_metric,
    describe_output,
    megabytes,
    percent,
)

if TYPE_CHECKING:
    from calibrant.evaluate.comparison import Comparison

_MOST_LISTED = 6  # outputs, or reasons
_MOST_SAMPLES = 3
_WIDEST_LABEL = 32
_LATENCY_LABELS = {
    TimedCall.BATCH: "latency",
    TimedCall.PROMPT: "latency, prompt",
    TimedCall.TOKEN: "latency, each token",
}

Row = tuple[str, str]


def as_text(rows: Sequence[Row]) -> str:
    rows = [(printable(label), printable(text)) for label, text in rows]
    width = min(max(len(label) for label, _ in rows), _WIDEST_LABEL)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def summary_rows(comparison: Comparison, read: Sequence[str] = (), loading: str = "") -> list[Row]:
    """Each is a label and its text. The verdict comes first, and what to do next comes last.

    Args:
        figures: What was measured.
        read: A sentence on each source of data.
        loading: A sentence on how the model is loaded.
    """
    rows = [("verdict", describe_verdict(comparison)), *(("data", sentence) for sentence in read)]
    rows += _accuracy_rows(comparison)
    runtime = comparison.runtime
    if runtime:
        rows.append(("runtime", str(runtime)))
    budget = comparison.budget
    if budget:
        rows.append(("budget", describe_budget(budget)))
    rows.append(size_row(comparison))
    rows += latency_rows(comparison)
    rows += _kernel_rows(comparison)
    rows += _weight_rows(comparison)
    rows += comparison.facts
    rows += [("note", remark) for remark in remarks_of(comparison)]
    return [*rows, ("next", next_step(comparison, loading))]


def size_row(comparison: Comparison) -> Row:
    share = comparison.quantized_bytes / comparison.float_bytes
    return "size", f"{megabytes(comparison.float_bytes)} -> {megabytes(comparison.quantized_bytes)} ({share:.0%})"


def latency_rows(comparison: Comparison) -> list[Row]:
    timed = [(_LATENCY_LABELS[latency.work], describe_latency(latency)) for latency in comparison.latencies]
    return timed or [("latency", NOT_MEASURED)]


def describe_verdict(comparison: Comparison) -> str:
    """The verdict with its cause, beginning with the verdict's own word."""
    verdict = Verdict(comparison.verdict)
    if verdict is not Verdict.CLOSE:
        return f"{verdict}: {comparison.findings[0].cause}"
    budget = comparison.budget
    drawbacks = {
        "outside the budget": budget is not None and not budget.met,
        "hardly smaller": is_hardly_smaller(comparison),
        "slower": is_slower(comparison),
    }
    buts = " and ".join(drawback for drawback, holds in drawbacks.items() if holds)
    return f"close to float, but {buts}" if buts else "close to float"


def details_as_dict(comparison: Comparison) -> dict[str, Any]:
    """What JSON has beside the public fields."""
    worst = comparison.scoring.worst if comparison.scoring else ()
    weights = asdict(comparison.weights) if comparison.weights else None
    runtime = comparison.runtime
    drop = comparison.scoring.drop if comparison.scoring else None
    return {
        "runtime": runtime and {"name": runtime.name, "execution": runtime.execution.value, "advice": runtime.advice},
        "drop": drop.value if drop else None,
        "worst_samples": [_sample_as_dict(each) for each in worst],
        "latencies": [
            asdict(latency) | {"work": latency.work.value, "speedup": latency.speedup, "noisy": latency.is_noisy}
            for latency in comparison.latencies
        ],
        "weights": weights,
        "budget": asdict(comparison.budget) if comparison.budget else None,
        "remarks": [*remarks_of(comparison), *(text for _, text in comparison.facts)],
        "findings": [
            {"verdict": finding.verdict.value, "cause": finding.cause, "samples_needed": finding.samples_needed}
            for finding in comparison.findings
        ],
        "next": next_step(comparison),
    }


def _sample_as_dict(worst: WorstSample) -> dict[str, str]:
    described = {"name": worst.sample.name, "change": worst.change.text}
    if worst.change.texts:
        described["float"], described["quantized"] = worst.change.texts
    return described


def describe_budget(budget: BudgetOutcome) -> str:
    text = f"{budget.goal}: {'met' if budget.met else 'NOT SHOWN' if budget.undecided else 'NOT MET'}"
    if budget.float_score is not None and budget.quantized_score is not None:
        text += f"; by your metric, float scores {budget.float_score:.6g} and this model {budget.quantized_score:.6g}"
    return text


def describe_weights(weights: WeightAccount) -> str:
    stored = f"{percent(weights.integer_bytes_share or 0)} of their bytes are quantized"
    if weights.integer_multiply_adds_share is None:
        return f"{stored}; multiply-adds were not counted"
    share = percent(weights.integer_multiply_adds_share)
    return f"{stored}, and {share} of their multiply-adds run on quantized kernels"


def _accuracy_rows(comparison: Comparison) -> Iterator[Row]:
    if not comparison.outputs:
        return
    scoring = comparison.scoring
    basis = f"on {comparison.samples} {comparison.data} samples"
    yield "accuracy", f"{basis}; task: {scoring.score.name}" if scoring else basis
    if scoring and scoring.metric_drop:
        yield "  with labels", describe_metric(scoring)
    if scoring:
        yield "  against float", describe_agreement(scoring)
    shown = listed_outputs(comparison.outputs)
    for output in shown:
        yield f"  {output.name}", describe_output(output)
    if len(shown) < len(comparison.outputs):
        yield "", f"and {len(comparison.outputs) - len(shown)} closer outputs"
    for place, worst in enumerate(scoring.worst[:_MOST_SAMPLES] if scoring else ()):
        yield "" if place else "  worst samples", f"{worst.sample.name}: {worst.change.text}"


def listed_outputs(outputs: Sequence[OutputComparison]) -> Sequence[OutputComparison]:
    """All, or the worst few. A decoder's logits must not get lost among its caches."""
    if len(outputs) <= _MOST_LISTED:
        return outputs

    def rank(output: OutputComparison) -> tuple[bool, float]:
        return output.float_perplexity is None, BEST_SQNR if output.sqnr_db is None else output.sqnr_db

    return sorted(outputs, key=rank)[:_MOST_LISTED]


def _kernel_rows(comparison: Comparison) -> Iterator[Row]:
    if comparison.fusion == NOT_MEASURED:
        yield "kernels", NOT_MEASURED
        return
    integer = sum(kernel.integer for kernel in comparison.kernels)
    yield "kernels", f"{integer} of {len(comparison.kernels)} weighted nodes on integer kernels ({comparison.fusion})"
    yield from _exception_rows([(kernel.name, kernel.reason) for kernel in comparison.kernels if not kernel.integer])


def _weight_rows(comparison: Comparison) -> Iterator[Row]:
    weights = comparison.weights
    if weights is None or not weights.bytes:
        return
    yield "weights", describe_weights(weights)
    listed = {kernel.name for kernel in comparison.kernels if not kernel.integer}
    yield from _exception_rows([(each.name, each.reason) for each in weights.in_float if each.node not in listed])


def _exception_rows(exceptions: Sequence[tuple[str, str]]) -> Iterator[Row]:
    """From names and reasons, a row for each of the commonest reasons."""
    by_reason = defaultdict(list)
    for name, reason in exceptions:
        by_reason[reason].append(name)
    for reason, names in sorted(by_reason.items(), key=lambda entry: -len(entry[1]))[:_MOST_LISTED]:
        subject = f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
        yield "  float", f"{subject}: {reason}"
    if len(by_reason) > _MOST_LISTED:
        yield "", f"and {len(by_reason) - _MOST_LISTED} more reasons; --json lists all"
