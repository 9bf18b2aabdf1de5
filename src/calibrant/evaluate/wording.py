"""Figures as text, alike in the terminal, in warnings and in the report."""

from __future__ import annotations

from collections.abc import Callable

from calibrant.evaluate.intervals import Estimate
from calibrant.evaluate.metrics import BEST_SQNR, OutputComparison
from calibrant.evaluate.scoring import Scoring
from calibrant.evaluate.timing import Latency


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def milliseconds(time: float) -> str:
    return f"{time:.0f} ms" if time >= 100 else f"{time:.3g} ms"


def percent(share: float) -> str:
    """Never rounded up to all, nor down to none."""
    if 0.999 < share < 1:
        return "99.9%"
    if 0 < share < 0.001:
        return "0.1%"
    return f"{share:.1%}"


def describe_estimate(estimate: Estimate, shown: Callable[[float], str], unit: str = "") -> str:
    text = shown(estimate.value) + unit
    if estimate.interval is None:
        return text
    low, high = map(shown, estimate.interval)
    if estimate.by_margins:
        return f"{text} (95% interval {low} to {high}; by the margins {' to '.join(map(shown, estimate.by_margins))})"
    return f"{text} (95% interval {low} to {high})"


def describe_share(share: Estimate) -> str:
    return describe_estimate(share, percent)


def describe_sqnr(sqnr: Estimate) -> str:
    return describe_estimate(sqnr, "{:.1f}".format, " dB")


def describe_agreement(scoring: Scoring) -> str:
    agreement = scoring.agreement
    share = describe_share(agreement.kept) if agreement.kept else "not measured"
    parts = [f"{agreement.name}: {share}"]
    parts += [f"{name}: {describe_share(other)}" for name, other in agreement.others.items()]
    if agreement.note:
        parts.append(agreement.note)
    return "; ".join(parts)


def metric_value(value: float | None, scoring: Scoring) -> str:
    """An error has its own unit, and every other metric is a share."""
    if value is None:
        return "not measured"
    return f"{value:.4g}" if scoring.is_error else f"{value:.1%}"


def describe_drop(scoring: Scoring) -> str:
    drop = scoring.metric_drop
    if drop is None:
        return ""
    if scoring.is_error:
        text = f"a rise of {drop.value:.3g}"
        bounds = [f"{bound:.3g}" for bound in drop.interval or ()]
    else:
        text = f"a drop of {100 * drop.value:.1f} points"
        bounds = [f"{100 * bound:.1f}" for bound in drop.interval or ()]
    return f"{text} (95% interval {' to '.join(bounds)})" if bounds else text


def describe_metric(scoring: Scoring) -> str:
    score = scoring.score
    before = metric_value(score.float, scoring)
    after = metric_value(score.quantized, scoring)
    text = f"{score.metric}: {before} -> {after}, {describe_drop(scoring)}"
    if scoring.labelled < score.samples:
        text += f", on the {scoring.labelled} samples that have a label"
    return text


def describe_output(output: OutputComparison) -> str:
    parts = []
    if output.sqnr_db is not None and output.sqnr_db >= BEST_SQNR:
        parts.append("identical")
    elif output.sqnr_db is not None:
        where = f" in {output.worst_part}, its worst part" if output.worst_part else ""
        parts.append(f"SQNR {describe_sqnr(Estimate(output.sqnr_db, output.sqnr_interval))}{where}")
    elif output.top1_agreement is not None:
        parts.append(f"equal in {describe_share(Estimate(output.top1_agreement, output.top1_interval))}")
    if output.kl_divergence:
        parts.append(f"KL {describe_estimate(Estimate(output.kl_divergence, output.kl_interval), '{:.2g}'.format)}")
    if output.float_perplexity and output.quantized_perplexity:
        after = describe_estimate(Estimate(output.quantized_perplexity, output.perplexity_interval), "{:.2f}".format)
        parts.append(f"perplexity {output.float_perplexity:.2f} -> {after}")
    if output.mismatched_batches:
        parts.append(f"of another shape in {output.mismatched_batches} batches, which were not compared")
    return "; ".join(parts) or "not compared by its values"


def describe_speedup(latency: Latency) -> str:
    if latency.is_noisy:
        return f"{latency.lowest_speedup:.2f}x to {latency.highest_speedup:.2f}x"
    return f"{latency.speedup:.2f}x"


def describe_latency(latency: Latency) -> str:
    times = f"{milliseconds(latency.float_ms)} -> {milliseconds(latency.quantized_ms)}"
    caveat = "; the timing was noisy" if latency.is_noisy else ""
    return f"{times} ({describe_speedup(latency)}{caveat})"
