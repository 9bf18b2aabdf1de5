"""Pixel scaling is read from the model or asked for, and never guessed."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import calibrant
from calibrant import CalibrantError, Data
from tests.support import build


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8), (255, 51, 0)).save(tmp_path / "photos/a.png")
    return tmp_path / "photos"


def first_channel(rank=4, **metadata):
    shape = "1, 8, 8" if rank == 4 else "8, 8"
    text = f"(float[N, 3, 8, 8] x) => (float[N, {shape}] y) {{ y = Gather <axis = 1> (x, c) }}"
    model = build(text, c=np.array([0] if rank == 4 else 0))
    onnx.helper.set_model_props(model, metadata)
    return model


def seen(model, data):
    """The lowest value of all channels, and the first channel's."""
    stats = calibrant.calibrate(model, data)
    return pytest.approx((stats["x"].min_val, stats["y"].max_val), abs=1e-3)


def test_without_a_word_on_the_pixels_nothing_is_done(photos, cli, tmp_path):
    onnx.save(first_channel(), tmp_path / "model.onnx")
    run = cli("quantize", tmp_path / "model.onnx", "--data", photos, "-o", tmp_path / "out.onnx")
    assert (run.status, (tmp_path / "out.onnx").exists()) == (2, False)
    assert all(flag in run.err for flag in ("--preprocessor imagenet", "--mean", "--std"))
    mean, std = run.err.rpartition("--mean ")[2].split(" for ")[0].split(" --std ")
    assert seen(first_channel(), Data(photos, mean=[float(mean)], std=[float(std)])) == (0, 255)


def test_photos_to_verify_on_are_refused_before_calibrating(photos, monkeypatch):
    monkeypatch.setattr("calibrant.graph.jobs.job.gather", lambda *_, **__: 1 / 0)
    with pytest.raises(CalibrantError, match="wants its pixels"):
        calibrant.quantize(first_channel(), np.ones((4, 3, 8, 8)), eval_data=photos)


@pytest.mark.parametrize(
    ("metadata", "rank", "expected"),
    [
        ({"Image.NominalPixelRange": "NominalRange_0_255"}, 4, (0, 255)),
        ({"Image.NominalPixelRange": "Normalized_1_1", "Image.BitmapPixelFormat": "Bgr8"}, 4, (-1, -1)),
        ({"author": "Ultralytics"}, 4, (0, 1)),
        ({"stride": "32", "names": "['a']"}, 3, (0, 1)),
    ],
)
def test_onnx_metadata_says_it_and_the_user_counts_first(photos, metadata, rank, expected):
    assert seen(first_channel(rank, **metadata), photos) == expected
    assert calibrant.calibrate(first_channel(rank, **metadata), Data(photos, mean=[1], std=[0.5]))["x"].min_val == -2


def test_a_config_beside_the_file_says_it(photos, tmp_path):
    (tmp_path / "onnx").mkdir()
    onnx.save(first_channel(), tmp_path / "onnx/model.onnx")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0.5, "image_std": 0.25}))
    assert seen(tmp_path / "onnx/model.onnx", photos) == (-2, 2)


def test_imagenet_is_no_folder_of_that_name(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos.rename("imagenet")
    assert seen(first_channel(), Data("imagenet", preprocessor="imagenet")) == (-0.406 / 0.225, 0.515 / 0.229)


@pytest.mark.parametrize("name", ["face_detection_short_range", "face_detection_full_range_sparse"])
def test_tflite_metadata_says_it(photos, shared, name):
    pytest.importorskip("ai_edge_litert")
    stats = calibrant.calibrate(shared / f"data/tflite_models/{name}.tflite", photos, rows=0)
    pixels = next(stats[name] for name in stats if name.startswith("input"))
    assert (pixels.min_val, pixels.max_val) == (-1, 1)


def test_ultralytics_attaches_its_keys_to_a_tflite_file(photos, tmp_path):
    from tests.backends.litert.building import classifier

    path = classifier().note("TFLITE_METADATA", b"\7\0\0\0damaged").save(tmp_path)
    with pytest.raises(CalibrantError, match="wants its pixels"):
        calibrant.calibrate(path, photos)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps({"author": "Ultralytics", "names": {"0": "a"}}))
    assert calibrant.calibrate(path, photos)["x"].max_val == 1
