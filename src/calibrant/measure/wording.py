"""Figures as text, alike in the terminal, in warnings and in the report."""

from __future__ import annotations

from calibrant.measure.metrics import BEST_SQNR, OutputComparison
from calibrant.measure.scoring import Estimate, Scoring
from calibrant.measure.timing import Latency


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


def describe_share(share: Estimate) -> str:
    if share.interval is None:
        return percent(share.value)
    low, high = share.interval
    return f"{percent(share.value)} (95% interval {percent(low)} to {percent(high)})"


def describe_agreement(scoring: Scoring) -> str:
    share = describe_share(scoring.agreement) if scoring.agreement else "not measured"
    parts = [f"{scoring.agreement_name}: {share}"]
    parts += [f"{name}: {percent(other.value)}" for name, other in scoring.other_agreements.items()]
    if scoring.note:
        parts.append(scoring.note)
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
    elif output.worst_part:
        parts.append(f"SQNR {output.sqnr_db:.1f} dB in {output.worst_part}, its worst part")
    elif output.sqnr_db is not None:
        parts.append(f"SQNR {output.sqnr_db:.1f} dB, cosine {output.cosine:.5f}")
    if output.top1_agreement is not None:
        measure = "equal in" if output.sqnr_db is None else "top-1 agreement"
        parts.append(f"{measure} {output.top1_agreement:.1%}")
    if output.kl_divergence is not None:
        parts.append(f"KL {output.kl_divergence:.2g}")
    if output.float_perplexity:
        parts.append(f"perplexity {output.float_perplexity:.2f} -> {output.quantized_perplexity:.2f}")
    return ", ".join(parts) or "not comparable"


def describe_speedup(latency: Latency) -> str:
    if latency.is_noisy:
        return f"{latency.lowest_speedup:.2f}x to {latency.highest_speedup:.2f}x"
    return f"{latency.speedup:.2f}x"


def describe_latency(latency: Latency) -> str:
    times = f"{milliseconds(latency.float_ms)} -> {milliseconds(latency.quantized_ms)}"
    caveat = "; the timing was noisy" if latency.is_noisy else ""
    return f"{times} ({describe_speedup(latency)}{caveat})"
