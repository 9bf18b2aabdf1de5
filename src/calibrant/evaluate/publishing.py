"""The figures that are safe to publish with a model.

Each row is made here from numbers, from Calibrant's own words, and from names that the model's file holds anyway. None
takes a sentence from elsewhere, since those may quote a path, a sample, a label or a rule of the user's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from calibrant.evaluate.summary import (
    Row,
    as_text,
    describe_budget,
    describe_weights,
    latency_rows,
    listed_outputs,
    size_row,
)
from calibrant.evaluate.verdict import NOT_MEASURED
from calibrant.evaluate.wording import describe_metric, describe_output, describe_share

if TYPE_CHECKING:
    from calibrant.evaluate.comparison import Comparison


def public_figures(comparison: Comparison) -> str:
    """As a table of plain text."""
    return as_text(list(_rows(comparison)))


def _rows(comparison: Comparison) -> Iterator[Row]:
    yield "verdict", comparison.verdict
    if scoring := comparison.scoring:
        yield "accuracy", f"on {comparison.samples} {comparison.data} samples; task: {scoring.score.name}"
        if scoring.metric_drop:
            yield "  with labels", describe_metric(scoring)
        if scoring.agreement.kept:
            yield "  against float", f"{scoring.agreement.name}: {describe_share(scoring.agreement.kept)}"
    for output in listed_outputs(comparison.outputs):
        yield f"  {output.name}", describe_output(output)
    yield "target", comparison.target
    if comparison.runtime:
        yield "runtime", f"{comparison.runtime.name} ({comparison.runtime.execution.value})"
    if comparison.budget:
        yield "budget", describe_budget(comparison.budget)
    yield size_row(comparison)
    yield from latency_rows(comparison)
    if comparison.fusion != NOT_MEASURED:
        integer = sum(kernel.integer for kernel in comparison.kernels)
        yield (
            "kernels",
            f"{integer} of {len(comparison.kernels)} weighted nodes on integer kernels ({comparison.fusion})",
        )
    if comparison.weights and comparison.weights.bytes:
        yield "weights", describe_weights(comparison.weights)
