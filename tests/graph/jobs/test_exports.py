"""An export is kept between commands, and never outlives what it was made from."""

import pytest

from calibrant.graph.jobs import exports
from calibrant.hub import GraphRole, find_folder
from tests.hub.folders import make


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Gives the content of a folder's graph. Each export that really runs has the next number."""
    runs = []

    def numbered(folder, destination):
        runs.append(folder)
        return {GraphRole.MODEL: make(destination, {"model.onnx": f"export {len(runs)}"}) / "model.onnx"}

    def run(name="model", **files):
        make(tmp_path / name, {"config.json": {}, "model.safetensors": name} | files)
        graphs = exports.exported_graphs(find_folder(tmp_path / name), tmp_path / "work")
        content = graphs[GraphRole.MODEL].read_text()
        graphs[GraphRole.MODEL].unlink()
        return content

    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("calibrant.backends.torch.pretrained.export.export_checkpoint", numbered)
    return run


def test_only_other_weights_or_configs_are_exported_again(export, tmp_path):
    assert [export(), export()] == ["export 1", "export 1"]
    assert export(**{"model.safetensors": "MODEL"}) == "export 2"
    assert export(**{"config.json": {"layers": 2}}) == "export 3"
    assert export() == "export 1"
    assert (tmp_path / "cache/exports").stat().st_mode & 0o077 == 0


def test_a_damaged_export_is_made_again(export, tmp_path):
    export()
    next(tmp_path.glob("cache/exports/*/model.onnx")).write_text("export 9")
    assert [export(), export()] == ["export 2", "export 2"]


def test_the_least_recently_used_goes_first(export, monkeypatch):
    monkeypatch.setattr(exports, "_MOST_BYTES", 70)
    assert [export(name)[-1] for name in "abacab"] == list("121314")


@pytest.mark.parametrize("cache", ["off", "model/config.json"])
def test_without_a_cache_the_export_still_runs(export, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALIBRANT_CACHE", cache)
    assert [export(), export()] == ["export 1", "export 2"]
    assert not (tmp_path / "off").exists()
