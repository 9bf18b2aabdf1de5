"""Judges the accuracy that was measured. The terminal, --json, the report and the card take their verdict from here.

"Close" is earned. Each figure is a loss with a limit, and it passes only if its 95% interval bears that out.
Every other outcome is a `Finding`, and so is whatever could not be measured. The worst finding is the verdict.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from calibrant.evaluate.intervals import Estimate
from calibrant.evaluate.metrics import BEST_SQNR, in_decibels
from calibrant.evaluate.outputs import OutputEvidence
from calibrant.evaluate.parts import Part
from calibrant.evaluate.scoring import Scoring
from calibrant.evaluate.tasks.language import LanguageModelling
from calibrant.evaluate.tasks.signature import is_cache
from calibrant.evaluate.tasks.texts import LOGITS, TextTask
from calibrant.evaluate.wording import describe_estimate, describe_metric, describe_share, describe_sqnr, metric_value

NOT_MEASURED = "not measured"


class SampleRole(StrEnum):
    """What the samples that are reported on were to the model."""

    HELD_OUT = "held-out"  # they set no range and steered no decision
    CALIBRATION = "calibration"  # they set ranges
    TUNING = "tuning"  # they steered a decision, such as which layers to widen
    GIVEN = "given"  # it is not known


class Verdict(StrEnum):
    """From the best to the worst."""

    CLOSE = "close"
    INCONCLUSIVE = "inconclusive"
    UNMEASURED = "not measured"
    DIFFERENT = "different"
    COLLAPSED = "collapsed"


@dataclass(frozen=True)
class Finding:
    """Something that lowers the verdict."""

    verdict: Verdict
    cause: str  # a clause that quotes none of the user's data
    remedy: str = ""  # a sentence, where more samples or more bits are not the remedy
    samples_needed: int | None = None  # about how many would settle it, in all
    is_about_all: bool = False  # it is a doubt about the samples themselves, and not about one figure

    @property
    def voids_a_budget(self) -> bool:
        """Whether no budget on accuracy can count as met beside it."""
        return self.is_about_all or self.verdict is Verdict.UNMEASURED


@dataclass(frozen=True)
class Limits:
    """A loss above the first is noticeable, and above the second a collapse.

    `leeway` is how many times the first limit the upper bound of a loss may be, if the loss itself is within it.
    """

    noticeable: float
    collapsed: float = math.inf
    leeway: float = 1.0

    def times(self, factor: float) -> Limits:
        return replace(self, noticeable=factor * self.noticeable, collapsed=factor * self.collapsed)


# Stricter limits warn sooner, and more often in vain.
# Noise over signal: 20 dB and 10 dB. One odd sample in forty takes the bound of a good model down to 14 dB.
_NOISE = Limits(0.01, 0.1, leeway=4)
# The same for values that a task's agreement vouches for, and against only what varies between samples.
_GROSS_NOISE = Limits(0.1, leeway=4)
_CACHE_NOISE = Limits(0.3)  # what a smaller error in a decoder's cache does shows in its logits
_SHARE_LEEWAY = 1.2  # so that 32 answers of 32, as a hundred samples give them, are enough
_SECOND_SHARE_LEEWAY = 2.0  # for a share of fewer things, which guards against what the agreement can hide
_UNLUCKY_COUNT = 1.5  # times the limit, that a count may be where its margins show it to be chance
_UNEQUAL = Limits(0.1, 0.5, _SHARE_LEEWAY)
_RUINED_SAMPLES = Limits(0.1)
_METRIC = Limits(0.03, 0.5)  # the share of the float model's metric that is lost
# A good 4-bit model of 135 million weights, which is as hard as they come, has 0.08 nats and 10% more perplexity.
_DIVERGENCE = Limits(0.15, 0.5)
_LOG_PERPLEXITY = Limits(math.log(1.15), math.log(1.5))
_UNLIKE_TEXT = 2.0  # times those limits, on a kind of text that was not calibrated on
_SAME_TEXTS_DIVERGENCE = 0.02  # nats along the float model's text, within which generated texts are as good

_FEWEST_SAMPLES = 8  # with fewer, resampling says little
_FEWEST_TEXTS = 4  # for a language model, where each holds hundreds of answers
_SATURATED = 1e-3  # of a probability's signal; if less varies, the samples all have one answer
_MORE_SAMPLES = (1.5, 100.0)  # the least and the most times as many that are asked for, to narrow an interval


def worst_verdict(findings: Sequence[Finding]) -> Verdict:
    return max((finding.verdict for finding in findings), key=list(Verdict).index, default=Verdict.CLOSE)


def findings_about(evidence: Sequence[OutputEvidence], scoring: Scoring) -> list[Finding]:
    noisy = {output.name for output in evidence if output.is_noisy}
    findings = [*_sample_findings(scoring), *_label_findings(scoring)]
    of_task = list(_task_findings(scoring, evidence))
    findings += _beside_noise(of_task, scoring.task.outputs[0]) if noisy & set(scoring.task.outputs) else of_task
    for output in evidence:
        of_output = list(_output_findings(output, scoring))
        findings += _beside_noise(of_output, output.name) if output.is_noisy else of_output
    return findings


def findings_on_unlike_text(logits: OutputEvidence) -> list[Finding]:
    """A little of another kind of text can show a language model to be broken, and is too little to show more."""
    return _shown(_language_findings(logits, samples=1, factor=_UNLIKE_TEXT))


def judge(loss: Estimate, limits: Limits, cause: str, samples: int) -> Iterator[Finding]:
    """Nothing if the loss is shown to be within its limit. One unlucky sample raises no alarm."""
    low, high = loss.interval or (loss.value, loss.value)
    most = limits.leeway * limits.noticeable
    if loss.value <= limits.noticeable and high <= most:
        return
    if loss.by_margins and loss.by_margins[1] <= most and loss.value <= _UNLUCKY_COUNT * limits.noticeable:
        return
    if loss.value > limits.collapsed and low > limits.noticeable:
        yield Finding(Verdict.COLLAPSED, cause)
    elif loss.value > limits.noticeable and low > limits.noticeable / 2:
        yield Finding(Verdict.DIFFERENT, cause)
    else:
        bound = most if loss.value <= limits.noticeable else limits.noticeable
        yield Finding(Verdict.INCONCLUSIVE, cause, samples_needed=samples_needed(loss, bound, samples))


def samples_needed(loss: Estimate, limit: float, samples: int) -> int:
    """About how many would take the upper bound of a loss below a limit, if the loss is well within it.

    An interval narrows with the root of their number, and the finest loss that can be shown with their number itself.
    """
    if loss.interval is None or limit <= 0:
        return max(_FEWEST_SAMPLES, 4 * samples)
    high = loss.interval[1]
    value = min(loss.value, 0.8 * limit)
    if high <= 1.01 * loss.finest_loss:
        narrowing = 1.0
    elif value > 0 and loss.interval[0] > 0:
        narrowing = math.log(high / loss.value) / math.log(limit / value)
    else:
        narrowing = (high - loss.value) / (limit - value)
    least, most = _MORE_SAMPLES
    needed = samples * max(min(narrowing**2, most), least * loss.finest_loss / limit, least)
    digit = 10 ** max(math.floor(math.log10(needed)) - 1, 1)
    return math.ceil(needed / digit) * digit


def lacks_samples(scoring: Scoring) -> bool:
    return scoring.distinct < (_FEWEST_TEXTS if isinstance(scoring.task, LanguageModelling) else _FEWEST_SAMPLES)


def _shown(findings: Iterator[Finding]) -> list[Finding]:
    """For a check that can only show harm, because other evidence shows its absence."""
    return [finding for finding in findings if finding.verdict is not Verdict.INCONCLUSIVE]


def _beside_noise(findings: Sequence[Finding], name: str) -> list[Finding]:
    if not findings:
        return []
    cause = f"the float model draws random numbers, and its own runs differ about as much in output {name!r}"
    return [
        Finding(Verdict.UNMEASURED, cause, "Export the model with its noise as an input, or give that a scale of 0.")
    ]


def _sample_findings(scoring: Scoring) -> Iterator[Finding]:
    if lacks_samples(scoring):
        kind = "distinct " * (scoring.distinct < scoring.score.samples)
        counted = f"only 1 {kind}sample is" if scoring.distinct == 1 else f"{scoring.distinct} {kind}samples are"
        remedy = "Give about a hundred samples that differ from each other." if kind else ""
        yield Finding(Verdict.INCONCLUSIVE, f"{counted} too few to tell", remedy, samples_needed=30, is_about_all=True)


def _label_findings(scoring: Scoring) -> Iterator[Finding]:
    score = scoring.score
    if scoring.is_at_chance:
        yield Finding(
            Verdict.UNMEASURED,
            f"the float model's own {score.metric} is {metric_value(score.float, scoring)}, about what guessing gives "
            "or worse, so the labels or the preprocessing are wrong",
            "Check that the labels have the model's own class numbers or units, and check the preprocessing.",
        )
    elif scoring.labels_required and not scoring.labelled:
        yield Finding(
            Verdict.UNMEASURED,
            "labels were given, but none of the samples that were verified on has one",
            "Give --eval-data whose samples have labels, and recordings that fit the model's window.",
        )


def _task_findings(scoring: Scoring, evidence: Sequence[OutputEvidence]) -> Iterator[Finding]:
    task = scoring.task
    agreement = scoring.agreement
    if agreement.kept is None:
        cause = agreement.note or "the float model's answers give nothing to compare"
        remedy = "Give more samples, of the kind that the model is for."
        yield Finding(Verdict.UNMEASURED, f"the {task.name} was not measured: {cause}", remedy)
        return
    if not task.noticeable_below:
        return
    where = f"in {', '.join(map(repr, task.outputs))}"
    limits = Limits(1 - task.noticeable_below, 1 - task.collapsed_below)
    for name, share in {agreement.name: agreement.kept, **agreement.others}.items():
        cause = f"{where}, {name}: {describe_share(share)}"
        leeway = _SHARE_LEEWAY if share is agreement.kept else _SECOND_SHARE_LEEWAY
        findings = judge(share.mapped(lambda kept: 1 - kept), replace(limits, leeway=leeway), cause, scoring.distinct)
        is_vouched_for = share.value >= task.noticeable_below and _writes_alike(scoring, evidence)
        yield from _shown(findings) if is_vouched_for else findings

    drop = scoring.metric_drop
    if drop and drop.interval and drop.interval[0] > 0 and not scoring.is_at_chance:
        share_lost = drop.value / (abs(scoring.score.float or 0) or math.ulp(0))
        if share_lost > _METRIC.noticeable:
            has_collapsed = share_lost > _METRIC.collapsed and not scoring.is_error
            verdict = Verdict.COLLAPSED if has_collapsed else Verdict.DIFFERENT
            yield Finding(verdict, f"{where}, {describe_metric(scoring)}")


def _writes_alike(scoring: Scoring, evidence: Sequence[OutputEvidence]) -> bool:
    """One close call changes a whole text, so a few texts say little. Their logits tell how rare such calls are."""
    logits = next((output.distributions for output in evidence if output.name == LOGITS), None)
    if not isinstance(scoring.task, TextTask) or logits is None or logits.divergence.interval is None:
        return False
    return logits.divergence.interval[1] <= _SAME_TEXTS_DIVERGENCE


def _output_findings(output: OutputEvidence, scoring: Scoring) -> Iterator[Finding]:
    figures = output.figures
    task = scoring.task
    name = f"output {output.name!r}"
    if figures.mismatched_batches:
        cause = f"{name} has another shape than float's in {figures.mismatched_batches} batches"
        yield Finding(Verdict.DIFFERENT, cause)
    if figures.undefined_share:
        cause = f"the float model itself gives NaN in {100 * figures.undefined_share:.3g}% of {name}"
        yield Finding(Verdict.UNMEASURED, cause, "Check the data and its preprocessing.")
    if output.equal and output.name not in task.outputs:
        cause = f"{name} agrees with float in {describe_share(output.equal)}"
        findings = judge(output.equal.mapped(lambda equal: 1 - equal), _UNEQUAL, cause, scoring.distinct)
        # Beside the scores that they are chosen by, labels flip as often as the task's agreement shows.
        is_vouched_for = task.overrules_sqnr and task.outputs and output.equal.value >= 1 - _UNEQUAL.noticeable
        yield from _shown(findings) if is_vouched_for else findings
    yield from _language_findings(output, scoring.distinct)
    for part in output.parts:
        yield from _part_findings(part, output, scoring)


def _language_findings(output: OutputEvidence, samples: int, factor: float = 1.0) -> Iterator[Finding]:
    found = output.distributions
    if found is None or output.perplexities is None:
        return
    name = f"output {output.name!r}"
    rise = output.perplexities.log_rise
    change = describe_estimate(rise.mapped(lambda log: math.expm1(min(log, 20))), "{:+.1%}".format)
    yield from judge(rise, _LOG_PERPLEXITY.times(factor), f"the perplexity of {name} changes by {change}", samples)
    divergence = describe_estimate(found.divergence, "{:.2g}".format)
    yield from judge(
        found.divergence, _DIVERGENCE.times(factor), f"{name} has a KL divergence of {divergence}", samples
    )


def _part_findings(part: Part, output: OutputEvidence, scoring: Scoring) -> Iterator[Finding]:
    task = scoring.task
    samples = scoring.distinct
    subject = f"output {output.name!r}" + (f", in {part.name}," if part.name else "")
    cause = f"{subject} has an SQNR of {describe_sqnr(part.error.mapped(in_decibels))}"
    is_vouched_for = part.is_decoded and task.overrules_sqnr
    if in_decibels(part.error.value) <= -BEST_SQNR and part.telling_samples:
        yield Finding(Verdict.COLLAPSED, f"{subject} holds NaN or infinity")
    elif is_vouched_for and output.is_list:
        return  # the agreement has compared its items
    elif is_cache(output.name) and isinstance(task, LanguageModelling):
        yield from _shown(judge(part.error, _CACHE_NOISE, cause, samples))
    elif part.is_idle and part.error.value > (_GROSS_NOISE if is_vouched_for else _NOISE).noticeable:
        remedy = "Give samples that it responds to."
        yield Finding(Verdict.INCONCLUSIVE, f"{subject} stays near 0 in all samples, too few of which use it", remedy)
    elif is_vouched_for and scoring.agreement.is_telling:
        limits = _GROSS_NOISE if _keeps_most(scoring) else replace(_GROSS_NOISE, collapsed=_NOISE.collapsed)
        yield from _shown(judge(part.error, limits, cause, samples))
    elif findings := list(judge(part.judged_error, _NOISE, cause, samples)):
        yield from findings
    else:
        yield from _hidden_findings(part, subject, output.is_list, samples)
    if part.lost_column is not None:
        yield Finding(Verdict.DIFFERENT, f"column {part.lost_column} of output {output.name!r} is lost")


def _keeps_most(scoring: Scoring) -> bool:
    """Whether the task's own figures rule out a collapse."""
    kept = scoring.agreement.kept
    if kept is None or kept.interval is None or lacks_samples(scoring):
        return False
    return kept.interval[0] > scoring.task.collapsed_below


def _hidden_findings(part: Part, subject: str, is_list: bool, samples: int) -> Iterator[Finding]:
    """What a good SQNR can hide: a signal that is the same for all samples, quiet samples, and rare peaks."""
    if part.varying_share and not is_list:
        share = part.varying_share
        against_variation = part.judged_error.mapped(lambda error: error / share)
        sqnr = describe_sqnr(against_variation.mapped(in_decibels))
        cause = f"{subject} has an SQNR of {sqnr} against what varies between samples"
        for finding in judge(against_variation, _GROSS_NOISE, cause, samples):
            if part.is_probability and share < _SATURATED:
                cause = f"{subject} gives all samples the same answer, and too few others to tell"
                finding = Finding(Verdict.INCONCLUSIVE, cause, "Give samples that get different answers.")
            yield finding
    if part.ruined and part.ruined.value > _RUINED_SAMPLES.noticeable:
        cause = f"{subject} is below 10 dB in {describe_share(part.ruined)} of the samples"
        yield from judge(part.ruined, _RUINED_SAMPLES, cause, samples)
    telling = part.telling_samples
    if telling and part.error.value and telling < min(_FEWEST_SAMPLES / 2, samples / 4):
        cause = f"{subject} has rare peaks, in only about {telling:.0f} of the {samples} samples, too few to tell"
        yield Finding(Verdict.INCONCLUSIVE, cause, samples_needed=round(_FEWEST_SAMPLES * samples / telling / 10) * 10)
