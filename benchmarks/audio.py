"""Batches for the audio models. Each function takes "calibration" or "evaluation", which share no recording."""

import numpy as np

from benchmarks.models import DATA, MODELS, SPEECH_SAMPLES

CLIPS = {"calibration": 40, "evaluation": 50}
SONGS = {"calibration": "vocadito_14.wav", "evaluation": "vocadito_10.wav"}
NOTE_WINDOW = 43_844  # samples at 22,050 Hz


def _clips(part):
    import soundfile

    files = sorted((DATA / "librispeech" / part).glob("*.flac"))
    for index in np.linspace(0, len(files) - 1, CLIPS[part]).astype(int):
        yield soundfile.read(files[index], dtype="float32")[0]


def waveforms(part):
    for clip in _clips(part):
        start = np.resize(clip, SPEECH_SAMPLES)
        yield {"input_values": ((start - start.mean()) / start.std())[None]}


def spectrograms(part):
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor.from_pretrained(MODELS["whisper"][0])
    for clip in _clips(part):
        yield {"input_features": extractor(clip, sampling_rate=16_000, return_tensors="np")["input_features"]}


def singing(part):
    import soundfile
    from scipy.signal import resample_poly

    song = resample_poly(soundfile.read(DATA / "vocadito" / SONGS[part], dtype="float32")[0], 1, 2)
    for start in range(0, len(song) - NOTE_WINDOW, NOTE_WINDOW // 8):
        yield {"serving_default_input_2:0": song[None, start : start + NOTE_WINDOW, None].astype(np.float32)}


TASKS = {"speech": waveforms, "speech-features": spectrograms, "notes": singing}
