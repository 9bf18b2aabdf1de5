"""The result as a short table, for a terminal or a notebook, and as plain values for JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from calibrant.errors import printable
from calibrant.measure.advice import next_step
from calibrant.measure.figures import (
    NOT_MEASURED,
    BudgetOutcome,
    Figures,
    details_of,
    findings_of,
    latencies_of,
    verdict_of,
)
from calibrant.measure.kernels import WeightAccount
from calibrant.measure.metrics import BEST_SQNR, OutputComparison
from calibrant.measure.notices import is_hardly_smaller, is_slower, remarks_of
from calibrant.measure.scoring import WorstSample
from calibrant.measure.timing import Work
from calibrant.measure.verdict import Verdict
from calibrant.measure.wording import (
    describe_agreement,
    describe_latency,
    describe_metric,
    describe_output,
    megabytes,
    percent,
)

_MOST_LISTED = 6  # outputs, or reasons
_MOST_SAMPLES = 3
_WIDEST_LABEL = 32
_LATENCY_LABELS = {Work.BATCH: "latency", Work.PROMPT: "latency, prompt", Work.TOKEN: "latency, each token"}

Row = tuple[str, str]


def as_text(rows: Sequence[Row]) -> str:
    rows = [(printable(label), printable(text)) for label, text in rows]
    width = min(max(len(label) for label, _ in rows), _WIDEST_LABEL)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def summary_rows(figures: Figures, read: Sequence[str] = (), loading: str = "") -> list[Row]:
    """Each is a label and its text. The verdict comes first, and what to do next comes last.

    Args:
        figures: What was measured.
        read: A sentence on each source of data.
        loading: A sentence on how the model is loaded.
    """
    rows = [("verdict", describe_verdict(figures)), *(("data", sentence) for sentence in read)]
    rows += _accuracy_rows(figures)
    runtime = details_of(figures).runtime
    if runtime:
        rows.append(("runtime", str(runtime)))
    budget = details_of(figures).budget
    if budget:
        rows.append(("budget", describe_budget(budget)))
    rows.append(size_row(figures))
    rows += latency_rows(figures)
    rows += _kernel_rows(figures)
    rows += _weight_rows(figures)
    rows += details_of(figures).facts
    rows += [("note", remark) for remark in remarks_of(figures)]
    return [*rows, ("next", next_step(figures, loading))]


def size_row(figures: Figures) -> Row:
    share = figures.quantized_bytes / figures.float_bytes
    return "size", f"{megabytes(figures.float_bytes)} -> {megabytes(figures.quantized_bytes)} ({share:.0%})"


def latency_rows(figures: Figures) -> list[Row]:
    timed = [(_LATENCY_LABELS[latency.work], describe_latency(latency)) for latency in latencies_of(figures)]
    return timed or [("latency", NOT_MEASURED)]


def describe_verdict(figures: Figures) -> str:
    """It begins with the verdict's own word."""
    verdict = verdict_of(figures)
    if verdict is not Verdict.CLOSE:
        return f"{verdict}: {findings_of(figures)[0].cause}"
    budget = details_of(figures).budget
    drawbacks = {
        "outside the budget": budget is not None and not budget.met,
        "hardly smaller": is_hardly_smaller(figures),
        "slower": is_slower(figures),
    }
    buts = " and ".join(drawback for drawback, holds in drawbacks.items() if holds)
    return f"close to float, but {buts}" if buts else "close to float"


def details_as_dict(figures: Figures) -> dict[str, Any]:
    """What JSON has beside the public fields."""
    details = details_of(figures)
    worst = details.scoring.worst if details.scoring else ()
    weights = asdict(details.weights) if details.weights else None
    runtime = details.runtime
    drop = details.scoring.drop if details.scoring else None
    return {
        "runtime": runtime and {"name": runtime.name, "execution": runtime.execution.value, "advice": runtime.advice},
        "drop": drop.value if drop else None,
        "worst_samples": [_sample_as_dict(each) for each in worst],
        "latencies": [
            asdict(latency) | {"work": latency.work.value, "speedup": latency.speedup, "noisy": latency.is_noisy}
            for latency in latencies_of(figures)
        ],
        "weights": weights,
        "budget": asdict(details.budget) if details.budget else None,
        "remarks": [*remarks_of(figures), *(text for _, text in details.facts)],
        "findings": [
            {"verdict": finding.verdict.value, "cause": finding.cause, "samples_needed": finding.samples_needed}
            for finding in findings_of(figures)
        ],
        "next": next_step(figures),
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
    stored = f"{percent(weights.integer_bytes_share or 0)} of their bytes are stored as integers"
    if weights.integer_multiply_adds_share is None:
        return f"{stored}; multiply-adds were not counted"
    return f"{stored}, and {percent(weights.integer_multiply_adds_share)} of their multiply-adds run on integers"


def _accuracy_rows(figures: Figures) -> Iterator[Row]:
    if not figures.outputs:
        return
    scoring = details_of(figures).scoring
    basis = f"on {figures.samples} {figures.data} samples"
    yield "accuracy", f"{basis}; task: {scoring.score.name}" if scoring else basis
    if scoring and scoring.metric_drop:
        yield "  with labels", describe_metric(scoring)
    if scoring:
        yield "  against float", describe_agreement(scoring)
    shown = listed_outputs(figures.outputs)
    for output in shown:
        yield f"  {output.name}", describe_output(output)
    if len(shown) < len(figures.outputs):
        yield "", f"and {len(figures.outputs) - len(shown)} closer outputs"
    for place, worst in enumerate(scoring.worst[:_MOST_SAMPLES] if scoring else ()):
        yield "" if place else "  worst samples", f"{worst.sample.name}: {worst.change.text}"


def listed_outputs(outputs: Sequence[OutputComparison]) -> Sequence[OutputComparison]:
    """All, or the worst few. A decoder's logits must not get lost among its caches."""
    if len(outputs) <= _MOST_LISTED:
        return outputs

    def rank(output: OutputComparison) -> tuple[bool, float]:
        return output.float_perplexity is None, BEST_SQNR if output.sqnr_db is None else output.sqnr_db

    return sorted(outputs, key=rank)[:_MOST_LISTED]


def _kernel_rows(figures: Figures) -> Iterator[Row]:
    if figures.fusion == NOT_MEASURED:
        yield "kernels", NOT_MEASURED
        return
    integer = sum(kernel.integer for kernel in figures.kernels)
    yield "kernels", f"{integer} of {len(figures.kernels)} weighted nodes on integer kernels ({figures.fusion})"
    yield from _exception_rows([(kernel.name, kernel.reason) for kernel in figures.kernels if not kernel.integer])


def _weight_rows(figures: Figures) -> Iterator[Row]:
    weights = details_of(figures).weights
    if weights is None or not weights.bytes:
        return
    yield "weights", describe_weights(weights)
    listed = {kernel.name for kernel in figures.kernels if not kernel.integer}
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
