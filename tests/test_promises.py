"""What a release offered keeps working. The files in `released/` are only ever added to."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import calibrant
from calibrant.cli import app
from calibrant.core.stats import sensitivities
from tests.support import feeds, sqnr

RELEASED = Path(__file__).parent / "released"
MODULES = [
    "calibrant",
    "calibrant.torch",
    *(f"calibrant.interop.{name}" for name in ("one", "onnxruntime", "tensorrt", "transformers")),
]


def arguments(name, function):
    """A line for each way in which an argument can be passed, and for its default."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_position = f" at {position}" * (parameter.kind < parameter.VAR_POSITIONAL)
        default = f" = {parameter.default!r}" * (parameter.default is not parameter.empty)
        if not parameter.name.startswith(("_", "self")):
            yield f"{name}({parameter.name}{by_position}{default})"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isfunction(item):
                yield from arguments(path, item)
            elif inspect.isclass(item):
                members = {**getattr(item, "__dataclass_fields__", {}), **vars(item)}
                for member in (member for member in members if member == "__init__" or not member.startswith("_")):
                    made_by_us = member == "__init__" and name in ("Comparison", "Int8Linear", "Plan", "Result")
                    if not made_by_us:
                        yield f"{path}.{member}"
                        if inspect.isroutine(found := getattr(item, member, None)):
                            yield from arguments(f"{path}.{member}", found)
    for words in [[name] for name in app if name[0] != "-"] + [["one", "run"], ["one", "compare"]]:
        command = app[words[0]] if len(words) == 1 else app["one"][words[1]]
        for argument in command.assemble_argument_collection() if command.default_command else ():
            yield from (f"calibrant {' '.join(words)} {flag}" for flag in argument.names if argument.show)


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((RELEASED / "surface.txt").read_text().splitlines()), set(surface())
    assert pinned - present == set(), "released names must keep working"
    assert present - pinned == set(), "add new public names to surface.txt; they are then kept for good"


MODEL = RELEASED / "model.onnx"


def test_statistics_version_1():
    stats = calibrant.Statistics.load(RELEASED / "v1.calib")
    assert (len(stats.batches), stats["x"].count, stats["x"].min_val, stats["x"].max_val) == (2, 1024, -2, 2)
    assert (
        sqnr(
            MODEL,
            calibrant.quantize(MODEL, stats=stats),
            [{"x": np.clip(feed["x"], -2, 2)} for feed in feeds(2, 4, 4, 4)],
        )
        > 25
    )


def test_plan_version_1():
    replayed = calibrant.quantize(MODEL, plan=RELEASED / "v1.plan")
    assert sqnr(onnx.load(RELEASED / "v1.onnx"), replayed, feeds(2, 4, 4, 4)) > 100


def test_recipe_version_1():
    expected = calibrant.Recipe(method=calibrant.Percentile(99.9)).exclude("a*").rule(op="Gemm", weights="int4")
    assert calibrant.Recipe.load(RELEASED / "v1.recipe.json") == expected


def test_goldens_version_1(cli):
    assert cli("check", RELEASED / "v1.onnx", "--expected", RELEASED / "v1.goldens").status == 0


def test_activation_stats_version_1():
    stats = calibrant.ActivationStats.from_json((RELEASED / "v1.stats.json").read_text())
    assert (stats.count, stats.nan_count, stats.mean(), stats.percentile(50)) == (4, 1, 1, pytest.approx(0.5, rel=0.01))


@pytest.mark.parametrize("plan", sorted((RELEASED / "v1.plans").glob("*.plan")), ids=lambda path: path.stem)
def test_a_plan_of_version_1_replays_to_the_same_bytes(plan, tmp_path):
    """Together they hold every kind of entry: int4 blocks, fp8, tables, constants, gains, shifts and row scales."""
    model = plan.with_name(plan.name.partition(".")[0] + ".onnx")
    calibrant.Plan.load(plan).save(tmp_path / "saved_again.plan")
    for stored in (plan, tmp_path / "saved_again.plan"):
        replayed = calibrant.quantize(model, plan=stored, verify=False)
        assert replayed.model == onnx.load(plan.with_suffix(".onnx"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_resumes(version, tmp_path):
    data = list(np.linspace(-2, 2, 512, dtype="f").reshape(4, 2, 4, 4, 4))
    checkpoint = shutil.copy(RELEASED / f"v{version}.checkpoint", tmp_path)
    assert len(calibrant.Statistics.load(checkpoint).batches) == 2
    resumed = calibrant.calibrate(MODEL, data, rows=16, checkpoint=checkpoint, resume=True)
    got, whole = (json.loads(stats["x"].to_json()) for stats in (resumed, calibrant.calibrate(MODEL, data, rows=16)))
    # The last bit of a batch's sum of squares depends on the CPU that wrote the checkpoint.
    assert got.pop("sum_squares") == pytest.approx(whole.pop("sum_squares"), rel=1e-14)
    assert got.pop("exact_sums")[0] == whole.pop("exact_sums")[0]
    assert got == whole


def test_statistics_version_2():
    stats = calibrant.Statistics.load(RELEASED / "v2.calib")
    assert (len(stats.batches), stats["x"].count, stats["x"].min_val, stats["x"].max_val) == (4, 512, -2, 2)
    assert sensitivities(stats)
    data = [{"x": np.clip(feed["x"], -2, 2)} for feed in feeds(2, 4, 4, 4)]
    assert sqnr(MODEL, calibrant.quantize(MODEL, stats=stats), data) > 20


@pytest.mark.parametrize("plan", sorted((RELEASED / "v2.plans").glob("*.plan")), ids=lambda path: path.stem)
def test_a_plan_of_version_2_replays_to_the_same_bytes(plan):
    model = RELEASED / "v1.plans" / (plan.name.partition(".")[0] + ".onnx")
    assert calibrant.quantize(model, plan=plan, verify=False).model == onnx.load(plan.with_suffix(".onnx"))
