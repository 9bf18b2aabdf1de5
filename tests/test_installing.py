"""Installing Calibrant keeps the user's build of ONNX Runtime, and a broken one is explained."""

import site
import sys
from importlib.metadata import Distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from hatchling.build import prepare_metadata_for_build_wheel

from calibrant import CalibrantError, CalibrantWarning
from calibrant.backends.onnx.installation import check_runtime


def record(folder, name, package="onnxruntime"):
    """What pip leaves of an installed distribution."""
    info = folder / f"{name.replace('-', '_')}-1.30.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.30.0\n")
    (info / "RECORD").write_text(f"{package}/__init__.py,,\n")
    (folder / package).mkdir(exist_ok=True)
    (folder / package / "__init__.py").touch()


@pytest.mark.parametrize(
    ("installed", "chosen", "required"),
    [
        ([], "", "onnxruntime"),
        (["onnxruntime-gpu"], "", "onnxruntime-gpu"),
        (["onnxruntime", "onnxruntime-directml"], "", "onnxruntime-directml"),
        ([], "onnxruntime-gpu", "onnxruntime-gpu"),
    ],
)
def test_the_installed_build_is_the_one_required(tmp_path, monkeypatch, installed, chosen, required):
    for name in installed:
        record(tmp_path, name)
    record(tmp_path, "onnxruntime-extensions", package="onnxruntime_extensions")
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setenv("CALIBRANT_ONNXRUNTIME", chosen)
    monkeypatch.chdir(Path(__file__).parents[1])
    requirements = Distribution.at(tmp_path / prepare_metadata_for_build_wheel(str(tmp_path))).requires
    builds = [line for line in requirements if line.startswith("onnxruntime") and "extra ==" not in line]
    assert [line.partition(">=")[0] for line in builds] == [required]
    assert any(line.startswith("numpy") for line in requirements)


@pytest.mark.filterwarnings("error")
def test_an_overwritten_build_is_named(tmp_path, monkeypatch):
    runtime = SimpleNamespace(__file__=tmp_path / "onnxruntime/__init__.py", package_name="onnxruntime")
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    record(tmp_path, "onnxruntime")
    record(tmp_path, "onnxruntime-qnn", package="onnxruntime_qnn")
    check_runtime()
    record(tmp_path, "onnxruntime-gpu")
    with pytest.warns(CalibrantWarning, match="overwritten onnxruntime-gpu"):
        check_runtime()
    runtime.package_name = "onnxruntime-gpu"
    check_runtime()


@pytest.mark.parametrize("left", [None, SimpleNamespace(__file__=None)])
def test_a_missing_runtime_is_explained(monkeypatch, left):
    monkeypatch.setitem(sys.modules, "onnxruntime", left)
    with pytest.raises(CalibrantError, match="Install one build"):
        check_runtime()
