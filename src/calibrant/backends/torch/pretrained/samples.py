"""Makes up inputs of several sizes for a model. The first is traced, and the others check the export.

An axis whose size differs between them is left free. Images and sound go through the model's own processor, so a model
that resizes every image to one size gets that size, and one that keeps proportions gets free axes.
"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from calibrant.data.model_config import read_model_config
from calibrant.errors import CalibrantError
from calibrant.hub import ModelFolder

Inputs = dict[str, Any]
"""The arguments of one call: tensors, and for a cache, lists and dicts of them."""

# PyTorch takes a traced size of 0 or 1 for a constant, so a batch of 1 can only check.
BATCH_SIZES = (3, 1, 2)
_PHOTOS = (2, 1, 3)  # beside those numbers of texts
_TEXT_LENGTHS = (7, 4, 140)  # the last passes 128, a common width of local attention
_IMAGE_SIZES = ((240, 320), (300, 260), (224, 224))
_SECONDS = (1.0, 0.6, 1.7)
_USUAL_SAMPLE_RATE = 16000
_MODALITIES = ({"input_ids"}, {"pixel_values"}, {"input_values", "input_features"})


def samples_for(model: Any, folder: ModelFolder) -> list[Inputs]:
    """One set of inputs for each of `BATCH_SIZES`. For an encoder-decoder model they are the encoder's."""
    accepted = set(inspect.signature(model.forward).parameters)
    is_multimodal = sum(bool(names & accepted) for names in _MODALITIES) > 1
    match model.main_input_name:
        case _ if embeds_photos_and_texts(model):
            samples = _photos_and_texts(model.config, folder)
        case "input_ids" if not is_multimodal:
            samples = _texts(model.config, folder)
        case "pixel_values" if not is_multimodal:
            samples = _images(model.config, folder)
        case "input_values" | "input_features" if not is_multimodal:
            samples = _sounds(folder)
        case _:
            raise CalibrantError(
                f"{folder.name} is a {type(model).__name__}, and only models that read one of text, images and sound, "
                "or embed photos and texts as CLIP does, are exported. Export it to ONNX yourself, or pass the "
                "module and its inputs in Python."
            )
    return [{name: tensor for name, tensor in sample.items() if name in accepted} for sample in samples]


def embeds_photos_and_texts(model: Any) -> bool:
    is_two_towers = all(hasattr(model, part) for part in ("text_model", "vision_model", "logit_scale"))
    return is_two_towers and "spatial_shapes" not in inspect.signature(model.forward).parameters


def random_tokens(config: Any, batch_size: int, length: int) -> torch.Tensor:
    """Ids from the upper half of the vocabulary, but for its end, since special tokens lie at either end."""
    vocabulary = config.get_text_config(decoder=True).vocab_size
    ids = np.random.default_rng(length).integers(vocabulary // 2, vocabulary * 3 // 4 + 1, (batch_size, length))
    return torch.from_numpy(ids)


def _texts(config: Any, folder: ModelFolder) -> list[Inputs]:
    longest = read_model_config(folder.path).max_positions or max(_TEXT_LENGTHS)
    has_segments = getattr(config, "type_vocab_size", 0) > 1 or config.model_type == "xlnet"
    samples = []
    for batch_size, wanted in zip(BATCH_SIZES, _TEXT_LENGTHS, strict=True):
        length = min(wanted, longest)
        ids = random_tokens(config, batch_size, length)
        if config.is_encoder_decoder and isinstance(config.eos_token_id, int):
            ids[:, -2] = config.eos_token_id  # where the classifiers of BART and T5 read their answer
        sample = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        sample["attention_mask"][1:, -1] = 0
        if has_segments:
            sample["token_type_ids"] = torch.zeros_like(ids)
            sample["token_type_ids"][:, length // 2 :] = 1
        samples.append(sample)
    return samples


def _photos_and_texts(config: Any, folder: ModelFolder) -> list[Inputs]:
    """The numbers of photos and of texts are free of each other. SigLIP reads its full length, and has no mask."""
    text_config = config.text_config
    is_padded_in_full = config.model_type.startswith("siglip")
    samples = []
    for texts, photos in zip(_texts(text_config, folder), _images(config.vision_config, folder, _PHOTOS), strict=True):
        ids = texts["input_ids"]
        if is_padded_in_full:
            texts = {"input_ids": random_tokens(text_config, len(ids), text_config.max_position_embeddings)}
        elif isinstance(text_config.eos_token_id, int) and text_config.eos_token_id < text_config.vocab_size:
            ids[:, -2] = text_config.eos_token_id  # where CLIP reads a text's vector
        samples.append({"input_ids": texts["input_ids"], **photos, **texts})
    return samples


def _images(config: Any, folder: ModelFolder, counts: tuple[int, ...] = BATCH_SIZES) -> list[Inputs]:
    encoder = getattr(config, "encoder", config)
    channels = getattr(encoder, "num_channels", 3)
    random = np.random.default_rng(0)
    if not _has_processor(folder) and "pretrained_cfg" not in folder.config:
        fixed = getattr(encoder, "image_size", None)
        sizes = [np.broadcast_to(fixed or size, 2) for size in _IMAGE_SIZES]
        shapes = [(count, channels, *size) for count, size in zip(counts, sizes, strict=True)]
        return [{"pixel_values": torch.from_numpy(random.standard_normal(shape, np.float32))} for shape in shapes]

    processor = transformers.AutoImageProcessor.from_pretrained(folder.path, trust_remote_code=False)
    samples = []
    for count, size in zip(counts, _IMAGE_SIZES, strict=True):
        noise = random.integers(0, 256, (count, *size, channels), np.uint8)
        samples.append(dict(processor([Image.fromarray(image.squeeze()) for image in noise], return_tensors="pt")))
    return samples


def _sounds(folder: ModelFolder) -> list[Inputs]:
    if _has_processor(folder):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder.path, trust_remote_code=False)
    else:
        extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=_USUAL_SAMPLE_RATE)
    rate = extractor.sampling_rate
    random = np.random.default_rng(0)
    samples = []
    for count, seconds in zip(BATCH_SIZES, _SECONDS, strict=True):
        clips = list(0.1 * random.standard_normal((count, int(seconds * rate)), np.float32))
        sample = dict(extractor(clips, sampling_rate=rate, return_tensors="pt"))
        if "attention_mask" in sample:
            sample["attention_mask"] = sample["attention_mask"].long()  # as optimum's exports take it
        samples.append(sample)
    return samples


def _has_processor(folder: ModelFolder) -> bool:
    return any(folder.read_config(name) for name in ("preprocessor_config.json", "processor_config.json"))
