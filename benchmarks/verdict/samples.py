"""Inputs for the models that the leaderboard does not have. Each function gives `count` of them from the `first` on."""

import json
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks import datasets
from benchmarks.measuring import session
from benchmarks.models import DATA

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


@cache
def _photo_files():
    return [DATA / "photos" / row["file"] for row in datasets.table("photos/labels.tsv")]


def photos(first, count, size):
    """RGB from 0 to 255, channels last. Past the thousandth they come round again, as random crops."""
    for index in range(first, first + count):
        photo = Image.open(_photo_files()[index % 1000]).convert("RGB")
        if index >= 1000:
            left, top = np.random.default_rng(index).integers(0, 96, 2).tolist()
            photo = photo.crop((left, top, left + 160, top + 160))
        yield np.asarray(photo.resize(size), np.float32)[None]


def digits(first, count):
    """Printed digits from 0 to 1, turned, moved and speckled, so that some are close calls."""
    for index in range(first, first + count):
        random = np.random.default_rng(index)
        font = ImageFont.load_default(int(random.integers(36, 52)))
        image = Image.new("L", (56, 56))
        place = tuple((28 + random.normal(0, 3, 2)).tolist())
        ImageDraw.Draw(image).text(
            place, str(random.integers(10)), 255, font, "mm", stroke_width=int(random.integers(3))
        )
        pixels = np.asarray(image.rotate(random.normal(0, 15)).resize((28, 28)), np.float32) / 255
        yield np.clip(pixels + random.normal(0, 0.05, pixels.shape), 0, 1).astype(np.float32)[None]


def text_lines(first, count):
    """Printed sentences from -1 to 1, of which half are upside down."""
    for index, row in enumerate(datasets.table("stsb/test.tsv")[first : first + count], first):
        image = Image.new("RGB", (192, 48), "white")
        ImageDraw.Draw(image).text((2, 8), row["sentence1"][index % 7 :], "black", ImageFont.load_default(28))
        yield (np.asarray(image.rotate(180 * (index % 2)), np.float32) / 127.5 - 1).transpose(2, 0, 1)[None]


def _speech(index):
    import soundfile

    files = sorted((DATA / "librispeech").rglob("*.flac"))
    return soundfile.read(files[index % len(files)], dtype="float32")[0]


def streamed(path, first, count, feeds_of):
    """For a model whose second output is its next state: one call from each clip, with the state that it has there."""
    model = session(path)
    state_name = model.get_inputs()[1].name
    for index in range(first, first + count):
        feeds = feeds_of(_speech(index))
        state = feeds[0][state_name]
        for feed in feeds[: np.random.default_rng(index).integers(1, len(feeds))]:
            feed[state_name] = state
            state = model.run(None, feed)[1]
        yield feed


def silero_feeds(clip):
    state = np.zeros((2, 1, 128), np.float32)
    starts = range(0, min(len(clip), 32_000) - 576, 512)
    return [{"input": clip[None, start : start + 576], "state": state, "sr": np.array(16_000)} for start in starts]


def dtln_feeds(clip):
    starts = range(0, min(len(clip), 32_000) - 512, 128)
    spectra = [np.abs(np.fft.rfft(clip[start : start + 512])).astype(np.float32) for start in starts]
    return [{"input_2": each[None, None], "input_3": np.zeros((1, 2, 128, 2), np.float32)} for each in spectra]


def piper_path():
    from huggingface_hub import hf_hub_download

    hf_hub_download(PIPER[0], PIPER[1] + ".json")
    return hf_hub_download(*PIPER)


def spoken_sentences(first, count):
    return [row["sentence1"] for row in datasets.table("stsb/dev.tsv")[::7][first : first + count]]


def phonemes(first, count):
    """With the voice's own noise."""
    from piper.phoneme_ids import phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    with open(piper_path() + ".json", encoding="utf-8") as file:  # noqa: PTH123
        config = json.load(file)
    settings = config["inference"]
    scales = np.float32([settings["noise_scale"], settings["length_scale"], settings["noise_w"]])
    phonemizer = EspeakPhonemizer()
    for sentence in spoken_sentences(first, count):
        ids = phonemes_to_ids(phonemizer.phonemize("en-us", sentence)[0], config["phoneme_id_map"])
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
