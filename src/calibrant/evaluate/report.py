"""The HTML report: one page that works offline. The templates escape every name and text from a model or its data."""

from __future__ import annotations

import json
import platform
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Protocol

import jinja2

from calibrant.errors import CalibrantError, printable
from calibrant.evaluate import wording
from calibrant.evaluate.advice import next_step
from calibrant.evaluate.analysis import Analysis
from calibrant.evaluate.charts import depth_chart, histogram_chart
from calibrant.evaluate.exclusions import Exclusion, helpful_exclusions
from calibrant.evaluate.kernels import NodeKernel
from calibrant.evaluate.metrics import BEST_SQNR, worst_sqnr
from calibrant.evaluate.notices import remarks_of, warnings_of
from calibrant.evaluate.pictures import Picture, picture_of
from calibrant.evaluate.scoring import Scoring, WorstSample
from calibrant.evaluate.summary import describe_budget, describe_verdict, describe_weights, summary_rows
from calibrant.evaluate.tasks.detection import Detection
from calibrant.evaluate.tasks.texts import differing_runs
from calibrant.evaluate.verdict import Verdict
from calibrant.support.files import PathLike, existing_file, write_text
from calibrant.version import __version__

if TYPE_CHECKING:
    from calibrant.evaluate.comparison import Comparison

_DOCTYPE = b"<!doctype html"
_MOST_TENSORS = 3000


@dataclass(frozen=True)
class Headline:
    style: str  # a class in report.css
    text: str


_HEADLINES = {
    Verdict.INCONCLUSIVE: Headline("unknown", "Inconclusive: too few samples to tell"),
    Verdict.UNMEASURED: Headline("unknown", "Accuracy was not measured"),
    Verdict.DIFFERENT: Headline("doubtful", "Noticeably different from float"),
    Verdict.COLLAPSED: Headline("bad", "Accuracy collapsed"),
}


class Decided(Protocol):
    """What the page shows of a plan, whichever flow made it."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def recipe(self) -> dict[str, Any]: ...

    def decisions(self) -> list[tuple[str, str, str]]:
        """For each layer or tensor: its name, its treatment, and the reason."""


def check_report_path(path: PathLike | None) -> None:
    """A page replaces only another page, and so never a model or its weights."""
    if path is None or not Path(path).is_file() or Path(path).suffix.lower() in (".html", ".htm"):
        return
    with existing_file(path).open("rb") as file:
        start = file.read(len(_DOCTYPE))
    if start.lower() not in (b"", _DOCTYPE):
        raise CalibrantError(f"{path} is no HTML page, and the report would overwrite it. Choose another path.")


def write_report(
    path: PathLike, comparison: Comparison, plan: Decided | None, samples: bool, loading: str = ""
) -> None:
    """Without `samples`, the page holds no name, text, label or photo of the user's data."""
    check_report_path(path)
    analysis = comparison.analyse() if comparison.analyse else Analysis([], [], 0)
    masked = [tensor.name for tensor in analysis.tensors if tensor.holds_masks]
    tensors = sorted(analysis.tensors, key=lambda tensor: tensor.error.sqnr_db)[:_MOST_TENSORS]
    page = _template("report.html").render(
        comparison=comparison,
        title=PurePath(comparison.model).name,
        headline=_headline(comparison),
        scoring=comparison.scoring,
        runtime=comparison.runtime,
        next_step=next_step(comparison, loading),
        facts=comparison.facts,
        sqnr=worst_sqnr(comparison.outputs),
        latencies=comparison.latencies,
        weights=comparison.weights,
        budget=comparison.budget,
        warnings=warnings_of(comparison),
        remarks=remarks_of(comparison, quote_data=samples),
        worst_samples=_worst_samples(comparison.scoring) if comparison.scoring and samples else [],
        analysis=analysis,
        depth=depth_chart(analysis.steps),
        masked=masked,
        exclusions=_exclusions(comparison, analysis, masked),
        kernels=_grouped(comparison.kernels),
        tensors=[(tensor, histogram_chart(tensor)) for tensor in tensors],
        plan=plan,
        recipe=json.dumps(plan.recipe, indent=2) if plan else None,
        versions=_versions(),
    )
    write_text(path, page)


def compact_view(comparison: Comparison, loading: str = "") -> str:
    """The printed table, for a notebook."""
    return _template("compact.html").render(
        rows=summary_rows(comparison, loading=loading), warnings=warnings_of(comparison)
    )


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calibrant.evaluate"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        size=wording.megabytes,
        ms=wording.milliseconds,
        percent=wording.percent,
        speedup=wording.describe_speedup,
        agreement=wording.describe_agreement,
        drop=wording.describe_drop,
        metric=wording.metric_value,
        budget=describe_budget,
        weights=describe_weights,
        marked=_with_changes_marked,
        name=printable,
        bounds=_bounds,
        db=lambda db: "exact" if db >= BEST_SQNR else f"{db:.1f}",
    )
    return environment.get_template(name)


def _bounds(interval: tuple[float, float] | None, form: str) -> str:
    return f"{form % interval[0]} to {form % interval[1]}" if interval else "unknown"


def _headline(comparison: Comparison) -> Headline:
    verdict = Verdict(comparison.verdict)
    if verdict is Verdict.UNMEASURED and comparison.outputs:
        return Headline("unknown", "Accuracy was not fully measured")
    if verdict is not Verdict.CLOSE:
        return _HEADLINES[verdict]
    text = describe_verdict(comparison).capitalize()
    return Headline("doubtful" if "but" in text else "good", text)


def _exclusions(comparison: Comparison, analysis: Analysis, masked: Sequence[str]) -> list[Exclusion]:
    """None for a model that needs no more accuracy, unless its masks were quantized."""
    budget = comparison.budget
    misses_budget = budget is not None and budget.bounds_accuracy and not (budget.met or budget.undecided)
    has_lost = Verdict(comparison.verdict) in (Verdict.DIFFERENT, Verdict.COLLAPSED)
    if analysis.network is None or not (misses_budget or has_lost or masked):
        return []
    sqnr = worst_sqnr(comparison.outputs)
    return helpful_exclusions(analysis.steps, masked, analysis.network, sqnr.value if sqnr else BEST_SQNR)


def _worst_samples(scoring: Scoring) -> list[tuple[WorstSample, Picture | None]]:
    class_names = scoring.task.class_names if isinstance(scoring.task, Detection) else ()
    return [(worst, picture_of(worst, class_names)) for worst in scoring.worst]


def _with_changes_marked(texts: tuple[str, str]) -> list[list[tuple[str, bool]]]:
    """The words of the float model's text and of the quantized model's, each with whether the other lacks it."""
    words = [text.split() for text in texts]
    runs = differing_runs(*words)
    marked = []
    for side, its_words in enumerate(words):
        changed = {index for run in runs for index in range(run[side].start, run[side].stop)}
        marked.append([(word, index in changed) for index, word in enumerate(its_words)])
    return marked


def _grouped(kernels: Sequence[NodeKernel]) -> list[list[NodeKernel]]:
    """Nodes with the same kernel and reason. Float ones come first, and then the larger groups."""
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.integer, kernel.kernel or kernel.op, kernel.reason].append(kernel)
    return sorted(groups.values(), key=lambda group: (group[0].integer, -len(group)))


def _versions() -> dict[str, str]:
    found = {"calibrant": __version__}
    for package in ("onnxruntime", "onnxruntime-gpu", "onnx", "numpy"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found | {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
