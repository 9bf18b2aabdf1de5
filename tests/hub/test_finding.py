import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from calibrant import CalibrantError
from calibrant.hub import GraphRole, Layout, find_folder, names_folder
from tests.hub.folders import contents, make

CHECKPOINT = {"config.json": {}, "model.safetensors": ""}
SHARDED = {
    "config.json": {},
    "model.safetensors.index.json": {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}},
    "1.safetensors": "",
    "2.safetensors": "",
}
MODULES = [{"path": "", "type": "x.Transformer"}, {"path": "1_Pooling", "type": "x.Pooling"}, {"path": "2_Dense"}]


def genai(**model):
    return {"genai_config.json": {"model": {"decoder": {"filename": "chat.onnx"}} | model}, "chat.onnx": ""}


def empty(*names):
    return dict.fromkeys(names, "")


@pytest.mark.parametrize(
    ("files", "layout", "graphs"),
    [
        (empty("model.onnx", "model_quantized.onnx"), Layout.ONNX, {GraphRole.MODEL: "model.onnx"}),
        (
            CHECKPOINT | empty("onnx/model.onnx", "onnx/model_fp16.onnx"),
            Layout.ONNX,
            {GraphRole.MODEL: "onnx/model.onnx"},
        ),
        (empty("mine.onnx"), Layout.ONNX, {GraphRole.MODEL: "mine.onnx"}),
        (
            empty("decoder_model.onnx", "decoder_model_merged.onnx"),
            Layout.ONNX,
            {GraphRole.MODEL: "decoder_model_merged.onnx"},
        ),
        (
            empty("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"),
            Layout.ONNX,
            {GraphRole.ENCODER: "onnx/encoder_model.onnx", GraphRole.DECODER_MERGED: "onnx/decoder_model_merged.onnx"},
        ),
        (genai() | empty("model.onnx"), Layout.GENAI, {GraphRole.MODEL: "chat.onnx"}),
        (CHECKPOINT | empty("leftover.onnx"), Layout.CHECKPOINT, {}),
    ],
)
def test_layouts_are_recognised(tmp_path, files, layout, graphs):
    folder = find_folder(make(tmp_path, files))
    assert folder.layout is layout
    assert {role: folder.place(role).as_posix() for role in folder.graphs} == graphs


def test_a_checkpoint_can_be_asked_for_beside_graphs(tmp_path):
    folder = find_folder(make(tmp_path, SHARDED | empty("model.onnx")), checkpoint=True)
    assert [file.name for file in folder.weights] == ["1.safetensors", "2.safetensors"]
    assert not folder.graphs


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no model.onnx or model.safetensors"),
        ({"config.json": {}, "pytorch_model.bin": ""}, "Pickled weights"),
        (CHECKPOINT | {"config.json": {"transformers_weights": "adapter_model.bin"}}, "names other weights"),
        (CHECKPOINT | {"adapter_config.json": {}}, "holds an adapter"),
        (CHECKPOINT | {"modules.json": [{"path": "2", "type": "x.Dense"}], "2/pytorch_model.bin": ""}, "not passed on"),
        (empty("model.safetensors"), "config.json does not exist"),
        (empty("a.onnx", "b.onnx"), "'a.onnx', 'b.onnx', but no model.onnx"),
        (empty("encoder_model.onnx"), "but no decoder_model_merged.onnx"),
        (empty("decoder_model_merged.onnx", "embed_tokens.onnx"), "multimodal"),
        (genai(vision={"filename": "eyes.onnx"}), "several graphs"),
        (genai(decoder={"filename": "../chat.onnx"}), "no path within its folder"),
        (genai(decoder={"filename": "gone.onnx"}), "gone.onnx does not exist"),
        ({"genai_config.json": []}, "does not hold a JSON object"),
        ({"model.onnx": "", "modules.json": [{"path": "/elsewhere"}]}, "no path within its folder"),
        ({"model.onnx": "", "modules.json": [1]}, "list of modules"),
        (SHARDED | {"model.safetensors.index.json": {"weight_map": {"a": "1.bin"}}}, "only safetensors"),
        (SHARDED | {"model.safetensors.index.json": {"weight_map": {"a": "3.safetensors"}}}, "3.safetensors does not"),
    ],
)
def test_what_is_no_whole_model_is_refused(tmp_path, files, message):
    with pytest.raises(CalibrantError, match=message):
        find_folder(make(tmp_path, files))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub's client. It serves the folders in `served`, into `cache`."""
    served = tmp_path / "served"
    cache = tmp_path / "cache"

    def snapshot_download(name, revision, allow_patterns, tqdm_class):
        if not (served / name).is_dir():
            raise OSError("404 Client Error\nand much more")
        cache.mkdir(exist_ok=True)
        for file in filter_repo_objects(contents(served / name), allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(served / name / file, cache / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(make(tmp_path / "work", {"whisper-onnx/model.onnx": "", "notes": ""}))
    return served, cache


UNNEEDED = empty(
    "pytorch_model.bin", "tf_model.h5", "modeling_own.py", "onnx/model_fp16.onnx", "consolidated.safetensors"
)


@pytest.mark.parametrize(
    ("needed", "others", "checkpoint"),
    [
        (CHECKPOINT | empty("tokenizer.json", "LICENSE"), {}, False),
        (SHARDED, empty("onnx/model.onnx"), True),
        (empty("onnx/model.onnx", "onnx/model.onnx_data"), empty("model.safetensors"), False),
        (genai() | empty("chat.onnx.data"), empty("model.onnx"), False),
        (
            empty("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"),
            empty("onnx/decoder_model.onnx", "onnx/decoder_with_past_model.onnx"),
            False,
        ),
        (empty("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"), {}, False),
        (
            CHECKPOINT | {"modules.json": MODULES} | empty("1_Pooling/config.json", "2_Dense/model.safetensors"),
            empty("2_Dense/pytorch_model.bin"),
            False,
        ),
    ],
)
def test_only_what_is_needed_is_downloaded(hub, needed, others, checkpoint):
    served, cache = hub
    make(served / "owner/model", needed | others | UNNEEDED)
    assert find_folder("owner/model", checkpoint=checkpoint).hub_name == "owner/model"
    assert set(contents(cache)) == set(needed)


@pytest.mark.parametrize(
    "given", ["./gone", "gone/", "a/b/c", "gone.onnx", "out/gone.TFLITE", "notes", "x" * 5000, b"x"]
)
def test_a_path_is_not_taken_for_a_hub_name(hub, given):
    assert not names_folder(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [("whisper-onx/", "does not exist"), ("whisper-onx", r"no file or folder here, .* \(404 Client Error\)")],
)
def test_a_mistyped_path_is_answered_with_the_closest(hub, given, message):
    with pytest.raises(CalibrantError, match=f"{message}. Did you mean 'whisper-onnx'"):
        find_folder(given)


def test_a_local_folder_wins_over_the_hub(hub):
    make(hub[0] / "whisper-onnx", CHECKPOINT)
    folder = find_folder("whisper-onnx")
    assert (folder.path, folder.hub_name) == (Path("whisper-onnx"), None)


def test_offline_the_files_that_transformers_has_cached_are_enough(tmp_path, monkeypatch):
    snapshot = make(tmp_path / "snapshot", CHECKPOINT)

    def offline(*arguments, **settings):
        raise huggingface_hub.errors.IncompleteSnapshotError("README.md is missing", str(snapshot))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert find_folder("owner/tiny").weights == (snapshot / "model.safetensors",)
