"""Generated sound is judged by how it sounds."""

import numpy as np
import pytest

import calibrant
from calibrant.evaluate.tasks.task import second_run_of
from calibrant.evaluate.verdict import Verdict
from tests.evaluate.tasks.judging import judge
from tests.support import build, decibels, feeds

CLIPS = 10


def voice(seed=0, stretch=1.0, pitch=1.0, breath=0.001):
    """Each clip has eight sounds of their own pitch and loudness. `seed` changes their phases and their lengths."""
    random = np.random.default_rng(seed)
    clips = []
    for notes in np.random.default_rng(99).uniform(0.1, 1, (CLIPS, 8, 2)):
        lengths = random.multinomial(int(24_000 * stretch), np.full(8, 1 / 8))
        parts = [
            level**3 * np.hanning(length) * np.sin(pitch * tone * np.arange(length) + random.uniform(0, 6))
            for (tone, level), length in zip(notes, lengths, strict=True)
        ]
        clips.append(np.concatenate(parts))
    return (np.array(clips) + random.normal(0, breath, np.shape(clips))).astype(np.float32)


def test_another_waveform_of_the_same_sounds_is_close():
    want, got = voice(), voice(seed=1)
    assert decibels(want, got) < 0
    accuracy = judge({"audio": want}, {"audio": got})
    assert (accuracy.task.name, accuracy.verdict, accuracy.sqnr_db) == ("speech", Verdict.CLOSE, None)
    assert judge({"audio": want}, {"audio": voice(seed=1, stretch=1.02)}).verdict is Verdict.CLOSE


@pytest.mark.parametrize(
    "got",
    [voice(pitch=1.5), voice(breath=0.2), voice(stretch=0.7), 0 * voice(), np.nan * voice(), voice()[::-1]],
    ids=["pitch", "hiss", "speed", "silence", "NaN", "other words"],
)
def test_what_sounds_otherwise_is_not(got):
    assert judge({"audio": voice()}, {"audio": got}).verdict in (Verdict.DIFFERENT, Verdict.COLLAPSED)


def test_the_float_models_own_noise_is_allowed_for():
    want, again, got = (voice(seed, breath=0.1) for seed in range(3))
    assert judge({"audio": want}, {"audio": got}).verdict is not Verdict.CLOSE
    assert judge({"audio": want, second_run_of("audio"): again}, {"audio": got}).task.agreement > 0.85


def test_a_denoiser_and_a_long_embedding_keep_their_values():
    assert judge({"audio": voice()}, feed={"noisy": voice(1)}).task.name == "generic"
    assert judge({"y": voice()}).task.name == "generic"


def test_a_voice_that_draws_noise_is_run_twice():
    text = """(float[1, 16, 20] x) => (float[1, 1, L] y) {
        n = RandomNormalLike <scale = 0.3> (x) z = Add(x, n) c = ConvTranspose <strides = [256]> (z, w) y = Tanh(c) }"""
    tones = np.sin(np.outer(np.geomspace(0.05, 2, 16), np.arange(1024))) * np.hanning(1024) / 20
    model = build(text, w=tones[:, None].astype("f"))
    comparison = calibrant.compare(model, model, feeds(1, 16, 20, count=12))
    assert (comparison.task.name, "whose own noise gives" in str(comparison)) == ("speech", True)
    assert comparison.verdict not in ("different", "collapsed")
