"""What the user should be told about a result: warnings, which are raised, and remarks, which are only shown."""

from __future__ import annotations

from calibrant.measure.figures import Figures, SampleRole, details_of, latencies_of
from calibrant.measure.timing import Latency, Work
from calibrant.measure.verdict import accuracy_problems, has_too_few_samples
from calibrant.measure.wording import metric_value

_SLOWER = 0.9  # of the float model's speed; closer to it, timings cannot tell
_FASTER = 1.05
_USUAL_REMEDY = "--report shows the cause, and --max-drop or --min-sqnr keeps the sensitive layers wider."
_WEIGHTS_ONLY = "--activations none gives float's speed at a quarter of its size."


def is_slower(figures: Figures) -> bool:
    latency = _steady_latency(figures)
    return latency is not None and latency.speedup < _SLOWER


def warnings_of(figures: Figures) -> list[str]:
    details = details_of(figures)
    scoring = details.scoring
    found = list(details.runtime_warnings)
    if details.random_node:
        found.append(
            f"{details.random_node} draws random numbers, so even the float model differs from run to run, and the "
            "figures may show that alone. Export the model with its noise as an input, or feed it a scale of zero."
        )
    for problem in accuracy_problems(figures.outputs, scoring):
        if problem.needs_remedy:
            found.append(f"{problem.warning} {details.remedy or _USUAL_REMEDY}")
        elif problem.warning:
            found.append(problem.warning)
    if scoring and scoring.is_at_chance:
        found.append(
            f"The float model's own {scoring.score.metric} is {metric_value(scoring.score.float, scoring)}, about what "
            "guessing gives, so its drop says nothing. Check that the labels number the classes as the model does, "
            "and check the preprocessing."
        )
    latency = _steady_latency(figures)
    if latency and is_slower(figures):
        when = " for each generated token" if latency.work is Work.TOKEN else ""
        warning = f"SLOWER THAN FLOAT: {latency.speedup:.2f} times its speed{when} on this machine."
        if _rounds_activations(figures):
            warning += f" Small models, float kernels and CPUs without VNNI gain little from int8. {_WEIGHTS_ONLY}"
        found.append(warning)
    return found


def remarks_of(figures: Figures, quote_data: bool = True) -> list[str]:
    """Without `quote_data`, none names a sample or a label."""
    scoring = details_of(figures).scoring
    found = []
    if scoring and has_too_few_samples(scoring):
        counted = "Only 1 sample is" if figures.samples == 1 else f"{figures.samples} samples are"
        found.append(f"{counted} too few to tell. Give more data to verify on.")
    if scoring and scoring.label_problem:
        cause = f": {scoring.label_problem}" if quote_data else ""
        found.append(f"The labels that the data carries do not fit, and were not used{cause}.")
    if figures.data == SampleRole.CALIBRATION:
        found.append("The ranges were chosen on these samples, so new data may fare worse.")
    if figures.data == SampleRole.TUNING:
        found.append("These samples steered the choice of layers, so new data may fare worse.")
    latency = _steady_latency(figures)
    if latency and _SLOWER <= latency.speedup < _FASTER and _rounds_activations(figures):
        found.append(f"It is no faster than float on this machine. {_WEIGHTS_ONLY}")
    if [latency.work for latency in latencies_of(figures)] == [Work.PROMPT]:
        found.append("A generated token was not timed apart, since the model has no cache that could be filled.")
    return [*found, *details_of(figures).remarks]


def _steady_latency(figures: Figures) -> Latency | None:
    """The one that counts most in use, unless it is too noisy for a verdict."""
    latencies = latencies_of(figures)
    return latencies[-1] if latencies and not latencies[-1].is_noisy else None


def _rounds_activations(figures: Figures) -> bool:
    """Whether quantizing only the weights would be another model."""
    if not figures.kernels:
        return True
    return any(kernel.integer and kernel.kernel != "MatMulNBits" for kernel in figures.kernels)
