import json
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import InputSpec, batches
from calibrant.data.images import read_files

UNSCALED = {"mean": [0], "std": [1]}
ORANGE = (250, 120, 10)
SHAPES = [(47, 90), (101, 64), (33, 33), (20, 161)]


def takes(*shape, dtype="f", name="x"):
    return [InputSpec(name, np.dtype(dtype), ("N", *shape))]


ANY_SIZE = takes(3, "H", "W")


def load(source, specs, **options):
    return list(batches(Data(source, **options), specs))


def pixels(source, specs, **options):
    return [image for batch in load(source, specs, **options) for image in batch.feed[specs[0].name]]


def crops(folder, specs, **options):
    items = read_files(sorted(folder.glob("*.png")), Data(folder, **options), specs)
    return [sample.crop for item in items for sample in item.samples]


def save(path, array, **options):
    Image.fromarray(array).save(path, **options)
    return path


def flat(height, width):
    return np.full((height, width, 3), ORANGE, np.uint8)


def config(folder, settings, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(settings))
    return folder / name


@contextmanager
def no_warning():
    with warnings.catch_warnings(action="error", category=CalibrantWarning):
        yield


@pytest.fixture
def photos(tmp_path):
    """Noise, in which a shift by one pixel or another filter changes everything."""
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in SHAPES]
    for index, image in enumerate(images):
        save(tmp_path / f"{index}.png", image)
    return [Image.fromarray(image) for image in images]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_same_pixels(found, processor, photos):
    for image, photo in zip(found, photos, strict=True):
        np.testing.assert_allclose(image, processor(photo, return_tensors="np")["pixel_values"][0], atol=1e-6)


# Files


def test_every_kind_of_file_gives_upright_colours(tmp_path):
    upright = np.zeros((8, 8, 3), np.uint8)
    upright[:4] = 255, 102, 0
    turn = Image.Exif()
    turn[0x0112] = 6
    save(tmp_path / "1.PNG", upright)
    save(tmp_path / "2.png", np.rot90(upright), exif=turn)
    Image.fromarray(upright).convert("RGBA").save(tmp_path / "3.png")
    Image.new("L", (40, 24), 51).save(tmp_path / "4.JPG")
    expected = (np.array([upright] * 3 + [np.full_like(upright, 51)]) / 255 - 0.5) / 0.25
    np.testing.assert_allclose(pixels(tmp_path, takes(8, 8, 3), mean=[0.5], std=[0.25]), expected, atol=1e-6)

    text = '\ufeff{"Size": 8, "image_mean": [0.5, 0.5, 0.5], "image_std": 0.25, "crop_size": null}'
    (tmp_path / "preprocessor_config.json").write_text(text)
    np.testing.assert_allclose(pixels(tmp_path, ANY_SIZE), expected.transpose(0, 3, 1, 2), atol=1e-6)

    (tmp_path / "5.jpg").write_bytes((tmp_path / "4.JPG").read_bytes()[:200])
    with pytest.raises(CalibrantError, match=r"5\.jpg"):
        load(tmp_path, takes(3, 8, 8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_turned_photo_has_its_upright_size(tmp_path, suffix):
    turn = Image.Exif()
    turn[0x0112] = 6
    save(tmp_path / f"a.{suffix}", flat(10, 20), exif=turn)
    config(tmp_path, {"size": {"shortest_edge": 10}})
    assert pixels(tmp_path, ANY_SIZE)[0].shape == (3, 20, 10)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "u2", 65535), ("a.tif", "u2", 65535), ("a.tif", "i4", 65535), ("a.tif", "f4", 1)],
)
def test_deep_images_keep_their_greys(tmp_path, name, dtype, white):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    file = save(tmp_path / name, (ramp * white).astype(dtype))
    with no_warning():
        np.testing.assert_allclose(pixels(file, takes(1, 8, 8), **UNSCALED)[0][0], ramp, atol=1 / 255)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_8_bit_values_in_a_deep_image_are_noticed(tmp_path, dtype):
    file = save(tmp_path / "a.tif", np.full((8, 8), 51, dtype))
    with pytest.warns(CalibrantWarning, match="255 was taken for white"):
        np.testing.assert_allclose(pixels(file, takes(1, 8, 8), **UNSCALED), 0.2)


@pytest.mark.parametrize("value", [np.float32(-1000), np.float32(3000), np.float32("nan"), np.int32(1 << 20)])
def test_a_deep_image_without_a_clear_white_is_refused(tmp_path, value):
    with pytest.raises(CalibrantError, match=r"scan\.tif.*white"):
        load(save(tmp_path / "scan.tif", np.full((8, 8), value)), takes(1, 8, 8), **UNSCALED)


# Options


def test_imagenet_is_a_centre_crop_and_its_normalization(tmp_path):
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, 16:48] = ORANGE
    file = save(tmp_path / "a.png", wide)
    (batch,) = load(file, takes(8, 8, 3), preprocessor="imagenet")
    expected = (flat(8, 8) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(batch.feed["x"][0], expected, atol=1e-6)
    assert crops(tmp_path, takes(8, 8, 3), preprocessor="imagenet") == [(0.375, 0, 0.625, 1)]


@pytest.mark.parametrize("settings", [None, {"image_processor_type": "ViTImageProcessor", "size": 5}])
def test_bgr_puts_blue_first_before_the_mean(tmp_path, settings):
    save(tmp_path / "a.png", flat(4, 4))
    if settings:
        config(tmp_path, settings)
    (image,) = pixels(tmp_path, takes(5, 5, 3), bgr=True, mean=[0, 0, 1], std=[1])
    np.testing.assert_allclose(image[0, 0], [10 / 255, 120 / 255, 250 / 255 - 1], atol=1e-6)


def test_an_integer_input_gets_plain_pixels(tmp_path):
    save(tmp_path / "a.png", flat(8, 8))
    config(tmp_path, {"image_processor_type": "ViTImageProcessor", "size": 4})
    np.testing.assert_array_equal(pixels(tmp_path, takes("H", "W", 3, dtype="u1")), [flat(4, 4)])


@pytest.mark.parametrize(("mean", "std"), [([104, 117, 123], None), ([127.5], [128]), ([0], [255])])
def test_figures_for_pixels_of_0_to_255_are_applied_to_those(tmp_path, mean, std):
    with pytest.warns(CalibrantWarning, match="mean and std are too large"):
        (image,) = pixels(save(tmp_path / "a.png", flat(4, 4)), takes(5, 5, 3), mean=mean, std=std)
    np.testing.assert_allclose(image, (flat(5, 5) - np.array(mean)) / (std or 1), rtol=1e-6)


def test_options_for_images_do_not_pass_unnoticed_with_arrays(tmp_path):
    raw = flat(5, 5)[None]
    np.save(tmp_path / "raw.npy", raw)
    for source in (tmp_path / "raw.npy", raw, [raw]):
        with pytest.warns(CalibrantWarning, match=r"\(mean, bgr\) have no effect"):
            load(source, takes(5, 5, 3), mean=[0.5], bgr=True)
        with no_warning():
            load(source, takes(5, 5, 3))


@pytest.mark.parametrize("named", [{}, {"image_processor_type": "ViTImageProcessor"}])
@pytest.mark.parametrize(
    "settings", [{"image_mean": [123] * 3, "image_std": [58] * 3}, {"image_mean": [0.5] * 3, "do_rescale": False}]
)
def test_a_config_that_mixes_the_two_scales_is_noticed(tmp_path, settings, named):
    save(tmp_path / "a.png", flat(4, 4))
    config(tmp_path, {"size": 4} | settings | named)
    with pytest.warns(CalibrantWarning, match="do_rescale"):
        load(tmp_path, ANY_SIZE)


@pytest.mark.parametrize(
    "settings",
    [[], {"vocab_size": 3}, {"size": 10**6}, {"size": "large"}, {"size": 8, "resample": 9}, {"input_size": [3, 0, 0]}],
)
def test_a_bad_config_is_refused_by_name(tmp_path, settings):
    with pytest.raises(CalibrantError, match=r"bad\.json is not an image preprocessor's config"):
        load(save(tmp_path / "a.png", flat(4, 4)), ANY_SIZE, preprocessor=config(tmp_path, settings, "bad.json"))


# Hugging Face's processors


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 41}),
        ("ViT", {"size": {"shortest_edge": 25}, "do_center_crop": True, "crop_size": 32, "resample": 1}),
        ("ConvNext", {"size": {"shortest_edge": 41}, "crop_pct": 0.9}),
        ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 100}}),
        ("Sam", {"size": {"longest_edge": 50}, "do_pad": True, "pad_size": {"height": 50, "width": 64}}),
    ],
)
def test_a_config_that_names_no_processor_is_followed_by_its_common_keys(
    tmp_path, photos, transformers, name, settings
):
    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3, "resample": 2} | settings
    config(tmp_path, settings)
    with no_warning():
        found = pixels(tmp_path, ANY_SIZE)
    assert_same_pixels(found, getattr(transformers, f"{name}ImageProcessorPil")(**settings), photos)


def test_options_change_the_values_and_keep_the_processors_own_steps(tmp_path, photos, transformers):
    settings = {"size": {"shortest_edge": 32}, "crop_size": 32}
    transformers.LevitImageProcessorPil(**settings).save_pretrained(tmp_path)
    unscaled = transformers.LevitImageProcessorPil(**settings, do_normalize=False)
    assert_same_pixels(pixels(tmp_path, ANY_SIZE, **UNSCALED), unscaled, photos)
    assert_same_pixels([image[::-1] for image in pixels(tmp_path, ANY_SIZE, bgr=True, **UNSCALED)], unscaled, photos)
    greys = [image.repeat(3, axis=0) for image in pixels(tmp_path, takes(1, "H", "W"), **UNSCALED)]
    assert_same_pixels(greys, unscaled, [photo.convert("L").convert("RGB") for photo in photos])


@pytest.mark.parametrize("name", ["MobileViT", "Swin2SR", "EfficientNet"])
def test_mean_and_std_hold_for_processors_that_ignore_theirs_or_apply_them_twice(tmp_path, transformers, name):
    save(tmp_path / "a.png", np.full((16, 16, 3), 51, np.uint8))
    getattr(transformers, f"{name}ImageProcessorPil")().save_pretrained(tmp_path)
    (image,) = pixels(tmp_path, ANY_SIZE, mean=[0.5], std=[0.5])
    np.testing.assert_allclose(image[:, image.shape[1] // 2, image.shape[2] // 2], -0.6, atol=1e-6)


def test_padding_stays_zero_under_another_mean(tmp_path, photos, transformers):
    settings = {"size": {"longest_edge": 32}, "pad_size": 32}
    transformers.SamImageProcessorPil(**settings).save_pretrained(tmp_path)
    expected = transformers.SamImageProcessorPil(**settings, image_mean=[0.2] * 3, image_std=[0.5] * 3)
    assert_same_pixels(pixels(tmp_path, ANY_SIZE, mean=[0.2], std=[0.5]), expected, photos)


def test_a_processor_that_lacks_a_package_is_refused(tmp_path, photos, transformers, monkeypatch):
    def needs_scipy(*_, **__):
        raise ImportError("scipy is not installed")

    transformers.ViTImageProcessorPil().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.ViTImageProcessorPil, "resize", needs_scipy)
    with pytest.raises(CalibrantError, match="scipy is not installed"):
        load(tmp_path, ANY_SIZE)


def test_the_crop_is_measured_on_the_processor(tmp_path, transformers):
    save(tmp_path / "a.png", flat(60, 120))
    transformers.CLIPImageProcessorPil(size=40, crop_size=32).save_pretrained(tmp_path)
    np.testing.assert_allclose(crops(tmp_path, ANY_SIZE), [(0.3, 0.1, 0.7, 0.9)], atol=0.01)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("EfficientNet", {"size": 40, "rescale_offset": True}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("Yolos", {"size": {"shortest_edge": 48, "longest_edge": 400}}),
        ("Donut", {"size": {"height": 64, "width": 48}}),
    ],
)
def test_the_configs_own_processor_is_called(tmp_path, photos, transformers, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    with no_warning():
        assert_same_pixels(pixels(tmp_path, ANY_SIZE), processor, photos)


def test_a_config_without_a_type_takes_its_models(tmp_path, photos, transformers):
    config(tmp_path, {"size": 32})
    config(tmp_path, {"model_type": "resnet"}, "config.json")
    assert_same_pixels(pixels(tmp_path, ANY_SIZE), transformers.ConvNextImageProcessorPil(size=32), photos)


def test_settings_inside_a_processor_config_are_found(tmp_path, photos, transformers):
    processor = transformers.CLIPImageProcessorPil(size=24, crop_size=24)
    config(tmp_path, {"image_processor": processor.to_dict()}, "processor_config.json")
    assert_same_pixels(pixels(tmp_path, ANY_SIZE, preprocessor=tmp_path), processor, photos)


def test_keys_that_are_not_followed_are_named(tmp_path, photos):
    config(tmp_path, {"size": {"max_height": 8}, "do_normalize": True, "size_divisor": 32, "do_thumbnail": False})
    with pytest.warns(CalibrantWarning, match=r"followed: 'size_divisor', 'size\.max_height', 'do_normalize'\."):
        load(tmp_path, takes(3, 8, 8))


@pytest.mark.parametrize("named", [{}, {"image_processor_type": "OwnImageProcessor"}])
def test_a_repositorys_code_is_not_run(tmp_path, photos, transformers, named):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass OwnImageProcessor: ...")
    config(tmp_path, {"size": 8, "auto_map": {"AutoImageProcessor": "own.OwnImageProcessor"}} | named)
    config(tmp_path, {"model_type": "own"}, "config.json")
    with pytest.warns(CalibrantWarning, match="auto_map"):
        load([tmp_path / "0.png"], ANY_SIZE, preprocessor=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 28}),
        ("MobileNetV2", {"size": 32, "crop_size": 28}),
        ("DeiT", {"size": 32, "crop_size": 28}),
        ("ConvNext", {"size": 28}),
        ("Detr", {"size": {"height": 28, "width": 28}}),
        ("Sam", {"size": {"longest_edge": 28}, "pad_size": {"height": 28, "width": 28}}),
    ],
)
def test_a_models_fixed_size_replaces_the_configs(tmp_path, photos, transformers, name, settings):
    kind = getattr(transformers, f"{name}ImageProcessorPil")
    kind().save_pretrained(tmp_path)
    with pytest.warns(CalibrantWarning, match="28 x 28"):
        assert_same_pixels(pixels(tmp_path, takes(3, 28, 28)), kind(**settings), photos)
    with no_warning():
        assert_same_pixels(pixels(tmp_path, ANY_SIZE, image_size=28), kind(**settings), photos)


def test_a_size_that_the_processor_cannot_give_is_still_served(tmp_path, photos, transformers):
    transformers.ConvNextImageProcessorPil(size=32).save_pretrained(tmp_path)
    assert np.shape(pixels(tmp_path, takes(3, 24, 40))) == (len(photos), 3, 24, 40)


# Sizes, masks and crops


def test_images_share_a_batch_only_if_their_sizes_agree(tmp_path):
    for index, shape in enumerate([(10, 20), (20, 40), (20, 10)]):
        save(tmp_path / f"{index}.png", flat(*shape))
    config(tmp_path, {"size": {"shortest_edge": 4}})
    assert [batch.feed["x"].shape for batch in load(tmp_path, ANY_SIZE, batch_size=3)] == [(2, 3, 4, 8), (1, 3, 8, 4)]


@pytest.mark.parametrize("mask_shape", [("H", "W"), (4, 4)])
def test_padding_shows_in_the_mask_and_the_crop(tmp_path, transformers, mask_shape):
    save(tmp_path / "a.png", flat(60, 120))
    settings = {"size": {"shortest_edge": 20, "longest_edge": 40}, "pad_size": {"height": 40, "width": 40}}
    transformers.DetrImageProcessorPil(**settings).save_pretrained(tmp_path)
    specs = takes(*mask_shape, dtype="i8", name="pixel_mask") + ANY_SIZE
    (batch,) = load(tmp_path, specs)
    upper, lower = np.split(batch.feed["pixel_mask"][0], 2)
    assert upper.all() and not lower.any()
    np.testing.assert_allclose(crops(tmp_path, specs), [(0, 0, 1, 2)], atol=0.01)


def test_a_processors_other_outputs_feed_the_inputs_of_their_names(tmp_path, photos, transformers):
    transformers.SamImageProcessorPil(size={"longest_edge": 32}, pad_size=32).save_pretrained(tmp_path)
    (batch,) = load(tmp_path, takes(3, 32, 32) + takes(2, dtype="i8", name="original_sizes"))
    np.testing.assert_array_equal(batch.feed["original_sizes"], SHAPES)


# timm


@pytest.mark.parametrize(
    ("mode", "side", "resized", "corner"),
    [("center", 32, (68, 36), (18, 2)), ("squash", 32, (36, 36), (2, 2)), ("center", 40, (76, 40), (18, 0))],
)
def test_timms_config_is_followed(tmp_path, photos, mode, side, resized, corner):
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "test_input_size": [3, 40, 40], "test_crop_pct": 1.0}
    settings |= {"interpolation": "bicubic", "crop_mode": mode, "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 1]}
    config(tmp_path, {"architecture": "resnet18", "pretrained_cfg": settings}, "config.json")
    left, top = corner
    expected = photos[0].resize(resized, Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
    with no_warning():
        (image,) = pixels(tmp_path / "0.png", takes(side, side, 3), preprocessor=tmp_path)
    np.testing.assert_allclose(image, (np.asarray(expected) / 255 - settings["mean"]) / settings["std"], atol=1e-6)
