"""An encoder with its decoder, through the public functions and commands."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import calibrant
from calibrant import CalibrantError
from calibrant.backends.onnx.seq2seq.generating import Generator
from tests.backends.onnx.seq2seq.folders import CACHES, WIDTH, Plain, clips, feed_of, prompts, write_folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("float"), "all")


@pytest.fixture(scope="module")
def result(source):
    return calibrant.quantize(source, prompts(96), eval_data=prompts(24, seed=1))


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "model"
    result.save(folder)
    return folder


def graphs_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.onnx")}


def cached_logits(folder, feed, tokens):
    """One step after another, as optimum runs them."""
    encoder, *decoders = (ort.InferenceSession(folder / name) for name in sorted(graphs_in(folder), key=len))
    states = encoder.run(None, feed)[0]
    given = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones(states.shape[:2], np.int64)}
    given |= {f"past_key_values.0.{name}": np.zeros((1, 1, 0, WIDTH), "f") for name in CACHES}
    steps = []
    for token in tokens:
        decoder = decoders[-1] if steps else decoders[0]
        given |= {"input_ids": np.array([[token]]), "use_cache_branch": np.array([bool(steps)])}
        logits, *caches = decoder.run(None, {each.name: given[each.name] for each in decoder.get_inputs()})
        given |= {f"past_key_values.0.{name}": new for name, new in zip(CACHES, caches, strict=False) if new.size}
        steps.append(logits[0, 0])
    return np.array(steps)


def decibels(want, got):
    return 10 * np.log10(np.sum(want**2) / max(np.sum((want - got) ** 2), 1e-30))


def test_the_folder_holds_the_graphs_that_run_and_says_so(source, result, saved):
    assert sorted(graphs_in(saved)) == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    assert (saved / "generation_config.json").read_text() == (source / "generation_config.json").read_text()
    assert "decoder_with_past_model.onnx" in str(result)
    assert result.comparison.quantized_bytes == pytest.approx(sum(map(len, graphs_in(saved).values())), rel=0.01)


def test_both_branches_run_on_integers_and_store_each_weight_once(result, saved):
    kernels = result.comparison.kernels
    assert len(kernels) == 2 + 11 + 9
    assert all(kernel.integer for kernel in kernels)
    # Eleven layers and the table of positions. The table of words is the head's.
    weights = onnx.load(saved / "decoder_model_merged.onnx").graph.initializer
    assert sum(len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.INT8 for tensor in weights) == 12
    assert not [
        tensor.name for tensor in weights if tensor.data_type == onnx.TensorProto.FLOAT and 96 in tensor.dims[1:]
    ]


def test_the_decoder_gets_smoothing_and_error_feedback(result):
    assert any(name.startswith("decoder:") for each in result.plan.rescalings for name in each.tensors)
    assert all("error-feedback" in layer.reason for layer in result.plan.layers)


def test_the_figures_are_those_of_the_saved_files(source, result, saved):
    sacrebleu = pytest.importorskip("sacrebleu")
    before = Plain(source)
    after = Plain(saved)
    feeds = [feed_of(text) for text in prompts(24, seed=1)]
    expected = sacrebleu.corpus_chrf(list(map(after.text, feeds)), [list(map(before.text, feeds))]).score / 100
    task = result.comparison.task
    assert (task.name, task.samples, result.comparison.data) == ("generation", 24, "held-out")
    assert task.agreement == pytest.approx(expected)
    assert 0.6 < task.agreement < 1

    texts = [(feed, before.tokens(feed)[:-1]) for feed in feeds]
    want, got = (np.concatenate([model.logits(*text) for text in texts]) for model in (before, after))
    assert result.comparison.sqnr_db == pytest.approx(decibels(want, got), abs=0.2)


@pytest.mark.parametrize("layout", ["merged", "split"])
@pytest.mark.parametrize("settings", [{}, {"method": "minmax"}, {"weights": "int4", "block_size": 16}])
def test_steps_with_a_cache_compute_what_the_first_step_does(tmp_path, layout, settings):
    source = write_folder(tmp_path / "float", layout)
    calibrant.quantize(source, prompts(48), verify=False, **settings).save(tmp_path / "out")
    feed = feed_of(prompts(1, seed=2)[0])
    tokens = [0, 40, 17, 88, 23, 61]
    stepwise = cached_logits(tmp_path / "out", feed, tokens)
    assert decibels(Plain(tmp_path / "out").logits(feed, tokens), stepwise) > 40  # a last bit can change a code
    assert 10 < decibels(Plain(source).logits(feed, tokens), stepwise) < 40


def test_ranges_come_from_every_step_of_the_generated_texts(source):
    feeds = [feed_of(text) for text in prompts(16)]
    stats = calibrant.calibrate(source, feeds)
    plain = Plain(source)
    logits = np.concatenate([plain.logits(feed, plain.tokens(feed)[:-1]) for feed in feeds])
    seen = stats["decoder:logits"]
    assert seen.count == logits.size
    assert (seen.min_val, seen.max_val) == pytest.approx((logits.min(), logits.max()), abs=1e-4)


def test_the_encoder_can_be_used_with_the_float_decoder(source, saved):
    feed = feed_of("w9 w20 w31 w77")
    want, got = (ort.InferenceSession(folder / "encoder_model.onnx").run(None, feed)[0] for folder in (source, saved))
    assert decibels(want, got) > 25


def test_a_plan_and_statistics_give_the_same_files(source, result, saved, tmp_path):
    result.plan.save(tmp_path / "model.plan")
    calibrant.quantize(source, plan=tmp_path / "model.plan").save(tmp_path / "replayed")
    assert graphs_in(tmp_path / "replayed") == graphs_in(saved)
    shards = [calibrant.calibrate(source, prompts(96), shard=(index, 2)) for index in (1, 2)]
    assert calibrant.quantize(source, stats=shards[0].merge(shards[1]), verify=False).plan == result.plan


def test_one_budget_covers_both_parts(source, result):
    goal = result.comparison.sqnr_db + 15
    wider = calibrant.quantize(source, prompts(96), min_sqnr=goal)
    assert wider.budget_met
    assert wider.comparison.sqnr_db >= goal
    widened = {layer.name.partition(":")[0] for layer in wider.plan.layers if "budget" in layer.reason}
    assert widened == {"encoder", "decoder"}
    coarse = {"weights": "int4", "block_size": 32}
    assert calibrant.quantize(source, prompts(48), **coarse).comparison.task.agreement < 0.8
    assert calibrant.quantize(source, prompts(48), max_drop=0.2, **coarse).comparison.task.agreement >= 0.8
    assert calibrant.quantize(source, prompts(24), max_size=1000, verify=False).budget_met is False


def test_speech_is_judged_by_its_word_error_rate(tmp_path):
    jiwer = pytest.importorskip("jiwer")
    source = write_folder(tmp_path / "float", "no cache", hears=True)
    spoken = clips(16, seed=1)
    labels = [f"w7 {Plain(source).text(feed)}" for feed in spoken]
    result = calibrant.quantize(source, clips(32), eval_data=spoken, labels=labels, weights="int4", block_size=16)
    result.save(tmp_path / "out")
    task = result.comparison.task
    assert (task.name, task.metric) == ("transcription", "word error rate")
    for rate, folder in ((task.float, source), (task.quantized, tmp_path / "out")):
        assert rate == pytest.approx(jiwer.wer(labels, list(map(Plain(folder).text, spoken))))
    assert task.quantized > task.float


def test_compare_reports_the_texts_that_changed_most(source, result, saved, tmp_path, cli):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts(24, seed=1)))
    run = cli("compare", source, saved, "--data", tmp_path / "prompts.txt", "--report", tmp_path / "r.html", "--json")
    compared = json.loads(run.out)
    assert compared["task"]["agreement"] == result.comparison.task.agreement
    worst = compared["worst_samples"][0]
    assert worst["float"] != worst["quantized"]
    page = (tmp_path / "r.html").read_text()
    assert "<mark>w" in page
    assert "<title>decoder:" in page
    result.report(tmp_path / "private.html", samples=False)
    assert "<mark>" not in (tmp_path / "private.html").read_text()


def test_inspect_lists_the_names_that_rules_match(source, cli):
    listed = [layer["name"] for layer in json.loads(cli("inspect", source, "--json").out)["layers"]]
    plan = calibrant.quantize(source, prompts(16), exclude=["encoder:*", listed[-1]], verify=False).plan
    assert [layer.name for layer in plan.layers if layer.excluded] == [*listed[:2], listed[-1]]


def test_decoders_with_different_weights_are_refused(tmp_path):
    path = write_folder(tmp_path, "split") / "decoder_with_past_model.onnx"
    model = onnx.load(path)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "wo")
    weight.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weight), "wo"))
    onnx.save(model, path)
    with pytest.raises(CalibrantError, match="has weights that the decoder's first step lacks"):
        calibrant.quantize(tmp_path, prompts(8), verify=False)


def test_a_first_step_without_a_causal_mask_is_refused(tmp_path):
    path = write_folder(tmp_path, "split") / "decoder_model.onnx"
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "LessOrEqual").input[1] = "total"
    onnx.save(model, path)
    with pytest.raises(CalibrantError, match="lets a token see those after it"):
        calibrant.quantize(tmp_path, prompts(8), verify=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "tensorrt"}, "each of its files alone"),
        ({"metric": lambda session: 1.0, "max_drop": 0.1}, "Give max_drop alone"),
        ({"executor": ThreadPoolExecutor(1)}, "--shard"),
        ({"task": "detection"}, "does not fit this model"),
    ],
)
def test_what_cannot_be_done_is_refused_with_a_remedy(source, settings, message):
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(source, prompts(8), **settings)


def test_no_one_file_holds_the_result(result, tmp_path):
    with pytest.raises(CalibrantError, match="as a folder"):
        result.save(tmp_path / "model.onnx")


def test_each_calibration_text_is_generated_once(source, monkeypatch):
    """Observing, the estimate of sensitivity and the walk all need it."""
    generated = []
    generate = Generator.generate

    def counted(self, encoded, kept_steps=0):
        generated.append(len(encoded.states))
        return generate(self, encoded, kept_steps)

    monkeypatch.setattr(Generator, "generate", counted)
    calibrant.quantize(source, prompts(24), max_size=1, verify=False)
    assert 0 < sum(generated) <= 24
