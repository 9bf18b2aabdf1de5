"""No output replaces another or is taken for an input, and whatever is saved loads again."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.core.recipes import recipe
from calibrant.graph.jobs.stale_exports import is_stale
from calibrant.hub import find_folder
from calibrant.support import archive
from calibrant.support.files import remove_leftovers
from tests.hub.folders import SMALL, WORDS, contents, make, save_tokenizer, sentences
from tests.support import decibels, feeds, initializers, mlp, session, write_case


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), make("model", {"config.json": {}}) / "model.onnx")
    return Path("model")


@pytest.mark.parametrize("flag", ["--report", "--save-plan"])
@pytest.mark.parametrize(
    ("output", "other"), [("out", "out/model.onnx"), ("out", "out/a.html"), ("m.onnx", "m.onnx.data")]
)
def test_a_report_or_plan_has_no_place_in_the_model(folder, cli, flag, output, other):
    run = cli("quantize", folder, "--activations", "none", "-o", output, flag, other)
    assert (run.status, Path(output).exists()) == (2, False)


def test_a_report_replaces_only_a_page(folder):
    result = calibrant.quantize(folder, feeds(4, 32), output="out")
    before = contents(Path("out"))
    for write in (result.report, result.comparison.report):
        with pytest.raises(CalibrantError, match="no HTML page"):
            write("out/model.onnx")
        write("page")
    assert contents(Path("out")) == before


@pytest.mark.parametrize("output", ["model/onnx", "model/onnx/model.onnx", "model/encoder_model.onnx"])
def test_an_output_is_refused_where_the_float_model_is_looked_for(folder, output):
    with pytest.raises(CalibrantError, match="taken for the float model"):
        calibrant.quantize(folder, activations="none", output=output)
    with pytest.raises(CalibrantError, match="taken for the float model"):
        calibrant.quantize(folder, activations="none").save(output)
    calibrant.quantize(folder, activations="none", output="model/int8")


def test_an_earlier_output_in_that_place_is_not_the_float_model(folder):
    calibrant.quantize(folder, activations="none", output="out")
    checkpoint = make("checkpoint", {"config.json": {}, "model.safetensors": ""})
    Path("out").rename(checkpoint / "onnx")
    assert not find_folder(checkpoint).graphs


def test_an_export_is_stale_by_its_weights_whatever_the_times_of_the_files(folder):
    graph, checkpoint = folder / "model.onnx", folder / "model.safetensors"
    weights = {f"layer.{name}": array.T.astype(np.float16, order="C") for name, array in initializers(mlp()).items()}
    save_file(weights, checkpoint)
    os.utime(graph, (1e9, 1e9))
    assert not is_stale([graph], [checkpoint])
    save_file(weights | {"layer.w3": weights["layer.w3"] + np.float16(0.002)}, checkpoint)
    os.utime(checkpoint, (1e8, 1e8))
    assert is_stale([graph], [checkpoint])


def test_newer_weights_win_over_a_stale_export(folder):
    import torch
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=WORDS, **SMALL)).eval()
    model.save_pretrained("bert")
    save_tokenizer("bert")
    Path("bert/onnx").mkdir()
    calibrant.quantize("bert", sentences(8), exclude="*", verify=False, output="old.onnx")
    Path("old.onnx").rename("bert/onnx/model.onnx")
    with torch.no_grad():
        model.classifier.weight.neg_()
    model.save_pretrained("bert")
    with pytest.warns(CalibrantWarning, match="exported anew"):
        result = calibrant.quantize("bert", activations="none")
    ids = np.arange(3, 23).reshape(4, 5)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert decibels(model(torch.tensor(ids)).logits.detach().numpy(), session(result.model).run(None, feed)[0]) > 20


def test_the_same_calibrate_command_goes_on_and_another_keeps_the_checkpoint(tmp_path, cli):
    case = write_case(tmp_path, mlp(), feeds(4, 32))
    output, checkpoint = tmp_path / "m.calib", tmp_path / "m.calib.checkpoint"
    calibrant.calibrate(case.model, feeds(4, 32, count=3, seed=50)).save(checkpoint)
    kept = checkpoint.read_bytes()
    run = cli("calibrate", case.model, "--data", case.data, "-o", output)
    assert (run.status, "delete it" in run.err, checkpoint.read_bytes()) == (2, True, kept)

    calibrant.calibrate(case.model, feeds(4, 32)[:3]).save(checkpoint)
    assert cli("calibrate", case.model, "--data", case.data, "-o", output).status == 0
    origins = [record.origin for record in calibrant.Statistics.load(output).batches]
    assert [".npz" in origin for origin in origins] == [False] * 3 + [True] * 9
    assert not checkpoint.exists()


def test_a_killed_write_is_cleared_up_and_the_earlier_folder_comes_back(folder):
    make(".", {".out.0123abcd.partial/a": "", ".out.4567abcd.replaced/a": "earlier", ".out.notes.partial": ""})
    remove_leftovers(Path("out"))
    assert Path("out/a").read_text() == "earlier"
    assert [path.name for path in Path().glob(".out*")] == [".out.notes.partial"]


def test_statistics_too_large_for_a_header_load_again(folder, monkeypatch):
    monkeypatch.setattr(archive, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(archive, "_MOST_HEADER_BYTES", 20_000)
    stats = calibrant.calibrate(folder, feeds(1, 32, count=1000))
    stats.save("m.calib")
    assert calibrant.Statistics.load("m.calib").batches == stats.batches

    monkeypatch.setattr(archive, "_MOST_HEADER_BYTES", 100)
    before = Path("m.calib").read_bytes()
    with pytest.raises(CalibrantError, match="to be read again"):
        stats.save("m.calib")
    assert Path("m.calib").read_bytes() == before


def test_a_recipe_that_could_not_be_loaded_is_not_saved(folder):
    with pytest.raises(CalibrantError, match="could not be read again"):
        calibrant.Recipe().exclude("a" * recipe.MAX_FILE_BYTES).save("recipe.json")


def test_statistics_and_plans_replace_no_model(tmp_path, cli):
    case = write_case(tmp_path, mlp(), feeds(4, 32))
    other, output = tmp_path / "other.onnx", tmp_path / "q.onnx"
    other.write_text("mine")
    assert cli("calibrate", case.model, "--data", case.data, "-o", other).status == 2
    assert cli("quantize", case.model, "--data", case.data, "-o", output, "--save-plan", other).status == 2
    with pytest.raises(CalibrantError, match="would be overwritten"):
        calibrant.calibrate(case.model, case.data).save(other)
    assert (other.read_text(), output.exists()) == ("mine", False)
