"""Full disks, and outputs that would replace an input."""

import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import calibrant
from calibrant import CalibrantError, Data
from calibrant.flow.overwriting import protect_inputs
from tests.support import feeds, mlp

WRITERS = {
    "quantize": "quantize model.onnx --data data -o out/file",
    "quantize int4": "quantize model.onnx --data data --weights int4 -o out/file",
    "replay": "quantize model.onnx --plan q.plan --no-verify -o out/file",
    "calibrate": "calibrate model.onnx --data data -o out/file",
    "merge": "merge stats.calib -o out/file",
    "compare": "compare model.onnx q.onnx --data data --report out/file",
    "tensorrt": "export stats.calib --format tensorrt -o out/file",
    "onnxruntime": "export stats.calib --format onnxruntime -o out/tables",
    "check": "check q.onnx --expected out/goldens --update",
    "one": "one run model.onnx --stage quantization --data data -o out/file",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a model, its data and all that is made of them."""
    monkeypatch.chdir(tmp_path)
    for name in ("data", "out", "temporary"):
        Path(name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    onnx.save(mlp(), "model.onnx")
    np.savez("data/batch.npz", **feeds(32, 32)[0])
    calibrant.calibrate("model.onnx", "data").save("stats.calib")
    result = calibrant.quantize("model.onnx", stats="stats.calib", verify=False)
    result.save("q.onnx")
    result.plan.save("q.plan")
    return tmp_path


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_is_explained_and_keeps_the_earlier_file(cli, folder, command):
    Path("out/file").write_text("earlier")
    with files_limited_to(64):
        run = cli(*command.split())
    assert (run.status, "space" in run.err) == (2, True), run.err
    left = [path for name in ("out", "temporary") for path in Path(name).rglob("*") if path.is_file()]
    assert (left, Path("out/file").read_text()) == ([Path("out/file")], "earlier")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("command", ["inspect stats.calib", "inspect q.plan --json"])
def test_a_full_standard_output_is_explained(folder, command):
    with Path("/dev/full").open("w") as full:
        run = subprocess.run(
            [sys.executable, "-m", "calibrant", *command.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (run.returncode, len(run.stderr.splitlines()), "space" in run.stderr) == (2, 1, True), run.stderr


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("quantize model.onnx --data data -o {}", "data/batch.npz"),
        ("quantize model.onnx --data data --preprocessor {0} -o q.onnx --report {0}", "settings.json"),
        ("calibrate model.onnx --data data --tokenizer {0} -o {0}", "settings.json"),
        ("compare model.onnx q.onnx --data data --report {}", "data/batch.npz"),
        ("export {} --format onnxruntime -o out", "out/calibration.cache"),
    ],
)
def test_no_command_overwrites_what_it_reads(cli, folder, command, kept):
    Path(kept).write_text("mine")
    run = cli(*command.format(kept).split())
    assert (run.status, "would overwrite" in run.err, Path(kept).read_text()) == (2, True, "mine")


@pytest.mark.parametrize("wrap", [str, Path, Data, lambda path: Data([path]), lambda path: Data(path.parent)])
def test_an_input_is_protected_however_it_is_given(tmp_path, wrap):
    for name in ("samples.h5", "earlier.onnx"):
        (tmp_path / name).touch()
    given = wrap(tmp_path / "samples.h5")
    protect_inputs([tmp_path / "new.h5", tmp_path / "earlier.onnx", None], [given, ["a long text " * 99], None])
    with pytest.raises(CalibrantError, match="would overwrite"):
        protect_inputs([tmp_path / "samples.h5"], [given])
