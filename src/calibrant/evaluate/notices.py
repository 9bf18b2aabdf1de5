"""The warnings about a result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from calibrant.evaluate.timing import Latency, TimedCall
from calibrant.evaluate.verdict import Finding, Verdict

if TYPE_CHECKING:
    from calibrant.evaluate.comparison import Comparison

_SLOWER = 0.9  # of the float model's speed; closer to it, timings cannot tell
_FASTER = 1.05
_HARDLY_SMALLER = 0.85  # of the float model's size
_MOST_FINDINGS = 3  # of each verdict; a model with many parts may have dozens that say the same
_WEIGHTS_ONLY = "--activations none gives float's speed at a quarter of its size."
_OPENINGS = {
    Verdict.INCONCLUSIVE: "INCONCLUSIVE",
    Verdict.UNMEASURED: "NOT MEASURED",
    Verdict.DIFFERENT: "NOTICEABLY DIFFERENT FROM FLOAT",
    Verdict.COLLAPSED: "ACCURACY COLLAPSED",
}


def is_slower(comparison: Comparison) -> bool:
    latency = _steady_latency(comparison)
    return latency is not None and latency.speedup < _SLOWER


def is_hardly_smaller(comparison: Comparison) -> bool:
    return comparison.quantized_bytes > _HARDLY_SMALLER * comparison.float_bytes


def rounds_activations(comparison: Comparison) -> bool:
    """Whether quantizing only the weights would be another model."""
    if not comparison.kernels:
        return True
    return any(kernel.integer and kernel.kernel != "MatMulNBits" for kernel in comparison.kernels)


def warnings_of(comparison: Comparison) -> list[str]:
    """The gravest come first."""
    found = [*_accuracy_warnings(comparison), *comparison.runtime_warnings]
    if is_hardly_smaller(comparison):
        share = comparison.quantized_bytes / comparison.float_bytes
        found.append(f"HARDLY SMALLER THAN FLOAT: the model is {share:.0%} as large as the float one.")
    latency = _steady_latency(comparison)
    if latency and is_slower(comparison):
        when = " for each generated token" if latency.work is TimedCall.TOKEN else ""
        warning = f"SLOWER THAN FLOAT: {latency.speedup:.2f} times its speed{when} on this machine."
        if rounds_activations(comparison):
            warning += f" Small models, float kernels and CPUs without VNNI gain little from int8. {_WEIGHTS_ONLY}"
        found.append(warning)
    return found


def remarks_of(comparison: Comparison, quote_data: bool = True) -> list[str]:
    """What is only shown, and not raised. Without `quote_data`, none names a sample or a label."""
    scoring = comparison.scoring
    found = []
    if scoring and scoring.label_problem:
        cause = f": {scoring.label_problem}" if quote_data else ""
        found.append(f"The labels that the data carries do not fit, and were not used{cause}.")
    latency = _steady_latency(comparison)
    if latency and _SLOWER <= latency.speedup < _FASTER and rounds_activations(comparison):
        found.append(f"It is no faster than float on this machine. {_WEIGHTS_ONLY}")
    return found


def _accuracy_warnings(comparison: Comparison) -> list[str]:
    """None where the user asked for no verification. A doubt is not worth a warning beside a loss that was shown."""
    findings = comparison.findings if comparison.outputs else []
    warnings: list[str] = []
    for verdict in reversed(_OPENINGS):
        if not (warnings and verdict is Verdict.INCONCLUSIVE):
            warnings += [_warning(finding) for finding in findings if finding.verdict is verdict][:_MOST_FINDINGS]
    return list(dict.fromkeys(warnings))


def _warning(finding: Finding) -> str:
    remedy = finding.remedy
    if finding.verdict is Verdict.COLLAPSED:
        remedy = "Do not ship this model."
    elif finding.samples_needed:
        remedy = f"Verify on about {finding.samples_needed} samples."
    return f"{_OPENINGS[finding.verdict]}: {finding.cause}. {remedy}".strip()


def _steady_latency(comparison: Comparison) -> Latency | None:
    """The one that counts most in use, unless it is too noisy for a verdict."""
    latencies = comparison.latencies
    return latencies[-1] if latencies and not latencies[-1].is_noisy else None
