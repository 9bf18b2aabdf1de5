import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.backends.onnx.load import load
from calibrant.data import batches
from calibrant.data.split import Split
from calibrant.evaluate.metrics import OutputComparison
from calibrant.evaluate.timing import Latency, TimedCall
from calibrant.graph.jobs import verification
from calibrant.graph.jobs.evidence import Evidence
from calibrant.graph.targets import ONNXRUNTIME
from tests.support import build, decibels, feeds, mlp, normal, session, strict_json, token_feeds, transformer


def log_softmax(logits):
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_figures_match_numpy():
    data = feeds(16, 32)
    quantized = calibrant.quantize(mlp(), data, weights="int4", method="minmax")
    want, got = (np.concatenate([session(m).run(None, feed)[0] for feed in data]) for m in (mlp(), quantized))
    comparison = calibrant.compare(mlp(), quantized, data)
    output = comparison.outputs[0]
    assert (output.sqnr_db, output.cosine, output.top1_agreement, output.kl_divergence) == pytest.approx(
        (
            decibels(want, got),
            np.sum(want * got) / np.linalg.norm(want) / np.linalg.norm(got),
            np.mean(want.argmax(1) == got.argmax(1)),
            np.mean(np.sum(np.exp(log_softmax(want)) * (log_softmax(want) - log_softmax(got)), 1)),
        ),
        rel=1e-3,
    )
    assert comparison.samples == 192
    assert comparison.quantized_bytes == pytest.approx(quantized.model.ByteSize(), rel=0.03)


def test_perplexity_is_of_the_next_real_token():
    model = build(
        "(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 200] logits)"
        "{ logits = Gather(w, input_ids) }",
        w=normal(200, 200),
    )
    feed = token_feeds()[0]
    losses = -np.take_along_axis(
        log_softmax(session(model).run(None, feed)[0])[:, :-1], feed["input_ids"][:, 1:, None], 2
    )
    expected = np.exp(losses[feed["attention_mask"][:, 1:] == 1].mean())
    assert calibrant.compare(model, model, [feed]).outputs[0].float_perplexity == pytest.approx(expected, rel=1e-4)
    assert (
        calibrant.compare(transformer(), transformer(), [feed]).outputs[0].float_perplexity is None
    )  # it is not causal


def test_every_figure_says_where_it_comes_from():
    many, few = feeds(16, 32, count=16), feeds(2, 32, count=8)
    held = calibrant.quantize(mlp(), iter(many))
    assert (held.comparison.data, held.comparison.samples, len(held.stats.batches)) == ("held-out", 80, 11)
    small = calibrant.quantize(mlp(), iter(few))
    assert (small.comparison.data, len(small.stats.batches)) == ("calibration", 8)
    assert calibrant.quantize(mlp(), few, eval_data=few).comparison.data == "calibration"
    apart = calibrant.quantize(mlp(), many, eval_data=iter(feeds(16, 32, count=70, seed=1)))
    assert (apart.comparison.data, apart.comparison.samples, len(apart.stats.batches)) == ("held-out", 70 * 16, 16)
    unverified = calibrant.quantize(mlp(), many, verify=False).comparison
    assert (unverified.data, unverified.fusion, unverified.sqnr_db, unverified.speedup) == ("not measured",) * 2 + (
        None,
        None,
    )


def test_a_new_nan_is_a_collapse():
    text = "(float[N, 4] x) => (float[N, 4] y) {{ y = {}(x) }}"
    with pytest.warns(CalibrantWarning, match="COLLAPSED"):
        calibrant.compare(build(text.format("Abs")), build(text.format("Sqrt")), feeds(8, 4))


def test_a_slower_model_gets_a_warning():
    def warnings(after):
        latency = Latency(TimedCall.BATCH, 1.0, after, 1 / after, 1 / after)
        return calibrant.Comparison("m", "onnxruntime", 4, 1, latencies=[latency]).warnings

    assert (warnings(0.5), "SLOWER THAN FLOAT: 0.50" in warnings(2.0)[0]) == ([], True)


def test_another_tools_integer_operators_are_audited(tmp_path):
    onnx.save(transformer(), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "dynamic.onnx")
    kernels = calibrant.compare(tmp_path / "float.onnx", tmp_path / "dynamic.onnx", token_feeds()).kernels
    assert sorted(kernel.integer for kernel in kernels) == [False] + [True] * 5


def test_models_with_other_outputs_are_refused():
    with pytest.raises(CalibrantError, match="lacks the output 'logits'"):
        calibrant.compare(mlp(), build("(float[N, 32] x) => (float[N, 32] y) { y = Relu(x) }"), feeds(4, 32))


def test_a_model_that_draws_random_numbers_is_pointed_out():
    text = "(float[N, 32] x) => (float[N, 8] y) { m = MatMul(x, w) noise = RandomNormalLike(m) y = Add(m, noise) }"
    with pytest.warns(CalibrantWarning, match="NOT MEASURED: the float model draws random numbers"):
        calibrant.quantize(build(text, w=(32, 8)), feeds(16, 32))


def test_the_logits_are_listed_before_many_worse_outputs():
    caches = [OutputComparison(f"present.{index}", 20.0 + index, 0.99) for index in range(9)]
    logits = OutputComparison("logits", 40.0, 0.99, 0.9, 0.01, 20.0, 20.5)
    lines = str(calibrant.Comparison("m", "onnxruntime", 4, 1, outputs=[*caches, logits])).splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["logits", "present.0", "present.1"]


def test_labels_give_the_metric_and_must_fit():
    data = feeds(16, 32, count=4)
    labels = np.concatenate([session(mlp()).run(None, feed)[0].argmax(1) for feed in data])
    comparison = calibrant.compare(mlp(), mlp(w3=normal(48, 10)), data, labels=labels)
    task = strict_json(json.dumps(comparison.to_dict()))["task"]
    assert list(task) == ["name", "metric", "samples", "agreement", "float", "quantized", "interval"]
    assert (task["float"], task["quantized"], comparison.to_dict()["verdict"]) == (1, task["agreement"], "collapsed")
    assert "top-1 accuracy: 100.0% -> " in str(comparison)
    with pytest.raises(CalibrantError, match=r"labels do not fit.*the model has 10"):
        calibrant.compare(mlp(), mlp(), data, labels=labels + 10)


def test_labels_that_were_not_asked_for_are_only_remarked_on():
    pairs = [(feed["x"], np.full(16, 77)) for feed in feeds(16, 32, count=2)]
    comparison = calibrant.compare(mlp(), mlp(), pairs)
    assert (comparison.task.float, "were not used" in str(comparison)) == (None, True)


def test_one_sample_is_too_few():
    assert "only 1 sample is too few" in str(calibrant.compare(mlp(), mlp(), feeds(1, 32, count=1)))


def test_a_reference_on_disk_judges_as_compare_does(monkeypatch):
    monkeypatch.setattr(verification, "_REFERENCE_BYTES", 1000)
    data = feeds(16, 32, count=4)
    source = load(mlp())
    changed = mlp(b3=normal(10, scale=0.3))
    judge = verification.Verifier(source, ONNXRUNTIME).reference(batches(calibrant.Data(data), source.specs))
    comparison = calibrant.compare(mlp(), changed, data)
    accuracy = judge(load(changed))
    assert (accuracy.sqnr_db, accuracy.task) == (comparison.sqnr_db, comparison.task)
    assert 0 < accuracy.scoring.drop.value == 1 - comparison.task.agreement


def test_samples_that_steered_a_search_are_not_held_out():
    source = load(mlp())
    evidence = Evidence(Split(), calibrant.Data(feeds(1, 32, count=40)), source, None, replay=False)
    verifier = verification.Verifier(source, ONNXRUNTIME)
    assert evidence.measure(verifier, source, {}).data == "held-out"
    evidence.listed()
    again = evidence.measure(verifier, source, {})
    assert (again.data, again.samples) == ("tuning", 40)


def test_a_slow_simulator_gets_fewer_held_out_samples_but_all_that_were_asked_for(monkeypatch):
    pytest.importorskip("onnxruntime_qnn")
    monkeypatch.setattr(verification, "_SIMULATOR_SECONDS", 0)
    data = feeds(2, 32, count=24)
    assert calibrant.quantize(mlp(), data, target="qnn").comparison.samples == 2
    assert calibrant.quantize(mlp(), data, target="qnn", eval_data=data[:3]).comparison.samples == 6
