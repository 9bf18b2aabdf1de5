import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import InputSpec, batches, complete_data
from tests.data import reading
from tests.data.reading import floats, integers, tokenizer
from tests.support import build

soundfile = pytest.importorskip("soundfile")
soxr = pytest.importorskip("soxr")

RATE = 16_000
WAVE = [floats("input_values", "N", "T")]
MASK = integers("attention_mask", "N", "T")
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 2}
LOG_MEL = [floats("input_features", "N", "bins", "frames")]


def at_rate(function):
    """Gives the rate of the recordings where a test names neither a rate nor a config."""

    def call(source, specs, **options):
        if (
            not {"preprocessor", "model_folder", "sample_rate"} & options.keys()
            and not Path(source, "preprocessor_config.json").exists()
        ):
            options.setdefault("sample_rate", RATE)
        return function(source, specs, **options)

    return call


read, samples, labels = map(at_rate, (reading.read, reading.samples, reading.labels))


def noise(length, seed=0):
    """It swells, so that its frames differ."""
    return (np.random.default_rng(seed).uniform(-0.5, 0.5, length) * np.linspace(0.01, 1, length)).astype("f")


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.fixture
def record(write):
    def record_file(name, signal, rate=RATE):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, signal, rate, subtype="FLOAT" if name.endswith(".wav") else None)
        return name

    return record_file


@pytest.fixture
def config(write):
    return lambda settings: write("model/preprocessor_config.json", json.dumps(settings))


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 96_000, 6), ("mp3", 44_100, 2), ("ogg", 22_050, 2)]
)
def test_any_format_rate_and_channels_give_the_same_tone(record, suffix, rate, channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    record(f"clips/a.{suffix}", np.outer(tone(rate), gains), rate)
    (batch,) = read("clips", WAVE, sample_rate=RATE)
    assert batch.feed["input_values"].shape == (1, RATE)
    np.testing.assert_allclose(batch.feed["input_values"][0, 800:-800], tone(RATE)[800:-800], atol=0.03)


@pytest.mark.parametrize(
    ("name", "settings", "shape", "padding"),
    [
        ("Wav2Vec2", {}, ("N", "T"), True),
        ("Wav2Vec2", {"return_attention_mask": True}, ("N", "T"), True),
        ("Wav2Vec2", {"do_normalize": False, "padding_value": 1.0}, ("N", "T"), True),
        ("Whisper", {}, ("N", 80, 3000), "max_length"),
        ("Whisper", {"feature_size": 128, "chunk_length": 2}, ("N", "B", "T"), None),
        ("AST", {"max_length": 100, "num_mel_bins": 64}, ("N", "T", 64), None),
        ("Speech2Text", {}, ("N", "T", 80), True),
        ("SeamlessM4T", {"padding_value": 1.0}, ("N", "T", 160), True),
        ("Encodec", {"sampling_rate": RATE}, ("N", 1, "T"), None),  # whose framing is not known
    ],
)
def test_features_equal_those_of_transformers(record, name, settings, shape, padding):
    extractor = getattr(pytest.importorskip("transformers"), f"{name}FeatureExtractor")(**settings)
    extractor.save_pretrained("model")
    clips = [noise(12_345), noise(15_920, seed=1)]
    for index, clip in enumerate(clips):
        record(f"clips/{index}.wav", clip)
    options = {"padding": padding} if padding else {}
    if name == "Whisper":  # its mask counts frames only when it is asked for in the call
        options["return_attention_mask"] = True
    expected = extractor(clips, sampling_rate=RATE, return_tensors="np", **options)
    specs = [floats(extractor.model_input_names[0], *shape)] + [MASK] * ("attention_mask" in expected)
    (batch,) = read("clips", specs, preprocessor="model", batch_size=2)
    for spec in specs:
        np.testing.assert_allclose(batch.feed[spec.name], expected[spec.name], atol=2e-4)


def test_whisper_needs_no_pytorch(record, config):
    record("clips/a.wav", noise(RATE))
    program = (
        "import sys, numpy; sys.modules.update(torch=None); from calibrant.data import *\n"
        f"data = Data('clips', preprocessor={config(WHISPER)!r})\n"
        "print(next(batches(data, [InputSpec('x', numpy.dtype('f'), ('N', 80, 200))])).feed['x'].shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(1, 80, 200)\n"


@pytest.mark.parametrize("seed", range(4))
def test_windows_join_up_to_the_whole_recording(record, seed):
    random = np.random.default_rng(seed)
    rate = int(random.choice([8000, 22_050, 44_100, 48_000]))
    signal = noise(int(rate * random.uniform(2.2, 2.9)), seed)
    record("clips/a.wav", signal, rate)
    with pytest.warns(CalibrantWarning, match=r"longer than 1 s, such as .*a\.wav"):
        found = read("clips", [floats("x", "N", RATE, 1)], sample_rate=RATE)
    joined = np.concatenate([batch.feed["x"].ravel() for batch in found])
    expected = soxr.resample(signal, rate, RATE)
    np.testing.assert_allclose(joined, np.pad(expected, (0, 3 * RATE - len(expected))), atol=1e-4)
    assert found[1].samples[0].name.endswith("a.wav, 1.00-2.00 s")


def test_a_model_of_any_length_gets_equal_parts_of_a_long_recording(record):
    record("clips/a.wav", noise(61 * 1000), 1000)
    assert [batch.feed["input_values"].shape for batch in read("clips", WAVE, sample_rate=1000)] == [(1, 30_500)] * 2


@pytest.mark.parametrize("shape", [(1000,), (1, 1000), ("N", 1, 1000), (1, 1000, 1), (1, 1, 1, 1000)])
def test_layouts_of_a_waveform(record, shape):
    record("clips/a.wav", noise(1000))
    (batch,) = read("clips", [floats("x", *shape)])
    assert batch.feed["x"].ravel().tolist() == noise(1000).tolist()


def test_a_stereo_model_keeps_both_channels(record):
    stereo = np.stack([noise(1000), noise(1000, seed=1)])
    record("clips/a.wav", stereo.T)
    assert np.array_equal(read("clips", [floats("x", "N", 2, "T")])[0].feed["x"][0], stereo)
    assert np.array_equal(read("clips", [floats("x", "N", "T", 2)])[0].feed["x"][0], stereo.T)


def test_an_int16_input_gets_the_full_scale(record):
    record("clips/a.wav", np.tile([-1, 0.5, 1], 400))
    (batch,) = read("clips", [InputSpec("x", np.dtype("i2"), ("N", "T"))])
    assert batch.feed["x"][0, :3].tolist() == [-32768, 16384, 32767]


def test_a_fixed_batch_is_filled_with_different_clips(record):
    for index in range(2):
        record(f"clips/{index}.wav", noise(1000, index))
    (batch,) = read("clips", [floats("x", 2, 1000)])
    assert np.array_equal(batch.feed["x"], [noise(1000, 0), noise(1000, 1)])


def test_an_unknown_rate_is_refused_and_the_models_own_is_taken(record):
    record("clips/a.wav", noise(8000), 8000)
    record("clips/b.wav", noise(16_000))
    with pytest.raises(CalibrantError, match=r"--sample-rate.*--preprocessor"):
        list(batches(Data("clips"), WAVE))
    model = build("(float[N, T] x) => (float[N, T] y) { y = Relu(x) }")
    model.metadata_props.add(key="sample_rate", value="4000")
    assert calibrant.calibrate(model, "clips")["x"].count == 2 * 4000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.tsv", "file\ttext\na.wav\tone, two\nb.wav\t1984\n"),
        ("labels.tsv", "a\tone, two\nb\t1984\n"),
        ("dev.tsv", "client_id\tpath\tsentence\tup_votes\n7\ta.wav\tone, two\t2\n8\tb.wav\t1984\t3\n"),
        ("metadata.csv", 'file_name,speaker,transcription\nb.wav,x,1984\na.wav,y,"one, two"\n'),
        ("19-198.trans.txt", "a one, two\nb 1984\n"),
        ("list.txt", "clips/a.wav|one, two\nclips/b.wav|1984\n"),
        (
            "manifest.json",
            '{"audio_filepath": "/x/a.wav", "duration": 1, "text": "one, two"}\n'
            '{"audio_filepath": "/x/b.wav", "duration": 1, "text": "1984"}\n',
        ),
    ],
)
def test_transcripts_as_people_keep_them(record, write, name, content):
    for stem in "ab":
        record(f"clips/{stem}.wav", noise(1000))
    assert labels("clips", WAVE, labels=write(f"clips/{name}", content)) == ["one, two", "1984"]


def test_windows_keep_a_class_but_not_a_transcript(record, config):
    record("clips/long.wav", noise(3 * RATE))
    record("clips/short.wav", noise(RATE))
    options = {"preprocessor": config(WHISPER)}
    assert labels("clips", LOG_MEL, labels={"long": "dog bark", "short": "dog bark"}, **options) == ["dog bark"] * 3
    with pytest.warns(CalibrantWarning, match="A transcript covers a whole recording"):
        assert labels("clips", LOG_MEL, labels={"long": "a b", "short": "c d"}, **options) == [None, None, "c d"]
    read_twice = dict.fromkeys(["long", "short"], "one sentence that two speakers have read")
    assert labels("clips", LOG_MEL, labels=read_twice, **options)[:2] == [None, None]


def test_transcripts_do_not_become_the_data_of_a_model_with_a_tokenizer(record, write, config):
    record("clips/a.wav", noise(RATE))
    write("clips/transcripts.tsv", "file\ttext\na.wav\ta b\n")
    write("model/processor_config.json", json.dumps({"feature_extractor": WHISPER}))
    write("model/tokenizer.json", tokenizer().to_str())
    (batch,) = batches(complete_data(Data("clips"), Path("model")), LOG_MEL)
    assert batch.feed["input_features"].shape == (1, 80, 200)
    assert [sample.file.name for sample in samples("clips", WAVE, tokenizer="model")] == ["a.wav"]


@pytest.mark.parametrize(
    ("settings", "specs", "options", "message"),
    [
        (None, [floats("x", "N", 80, 3000)], {"sample_rate": RATE}, "If it takes spectrograms, give --preprocessor"),
        (None, WAVE, {"sample_rate": 16}, "is in Hz"),
        (WHISPER, LOG_MEL, {"sample_rate": 8000}, "takes 16000 Hz, not 8000"),
        (WHISPER, WAVE, {}, "belongs to this model"),
        (WHISPER, [floats("x", "N", 128, 200)], {}, r"has shape \(1, 80, 200\)"),
        (WHISPER | {"n_fft": 10**9}, LOG_MEL, {}, "n_fft"),
        ({"size": 224}, WAVE, {}, "not the config of an audio"),
        ({"feature_extractor_type": "OwnExtractor", "sampling_rate": RATE}, WAVE, {}, "OwnExtractor"),
    ],
)
def test_what_cannot_be_followed_is_refused(record, config, settings, specs, options, message):
    record("clips/a.wav", noise(RATE))
    with pytest.raises(CalibrantError, match=message):
        read("clips", specs, preprocessor=settings and config(settings), **options)


@pytest.mark.parametrize(
    ("signal", "message"), [(np.zeros(0), "no sound"), (noise(9), "too short"), (np.full(999, np.nan), "NaN")]
)
def test_a_useless_recording_is_named(record, signal, message):
    with pytest.raises(CalibrantError, match=rf"a\.wav .*{message}"):
        read(record("a.wav", signal), WAVE)


@pytest.mark.parametrize(("name", "kept_bytes"), [("a.wav", 20), ("a.flac", 9000), ("a.mp3", 2000), ("a.ogg", 900)])
def test_a_truncated_file_is_named(record, name, kept_bytes):
    file = Path(record(name, noise(3 * RATE)))
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(CalibrantError, match=f"{name}.*truncated"):
        read(name, WAVE)


def test_options_of_another_kind_of_data_get_a_warning(record):
    with pytest.warns(CalibrantWarning, match=r"\(mean\) have no effect.*audio"):
        read(record("a.wav", noise(1000)), WAVE, mean=[0.5], sample_rate=RATE)
    with pytest.warns(CalibrantWarning, match="sample_rate has no effect"):
        read(noise(1000)[None], WAVE, sample_rate=RATE)


def test_a_model_is_calibrated_on_a_folder_of_audio(record):
    for index in range(3):
        record(f"clips/{index}.flac", noise(2000, index), 2000)
    model = build("(float[N, 500] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=(500, 8))
    assert calibrant.calibrate(model, Data("clips", sample_rate=1000)).batches[-1].origin.endswith("1.00 s")


@pytest.mark.parametrize("codec", ["GSM610", "G721_32", "IMA_ADPCM", "ULAW"])
def test_any_stretch_of_a_telephone_recording_is_read(tmp_path, codec):
    import soundfile

    from calibrant.data.audio.decoding import open_recording, read_stretch

    file = tmp_path / "call.wav"
    soundfile.write(file, 0.3 * np.sin(np.arange(32_000) ** 1.1 / 9), 8000, codec)
    with soundfile.SoundFile(file) as sound:
        whole = sound.read(32_000, dtype="float32")
    np.testing.assert_array_equal(read_stretch(open_recording(file), 8000, 20_000, 24_000)[:, 0], whole[20_000:24_000])


def test_a_truncated_wav_is_refused_and_one_from_a_pipe_is_not(record):
    whole = Path(record("a.wav", noise(16_000))).read_bytes()
    Path("a.wav").write_bytes(whole[:20_000])
    with pytest.raises(CalibrantError, match="truncated"):
        read("a.wav", WAVE)
    size_at = whole.index(b"data") + 4
    Path("a.wav").write_bytes(whole[:size_at] + b"\xff" * 4 + whole[size_at + 4 :])
    assert read("a.wav", WAVE)


def test_floats_at_the_scale_of_integers_are_refused(record):
    with pytest.raises(CalibrantError, match="full scale"):
        read(record("a.wav", 32768 * noise(1000)), WAVE)
