"""The figures that are safe to publish with a model.

Each row is made here from numbers, from Calibrant's own words, and from names that the model's file holds anyway. None
takes a sentence from elsewhere, since those may quote a path, a sample, a label or a rule of the user's.
"""

from __future__ import annotations

from collections.abc import Iterator

from calibrant.measure.figures import NOT_MEASURED, Figures, details_of, verdict_of
from calibrant.measure.summary import (
    Row,
    as_text,
    describe_budget,
    describe_weights,
    latency_rows,
    listed_outputs,
    size_row,
)
from calibrant.measure.wording import describe_metric, describe_output, describe_share


def public_figures(figures: Figures) -> str:
    """As a table of plain text."""
    return as_text(list(_rows(figures)))


def _rows(figures: Figures) -> Iterator[Row]:
    details = details_of(figures)
    yield "verdict", verdict_of(figures).value
    if scoring := details.scoring:
        yield "accuracy", f"on {figures.samples} {figures.data} samples; task: {scoring.score.name}"
        if scoring.metric_drop:
            yield "  with labels", describe_metric(scoring)
        if scoring.agreement.kept:
            yield "  against float", f"{scoring.agreement.name}: {describe_share(scoring.agreement.kept)}"
    for output in listed_outputs(figures.outputs):
        yield f"  {output.name}", describe_output(output)
    yield "target", figures.target
    if details.runtime:
        yield "runtime", f"{details.runtime.name} ({details.runtime.execution.value})"
    if details.budget:
        yield "budget", describe_budget(details.budget)
    yield size_row(figures)
    yield from latency_rows(figures)
    if figures.fusion != NOT_MEASURED:
        integer = sum(kernel.integer for kernel in figures.kernels)
        yield "kernels", f"{integer} of {len(figures.kernels)} weighted nodes on integer kernels ({figures.fusion})"
    if details.weights and details.weights.bytes:
        yield "weights", describe_weights(details.weights)
