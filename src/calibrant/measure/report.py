"""The HTML report: one page that works offline. Every name from a model is escaped by the template."""

from __future__ import annotations

import glob
import json
import platform
import shlex
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePath
from typing import Any

import jinja2

from calibrant.errors import printable
from calibrant.files import PathLike, write_text
from calibrant.measure.analysis import Analysis, Step
from calibrant.measure.charts import depth_chart, histogram_chart
from calibrant.measure.comparison import Comparison, collapse, megabytes, milliseconds
from calibrant.measure.kernels import NodeKernel
from calibrant.measure.metrics import BEST_SQNR
from calibrant.planning.plan import Plan
from calibrant.version import __version__

_WORST_SHOWN = 6
_CLOSE_DB, _CLOSE_PERPLEXITY_RATIO = 20.0, 1.05
_MOST_TENSORS = 3000


def write_report(path: PathLike, comparison: Comparison, plan: Plan | None = None) -> None:
    analysis = comparison._analyse() if comparison._analyse else Analysis([], [], 0)
    masked = [tensor.name for tensor in analysis.tensors if tensor.holds_masks]
    steps = sorted(analysis.steps, key=lambda step: (set(masked).isdisjoint(step.reads), step.own.sqnr_db))
    tensors = sorted(analysis.tensors, key=lambda tensor: tensor.error.sqnr_db)[:_MOST_TENSORS]
    by_kernel: dict[tuple[bool, str, str], list[NodeKernel]] = defaultdict(list)
    for kernel in comparison.kernels:
        by_kernel[kernel.integer, kernel.kernel or kernel.op, kernel.reason].append(kernel)
    page = _template("report.html").render(
        c=comparison,
        title=PurePath(comparison.model).name,
        verdict=_verdict(comparison),
        analysis=analysis,
        depth=depth_chart(analysis.steps),
        masked=masked,
        worst=[(step, _remedy(step, masked)) for step in steps[:_WORST_SHOWN] if step.own.sqnr_db < BEST_SQNR],
        kernels=sorted(by_kernel.items(), key=lambda entry: (entry[0][0], -len(entry[1]))),
        tensors=[(tensor, histogram_chart(tensor)) for tensor in tensors],
        plan=plan,
        recipe=plan and json.dumps(plan.recipe, indent=2),
        versions=_versions(),
    )
    write_text(path, page)


def compact_view(rows: Sequence[tuple[str, str]], warnings: Sequence[str]) -> str:
    return _template("compact.html").render(rows=rows, warnings=warnings)


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calibrant.measure"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        size=megabytes, ms=milliseconds, name=printable, db=lambda db: "exact" if db >= BEST_SQNR else f"{db:.1f}"
    )
    return environment.get_template(name)


def _verdict(comparison: Comparison) -> tuple[str, str]:
    if not comparison.outputs:
        return "unknown", "Accuracy was not measured"
    if any(map(collapse, comparison.outputs)):
        return "bad", "Accuracy collapsed"
    for output in comparison.outputs:
        before, after = output.float_perplexity, output.quantized_perplexity
        far = (
            after > _CLOSE_PERPLEXITY_RATIO * before if before and after else (output.sqnr_db or BEST_SQNR) < _CLOSE_DB
        )
        if far or output.mismatched_batches:
            return "doubtful", "Noticeably different from float"
    return ("doubtful", "Close to float, but slower") if comparison.warnings else ("good", "Close to float")


def _remedy(step: Step, masked: Sequence[str]) -> dict[str, Any]:
    match = "".join(char if char.isprintable() else "?" for char in glob.escape(step.node))
    if step.weighted:
        rule = json.dumps({"match": match, "activations": "none"})
        return {
            "advice": "Leave it in float, or quantize only its weights:",
            "paste": [f"--exclude {shlex.quote(match)}", rule],
        }
    cause = "It reads mask values, which leave no steps for the real ones. " * any(
        name in masked for name in step.reads
    )
    advice = f"{cause}Leave {step.op} in float, as Calibrant's default target does. For its other targets:"
    return {"advice": advice, "paste": [f"--exclude {shlex.quote(step.op)}"]}


def _versions() -> dict[str, str]:
    found = {"calibrant": __version__}
    for package in ("onnxruntime", "onnxruntime-gpu", "onnx", "numpy"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found | {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
