"""Judges the accuracy that was measured. Warnings, --json and the report all take their verdict from here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from calibrant.measure.metrics import BEST_SQNR, OutputComparison
from calibrant.measure.scoring import Estimate, Scoring
from calibrant.measure.wording import describe_agreement, describe_metric
from calibrant.tasks.language import LanguageModelling
from calibrant.tasks.signature import is_cache

# Stricter ones warn sooner, and more often in vain.
_COLLAPSED_DB = 10.0  # an error of a third
_NOTICEABLE_DB = 20.0  # of a tenth
_COLLAPSED_PERPLEXITY_RATIO = 1.5
_NOTICEABLE_PERPLEXITY_RATIO = 1.05
_COLLAPSED_EQUAL_SHARE = 0.5
_NOTICEABLE_EQUAL_SHARE = 0.9
_COLLAPSED_METRIC_SHARE = 0.5  # of the float model's metric, that is lost
_NOTICEABLE_METRIC_SHARE = 0.03

_FEWEST_SAMPLES = 8  # with fewer, resampling says little
_WIDEST_INTERVAL = 0.2  # of the agreement; a wider one spans both a good model and a poor one


class Verdict(StrEnum):
    """From the best to the worst."""

    CLOSE = "close"
    UNMEASURED = "not measured"
    DIFFERENT = "different"
    COLLAPSED = "collapsed"


@dataclass(frozen=True)
class Problem:
    verdict: Verdict
    warning: str = ""  # empty if the figures say enough
    needs_remedy: bool = False  # it is a loss of accuracy, and the warning does not say what to do about it


def worst_verdict(problems: Sequence[Problem]) -> Verdict:
    return max((problem.verdict for problem in problems), key=list(Verdict).index, default=Verdict.CLOSE)


def has_too_few_samples(scoring: Scoring) -> bool:
    """Whether the figures could be quite different on other samples of the same kind."""
    if scoring.score.samples < _FEWEST_SAMPLES:
        return True
    low, high = _bounds(scoring.agreement) if scoring.agreement else (0.0, 0.0)
    return high - low > _WIDEST_INTERVAL and high >= scoring.task.noticeable_below


def accuracy_problems(outputs: Sequence[OutputComparison], scoring: Scoring | None) -> list[Problem]:
    if not outputs:
        return [Problem(Verdict.UNMEASURED)]
    problems = list(_task_problems(scoring)) if scoring else []
    for output in outputs:
        problems += _gaps(output)
        if scoring and isinstance(scoring.task, LanguageModelling) and is_cache(output.name):
            continue  # what their error does shows in the logits
        is_judged = scoring is not None and output.name in scoring.task.outputs
        problems += _output_problems(output, scoring if is_judged else None)
        if scoring and not is_judged:
            problems += _rare_signal(output, scoring.score.samples)
    return problems


def _collapsed(cause: str) -> Problem:
    return Problem(Verdict.COLLAPSED, f"ACCURACY COLLAPSED: {cause}. Do not ship this model.", needs_remedy=True)


def _different(cause: str) -> Problem:
    return Problem(Verdict.DIFFERENT, f"NOTICEABLY DIFFERENT FROM FLOAT: {cause}.", needs_remedy=True)


def _bounds(share: Estimate) -> tuple[float, float]:
    return share.interval or (0.0, 1.0)


def _task_problems(scoring: Scoring) -> Iterator[Problem]:
    """At most one: by the metric if that shows a loss, and else by the agreement."""
    task = scoring.task
    if scoring.agreement is None:
        cause = scoring.note or "the float model's answers give nothing to compare"
        warning = f"The {task.name} was not measured: {cause}. Give more samples, of the kind that the model is for."
        yield Problem(Verdict.UNMEASURED, warning)
        return
    by_metric = _metric_verdict(scoring)
    shares = (scoring.agreement, *scoring.other_agreements.values())
    by_agreement = [Problem(_agreement_verdict(share, scoring)) for share in shares]
    verdict = worst_verdict([Problem(by_metric), *by_agreement])
    evidence = describe_metric(scoring) if by_metric is verdict else describe_agreement(scoring)
    cause = f"in {', '.join(map(repr, task.outputs))}, {evidence}"
    if verdict is Verdict.COLLAPSED:
        yield _collapsed(cause)
    elif verdict is Verdict.DIFFERENT:
        yield _different(cause)


def _agreement_verdict(share: Estimate, scoring: Scoring) -> Verdict:
    """A low share counts only if its interval also rules out a good one, so that one unlucky sample raises no alarm."""
    task = scoring.task
    high = _bounds(share)[1]
    if share.value < task.collapsed_below and high < task.noticeable_below:
        return Verdict.COLLAPSED
    if share.value < task.noticeable_below and high < (1 + task.noticeable_below) / 2:
        return Verdict.DIFFERENT
    return Verdict.CLOSE


def _metric_verdict(scoring: Scoring) -> Verdict:
    drop = scoring.metric_drop
    if drop is None or drop.interval is None or drop.interval[0] <= 0 or scoring.is_at_chance:
        return Verdict.CLOSE
    before = abs(scoring.score.float or 0)
    if drop.value > _COLLAPSED_METRIC_SHARE * before and not scoring.is_error:
        return Verdict.COLLAPSED
    return Verdict.DIFFERENT if drop.value > _NOTICEABLE_METRIC_SHARE * before else Verdict.CLOSE


def _gaps(output: OutputComparison) -> Iterator[Problem]:
    """What could not be compared."""
    if output.mismatched_batches:
        warning = f"Output {output.name!r} has another shape than float's in {output.mismatched_batches} batches."
        yield Problem(Verdict.DIFFERENT, warning)
    if output.undefined_share:
        warning = (
            f"The float model itself gives NaN in {100 * output.undefined_share:.3g}% of output {output.name!r}, "
            "so those values were not measured. Check the data and its preprocessing."
        )
        yield Problem(Verdict.UNMEASURED, warning)


def _rare_signal(output: OutputComparison, samples: int) -> Iterator[Problem]:
    """Where an output is mostly silent, its SQNR comes from far fewer samples than were run."""
    telling = output.telling_samples
    if telling is not None and telling < min(_FEWEST_SAMPLES, samples / 2) and output.sqnr_db != BEST_SQNR:
        warning = (
            f"Output {output.name!r} has rare peaks, which lie in only about {telling:.0f} of the {samples} samples. "
            "That is too few to tell how well they are kept. Give more data to verify on."
        )
        yield Problem(Verdict.CLOSE, warning)


def _output_problems(output: OutputComparison, scoring: Scoring | None) -> Iterator[Problem]:
    """`scoring` is that of the task, if this output is one that it decodes."""
    name = f"output {output.name!r}"
    if output.perplexity_ratio is not None:  # a shift of all logits changes the SQNR, but no prediction
        cause = f"{name} went from a perplexity of {output.float_perplexity:.4g} to {output.quantized_perplexity:.4g}"
        if output.perplexity_ratio > _COLLAPSED_PERPLEXITY_RATIO:
            yield _collapsed(cause)
        elif output.perplexity_ratio > _NOTICEABLE_PERPLEXITY_RATIO:
            yield Problem(Verdict.DIFFERENT)
    elif output.sqnr_db is not None:
        cause = f"{name} has an SQNR of only {output.sqnr_db:.1f} dB"
        if output.worst_part:
            cause += f" in {output.worst_part}"
        assured = _assured_agreement(scoring) if output.sqnr_db > -BEST_SQNR else 0.0
        if output.sqnr_db < _COLLAPSED_DB:
            yield _different(cause) if scoring and assured > scoring.task.collapsed_below else _collapsed(cause)
        elif output.sqnr_db < _NOTICEABLE_DB and not (scoring and assured > scoring.task.noticeable_below - 0.1):
            yield Problem(Verdict.DIFFERENT)
    elif output.top1_agreement is not None and scoring is None:
        cause = f"{name} agrees with float in only {output.top1_agreement:.0%}"
        if output.top1_agreement < _COLLAPSED_EQUAL_SHARE:
            yield _collapsed(cause)
        elif output.top1_agreement < _NOTICEABLE_EQUAL_SHARE:
            yield _different(cause)


def _assured_agreement(scoring: Scoring | None) -> float:
    """The agreement that the samples vouch for, where it says more than the SQNR does; otherwise 0."""
    if scoring is None or scoring.agreement is None or not scoring.task.overrules_sqnr:
        return 0.0
    return _bounds(scoring.agreement)[0] if scoring.score.samples >= _FEWEST_SAMPLES else 0.0
