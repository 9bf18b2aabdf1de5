"""Models that hand their state in and out, and the data that they get."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.data import Data, batches
from calibrant.errors import CalibrantError, CalibrantWarning
from tests.support import build, decibels, normal

WEIGHTS = {"w": normal(16, 16, scale=0.25), "head": normal(16, 8, seed=1, scale=0.25)}


def leaky_sum(given="state", result="state_out"):
    """Its state settles at twenty times the size that it has after the first call."""
    return build(
        f"""(float[1, 16] x, float[1, 16] {given}) => (float[1, 8] y, float[1, 16] {result}) {{
            product = MatMul(x, w)
            frame = Relu(product)
            faded = Mul({given}, decay)
            {result} = Add(faded, frame)
            y = MatMul({result}, head)
        }}""",
        decay=np.array(0.95, np.float32),
        **WEIGHTS,
    )


def streamed(model, frames, given="state"):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    state = np.zeros((1, 16), np.float32)
    outputs = []
    for frame in frames:
        y, state = session.run(None, {"x": frame, given: state})
        outputs.append(y)
    return np.concatenate(outputs)


def states_of(text, **weights):
    return {
        spec.name: (spec.state.output, spec.state.is_certain)
        for spec in load(build(text, **weights)).specs
        if spec.state
    }


@pytest.mark.parametrize("form", ["one array", "recordings", "frames", "frames with zeros"])
@pytest.mark.parametrize("names", [("state", "state_out"), ("input_3", "stack_2")], ids="-".join)
def test_ranges_and_the_verdict_come_from_streams(form, names):
    model = leaky_sum(*names)
    frames = normal(200, 1, 16)
    data = {
        "one array": frames,
        "recordings": list(frames.reshape(2, 100, 16)),
        "frames": list(frames),
        "frames with zeros": [{"x": frame, names[0]: np.zeros((1, 16), np.float32)} for frame in frames],
    }[form]
    result = calibrant.quantize(model, data, method="minmax", task="generic")
    is_a_stream = form != "frames with zeros" or names[0] == "state"
    assert ("state" in dict(result.comparison.facts)) == is_a_stream
    unseen = normal(100, 1, 16, seed=1)
    assert (decibels(streamed(model, unseen, names[0]), streamed(result.model, unseen, names[0])) > 25) == is_a_stream


def test_the_quantized_model_is_verified_on_its_own_state():
    model = leaky_sum()
    result = calibrant.quantize(model, normal(200, 1, 16), verify=False)
    frames = normal(150, 1, 16, seed=2)
    comparison = calibrant.compare(model, result, frames, task="generic")
    want, got = (streamed(each, frames).ravel().astype(np.float64) for each in (model, result.model))
    assert [output.name for output in comparison.outputs] == ["y"]
    assert comparison.outputs[0].cosine == pytest.approx(
        want @ got / np.linalg.norm(want) / np.linalg.norm(got), abs=1e-8
    )


def test_streams_give_the_same_statistics_on_an_executor(tmp_path):
    for index in range(4):
        np.save(tmp_path / f"{index}.npy", normal(30, 16, seed=index))
    here = calibrant.calibrate(leaky_sum(), tmp_path)
    with ThreadPoolExecutor(2) as executor:
        there = calibrant.calibrate(leaky_sum(), tmp_path, executor=executor)
    assert here["state"].count == 4 * 30 * 16
    assert (there["state"].max_val, there["state"].count) == (here["state"].max_val, here["state"].count)


def test_files_with_several_calls_are_recordings_and_single_calls_follow_each_other(tmp_path):
    for name, calls in zip("abcde", (1, 1, 3, 1, 2), strict=True):
        np.save(tmp_path / f"{name}.npy", normal(calls, 16))
    found = [batch.passage for batch in batches(Data(tmp_path), load(leaky_sum()).specs)]
    assert [(len(passage.recording), passage.start) for passage in found] == [
        *((2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (1, 0), (2, 0), (2, 1))
    ]


def test_with_many_recordings_each_is_one_sample():
    found = list(batches(Data([normal(5, 16, seed=seed) for seed in range(100)]), load(leaky_sum()).specs))
    assert {(batch.record.samples, len(batch.passage.calls)) for batch in found} == {(1, 5)}


def test_an_lstms_states_are_told_apart_without_names():
    text = """(float[1, 1, 4] x, float[1, 1, 8] a, float[1, 1, 8] b)
        => (float[1, 1, 1, 8] y, float[1, 1, 8] q, float[1, 1, 8] p) {
        y, p, q = LSTM<hidden_size = 8>(x, w, r, "", "", a, b)
    }"""
    assert states_of(text, w=normal(1, 32, 4), r=normal(1, 32, 8)) == {"a": ("p", True), "b": ("q", True)}


@pytest.mark.parametrize(
    ("given", "result"), [("state", "stateN"), ("h0", "hn"), ("r1i", "r1o"), ("in_cache_2", "new_cache_2")]
)
def test_usual_names_of_states(given, result):
    (state,) = [spec.state for spec in load(leaky_sum(given, result)).specs if spec.state]
    assert (state.output, state.is_certain) == (result, True)


def test_a_forgotten_input_is_not_taken_for_a_state():
    model = build("(float[1, 16] x, float[1, 16] other) => (float[1, 16] y) { y = Add(x, other) }")
    with pytest.raises(CalibrantError, match="lacks the model's input 'other'"):
        calibrant.quantize(model, [{"x": normal(1, 16)}])


def listening(shape, further=""):
    return load(
        build(
            f"""(float[{shape}] x, float[2, N, 4] state{further}) => (float[{shape}] y, float[2, N, 4] stateN) {{
                y = Relu(x)
                stateN = Relu(state)
            }}"""
        )
    ).specs


@pytest.fixture
def sound(tmp_path):
    samples = normal(4000, scale=0.1)
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", samples, 16_000, subtype="FLOAT")
    return samples


def calls_for(data, specs):
    return [call.feed for call in next(batches(data, specs)).passage.recording]


def test_a_model_that_is_told_its_rate_gets_frames_with_their_context(sound, tmp_path):
    with pytest.warns(CalibrantWarning, match="frames of 576 samples, one every 512"):
        calls = calls_for(Data(tmp_path), listening("N, L", ", int64 sr"))
    assert (len(calls), calls[1]["sr"], calls[1]["state"].shape) == (8, 16_000, (2, 1, 4))
    np.testing.assert_array_equal(calls[0]["x"][0], np.pad(sound[:512], (64, 0)))
    np.testing.assert_array_equal(calls[1]["x"][0], sound[448:1024])


def test_a_model_with_the_bins_of_a_spectrum_gets_its_magnitudes(sound, tmp_path):
    calls = calls_for(Data(tmp_path, sample_rate=16_000), listening("1, 1, 257"))
    np.testing.assert_allclose(calls[5]["x"][0, 0], np.abs(np.fft.rfft(sound[256:768])), atol=1e-5)


def test_frames_can_be_set(sound, tmp_path):
    calls = calls_for(Data(tmp_path, sample_rate=16_000, frame_length=400, hop_length=160), listening("N, L"))
    np.testing.assert_array_equal(calls[4]["x"][0], sound[400:800])
    with pytest.raises(CalibrantError, match="takes frames of 320 samples"):
        calls_for(Data(tmp_path, sample_rate=16_000, frame_length=400), listening("1, 320"))


@pytest.mark.parametrize("name", ["silero_vad", "dtln_1"])
def test_real_models_from_a_folder_of_audio(name, shared):
    clips = sorted((shared / "data" / "librispeech" / "calibration").glob("*.flac"))[::12]
    path = shared / "data" / "onnx_models" / f"{name}.onnx"
    result = calibrant.quantize(path, Data(clips, sample_rate=16_000), workers=1)
    assert "feeds" in dict(result.comparison.facts)["state"]
    assert result.comparison.sqnr_db > 15
