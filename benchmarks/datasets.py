"""Calibration and evaluation batches for each benchmark model. The two never share a sample."""

import csv
from pathlib import Path

import numpy as np

from benchmarks import audio
from benchmarks.models import CACHE, DATA, MODELS

BATCH, CALIBRATION_SAMPLES, TOKENS, WINDOW = 8, 128, 64, 512
CALIBRATION_WINDOWS, EVALUATION_WINDOWS = 32, 16
PHOTO_TASKS = ("imagenet", "image-tokens", "detection", "face-maps")
UNSEEN = 200  # samples, of which the worst is reported
EVALUATION_PHOTOS = {"resnet50": 500, "efficientnet": 500}


def table(path):
    with (DATA / path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def calibration_folder(name, samples=CALIBRATION_SAMPLES):
    """One .npz a batch, written on first use."""
    folder = CACHE / f"{name}-calibration-{samples}"
    if not folder.is_dir():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for index, batch in enumerate(_calibration(name, samples)):
            np.savez(partial / f"{index:03}.npz", **batch)
        partial.rename(folder)
    return folder


def read_folder(folder):
    return (dict(np.load(file)) for file in sorted(Path(folder).glob("*.npz")))


def evaluation(name):
    """Batches, and the labels that `score` needs."""
    task = MODELS[name][1]
    if task in audio.TASKS:
        return list(audio.TASKS[task]("evaluation")), None
    if task in PHOTO_TASKS:
        rows = table("photos/labels.tsv")[-EVALUATION_PHOTOS.get(name, UNSEEN) :]
        return list(photos(name, rows)), np.array([int(row["label"]) for row in rows])
    if task == "sst2":
        rows = table("sst2/dev.tsv")
        return list(_texts(name, [row["sentence"] for row in rows])), np.array([int(row["label"]) for row in rows])
    if task == "stsb":
        rows = table("stsb/test.tsv")
        sentences = [row[column] for row in rows for column in ("sentence1", "sentence2")]
        return list(_texts(name, sentences)), np.array([float(row["score"]) for row in rows])
    return list(_windows(name, "wiki.test.raw", EVALUATION_WINDOWS)), None


def latency_feed(name, tokens=128):
    batch = next(read_folder(calibration_folder(name)))
    if "input_ids" not in batch:
        return {key: value[:1] for key, value in batch.items()}
    ids = np.resize(batch["input_ids"][batch["input_ids"] > 1], (1, tokens))
    return {key: ids if key == "input_ids" else np.ones_like(ids) for key in batch}


def photos(name, rows):
    from PIL import Image

    (input_name,) = _input_names(name)
    if name == "yolov5n":
        yield from ({input_name: pixels / 255} for pixels in resized_photos((640, 640), rows))
        return
    mean, std = ((0.5,) * 3,) * 2 if name == "vit" else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    for start in range(0, len(rows), BATCH):
        files = [DATA / "photos" / row["file"] for row in rows[start : start + BATCH]]
        pixels = np.stack([np.asarray(Image.open(file).crop((16, 16, 240, 240))) for file in files])
        yield {input_name: ((pixels / 255 - mean) / std).astype(np.float32).transpose(0, 3, 1, 2).copy()}


def _input_names(name):
    import onnx

    if not MODELS[name][0].endswith(".onnx"):
        return ["pixel_values"]
    return [value.name for value in onnx.load(DATA / "onnx_models" / MODELS[name][0]).graph.input]


def resized_photos(size, rows):
    from PIL import Image

    for row in rows:
        yield np.asarray(Image.open(DATA / "photos" / row["file"]).resize(size), np.float32).transpose(2, 0, 1)[None]


def _calibration(name, samples):
    task = MODELS[name][1]
    if task in audio.TASKS:
        return audio.TASKS[task]("calibration")
    if task in PHOTO_TASKS:
        return photos(name, table("photos/labels.tsv")[:samples])
    if task == "wikitext":
        return _windows(name, "wiki.valid.raw", CALIBRATION_WINDOWS)
    if task == "sst2":
        return _texts(name, [row["sentence"] for row in table("sst2/train.tsv")[:samples]], TOKENS)
    tested = {row[column] for row in table("stsb/test.tsv") for column in ("sentence1", "sentence2")}
    sentences = [row["sentence1"] for row in table("stsb/dev.tsv") if row["sentence1"] not in tested]
    return _texts(name, sentences[:: len(sentences) // samples][:samples], TOKENS)


def tokenizer(name):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "distilbert/distilbert-base-uncased" if name == "distilbert" else MODELS[name][0]
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def _texts(name, sentences, length=None):
    encoder = tokenizer(name)
    encoder.enable_truncation(TOKENS)
    encoder.enable_padding(length=length, pad_id=encoder.token_to_id("<pad>") or 0)
    for start in range(0, len(sentences), BATCH):
        encoded = encoder.encode_batch(sentences[start : start + BATCH])
        yield {
            "input_ids": np.array([entry.ids for entry in encoded]),
            "attention_mask": np.array([entry.attention_mask for entry in encoded]),
        }


def _windows(name, file, count):
    """Spread evenly over the file, so that they come from many articles."""
    ids = tokenizer(name).encode((DATA / "wikitext2" / file).read_text(encoding="utf-8")).ids
    for start in np.linspace(0, len(ids) - WINDOW, count).astype(int):
        yield {"input_ids": np.array([ids[start : start + WINDOW]])}
