"""What a release's manual showed keeps working, and what it stored still opens. `test_docs` runs its examples.

The files in `released/` are only ever added to.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import calibrant
from calibrant.cli import app
from calibrant.core.stats import row_samples, sensitivities
from tests.support import feeds, sqnr

RELEASED = Path(__file__).parent / "released"
NAMES = (RELEASED / "manual/names.txt").read_text().splitlines()


def named(path):
    """What a dotted name stands for. A field without a default is no attribute of its class."""
    owner, _, name = path.rpartition(".")
    fields = getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", {})
    return fields.get(name) or pkgutil.resolve_name(path)


def flags_of(words):
    command = app
    for word in words:
        command = command[word]
    return {flag for argument in command.assemble_argument_collection() for flag in argument.names}


def test_the_documented_names_and_arguments_are_there():
    for line in NAMES:
        if line.startswith("calibrant."):
            path, _, argument = line.removesuffix(")").partition("(")
            item = named(path)
            assert not argument or argument in inspect.signature(item).parameters, line


def test_the_documented_flags_are_there():
    for _, *words, flag in (line.split() for line in NAMES if line.startswith("calibrant ")):
        assert flag in flags_of(words), (words, flag)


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


@pytest.mark.parametrize("version", [1, 4])
def test_plan_versions_1_and_4(version):
    replayed = calibrant.quantize(MODEL, plan=RELEASED / f"v{version}.plan")
    assert sqnr(onnx.load(RELEASED / f"v{version}.onnx"), replayed, feeds(2, 4, 4, 4)) > 100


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


def test_statistics_version_3():
    stats = calibrant.Statistics.load(RELEASED / "v3.calib")
    assert all(
        (each.next_high <= each.high).all() and (each.next_high < each.high).any()
        for each in row_samples(stats).values()
    )
    assert sqnr(MODEL, calibrant.quantize(MODEL, stats=stats), feeds(2, 4, 4, 4)) > 20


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
