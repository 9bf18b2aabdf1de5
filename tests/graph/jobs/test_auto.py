"""Each step of `auto` on a model made to need it."""

import numpy as np
import pytest

import calibrant
from calibrant import CalibrantWarning, Recipe
from tests.support import (
    build,
    decibels,
    feeds,
    fragile,
    normal,
    operators,
    optimized_operators,
    session,
    sqnr,
)

LINEAR = "(float[N, 64] x) => (float[N, 32] y) { y = Gemm(x, w, b) }"
SIZES = np.geomspace(0.02, 20, 64, dtype="f")


def gain_from(algorithm, model, change, **settings):
    data, test = ([{"x": change(feed["x"])} for feed in feeds(128, 64, seed=seed)] for seed in (0, 1))
    results = [
        calibrant.quantize(
            model, data, recipe=Recipe(**settings, mixed_precision=False, **{algorithm: on}), verify=False
        )
        for on in (True, False)
    ]
    return sqnr(model, results[0], test) - sqnr(model, results[1], test)


def test_smoothing_evens_out_channels():
    model = build(LINEAR, w=normal(64, 32) / SIZES[:, None], b=(32,))
    assert gain_from("smoothing", model, lambda x: x * SIZES, row_scaling=False) > 15


def test_shifting_is_accepted_and_changes_nothing():
    model, data = build(LINEAR, w=(64, 32), b=(32,)), [feed["x"] + 30 for feed in feeds(128, 64)]
    on, off = (calibrant.quantize(model, data, recipe=Recipe(shifting=on), verify=False) for on in (True, False))
    assert on.model.graph == off.model.graph


def test_channels_far_from_zero_keep_their_accuracy():
    offsets, weight = normal(64, scale=30), normal(64, 32)
    model = build(LINEAR, w=weight, b=-offsets @ weight)
    data, test = ([{"x": feed["x"] + offsets} for feed in feeds(128, 64, seed=seed)] for seed in (0, 1))
    assert sqnr(model, calibrant.quantize(model, data, verify=False), test) > 30


def test_row_scaling_serves_rows_of_any_size():
    sizes = np.where(np.arange(128) == 5, 300, 1).astype("f")[:, None]
    model = build("(float[N, 64] x) => (float[N, 32] y) { m = Gemm(x, w, b) y = Tanh(m) }", w=(64, 32), b=(32,))
    assert gain_from("row_scaling", model, lambda x: x * sizes) > 10
    static = calibrant.quantize(model, [feed["x"] * sizes for feed in feeds(128, 64)], activations="uint8")
    assert not operators(static.model).keys() & {"ReduceMax", "DynamicQuantizeLinear"}


def test_error_feedback_uses_correlated_inputs():
    mixing = normal(64, 8) @ normal(8, 64)
    assert (
        gain_from("error_feedback", build(LINEAR, w=(64, 32), b=(32,)), lambda x: x @ mixing, activations="uint16") > 3
    )


def test_bias_correction_cancels_the_mean_error():
    weight = normal(64, 32)
    model = build(LINEAR, w=weight, b=-10 * weight.sum(0))
    assert (
        gain_from(
            "bias_correction", model, lambda x: x + 10, activations="uint16", error_feedback=False, smoothing=False
        )
        > 6
    )


def test_equalization_rescues_a_depthwise_network():
    sizes = np.geomspace(0.01, 10, 16, dtype="f")
    model = build(
        """(float[N, 4, 8, 8] x) => (float[N, 4, 6, 6] y) {
            a = Conv(x, w1) r = Relu(a) d = Conv <group = 16> (r, w2) s = Relu(d) y = Conv(s, w3) }""",
        w1=normal(16, 4, 1, 1) * sizes[:, None, None, None],
        w2=(16, 1, 3, 3),
        w3=normal(4, 16, 1, 1) / sizes[:, None, None],
    )
    on, off = (
        calibrant.quantize(model, feeds(8, 4, 8, 8), recipe=Recipe(equalization=x, mixed_precision=False), verify=False)
        for x in (True, False)
    )
    test = feeds(8, 4, 8, 8, seed=1)
    assert sqnr(model, on, test) > max(sqnr(model, off, test) + 10, 28)
    assert not any(entry.transform for entry in on.plan.activations if entry.tensor in ("r", "s"))


@pytest.mark.parametrize(
    "between",
    [
        "r = HardSwish(a)",
        "s = Sigmoid(a) r = Mul(a, s)",
        "s = Relu(a) r = Softsign(s)",
        "s = Clip(a, zero, six) r = Softsign(s)",
    ],
)
@pytest.mark.parametrize("rank", [1, 2])
def test_equalization_reaches_across_float_operators(between, rank, tmp_path):
    sizes, ones = np.geomspace(0.01, 5, 16, dtype="f"), (1,) * rank
    shape = ", 8" * rank
    model = build(
        f"(float[N, 4{shape}] x) => (float[N, 4{shape}] y) {{ a = Conv(x, w1) {between} y = Conv(r, w2) }}",
        w1=(normal(16, 4) * sizes[:, None] / 2).reshape(16, 4, *ones),
        w2=(normal(4, 16) / sizes).reshape(4, 16, *ones),
        zero=np.float32(0),
        six=np.float32(6),
    )
    data, test = (feeds(32, 4, *[8] * rank, seed=seed) for seed in (0, 1))
    on, off = (
        calibrant.quantize(model, data, recipe=Recipe(equalization=x, mixed_precision=False), verify=False)
        for x in (True, False)
    )
    assert sqnr(model, on, test) > max(sqnr(model, off, test) + 10, 25)
    assert optimized_operators(on.model, tmp_path)["QLinearConv"] == 2
    on.plan.save(tmp_path / "plan")
    assert calibrant.quantize(model, plan=tmp_path / "plan").model == on.model


def test_each_channel_of_a_convolutional_output_keeps_its_precision():
    sizes = np.geomspace(0.01, 10, 6, dtype="f")
    text = "(float[N, 4, 8, 8] x) => (float[N, 6, 8, 8] y) { y = Conv(x, w, b) }"
    model = build(text, w=normal(6, 4, 1, 1) * sizes[:, None, None, None], b=sizes)
    result, (feed,) = calibrant.quantize(model, feeds(8, 4, 8, 8)), feeds(8, 4, 8, 8, count=1, seed=1)
    want, got = (session(m).run(None, feed)[0] - sizes[:, None, None] for m in (model, result))
    assert min(decibels(want[:, channel], got[:, channel]) for channel in range(6)) > 25
    (step,) = result.comparison.analyse().steps
    assert step.own.noise < 1e-3 * step.own.signal


def test_a_stem_before_a_normalization_keeps_faint_input():
    model = build(
        """(float[N, 3, 8, 8] x) => (float[N, 4, 4, 1024] y) { c = Conv <strides = [2, 2]> (x, w1)
            t = Transpose <perm = [0, 2, 3, 1]> (c) n = LayerNormalization(t, g) y = MatMul(n, w2) }""",
        w1=(16, 3, 2, 2),
        g=np.ones(16, "f"),
        w2=(16, 1024),
    )
    contrast = np.geomspace(0.01, 1, 8, dtype="f")[:, None, None, None]
    data, test = ([{"x": feed["x"] * contrast} for feed in feeds(8, 3, 8, 8, seed=seed)] for seed in (0, 1))
    auto, static = (calibrant.quantize(model, data, activations=kind, verify=False) for kind in ("auto", "uint8"))
    assert sqnr(model, auto, test) > 30 > 20 > sqnr(model, static, test)


def test_a_tied_head_is_tuned_for_the_differences_between_logits():
    """Half its channels add the same large term to every logit, so their error changes no prediction."""
    table = np.c_[normal(300, 32), np.full((300, 32), 3, "f")]
    text = """(int64[N] ids, float[N, 64] x) => (float[N, 300] logits, float[N, 64] e) {
        e = Gather(table, ids) n = Mul(x, sizes) w = Transpose(table) logits = MatMul(n, w) }"""
    model = build(text, table=table, sizes=np.repeat(np.float32([1, 100]), 32))
    data, test = ([feed | {"ids": np.arange(64)} for feed in feeds(64, 64, seed=seed)] for seed in (0, 1))
    result = calibrant.quantize(model, data, verify=False)
    want, got = (np.vstack([session(m).run(None, feed)[0] for feed in test]) for m in (model, result))
    assert decibels(*(logits - logits.mean(1, keepdims=True) for logits in (want, got))) > 18


def test_a_tied_head_does_not_move_its_errors_into_the_quiet_channels_of_its_table():
    text = """(int64[N] ids, float[N, 64] x) => (float[N, 300] logits, float[N, 64] e) {
        e = Gather(table, ids) w = Transpose(table) logits = MatMul(x, w) }"""
    model = build(text, table=(300, 64))
    mixing = normal(24, 64) * np.repeat(np.float32([30, 1, 0.03]), [2, 58, 4])
    data = [{"x": feed["x"] @ mixing, "ids": np.arange(256)} for feed in feeds(256, 24)]
    result = calibrant.quantize(model, data, recipe=Recipe(mixed_precision=False), verify=False)
    assert decibels(*(session(each).run(["e"], data[0])[0] for each in (model, result))) > 25


def test_smoothing_folds_into_a_normalization():
    text = "(float[N, 64] x) => (float[N, 32] y) { n = LayerNormalization(x, g, c) y = Gemm(n, w, b) }"
    model = build(text, g=SIZES, c=3 * SIZES, w=normal(64, 32) / SIZES[:, None], b=(32,))
    result = calibrant.quantize(model, feeds(64, 64), verify=False)
    assert operators(result.model).keys() == {"LayerNormalization", "QuantizeLinear", "DequantizeLinear", "Gemm"}
    assert sqnr(model, result, feeds(64, 64, seed=1)) > 35


def test_a_collapse_is_repaired_by_default_and_reported_otherwise():
    assert sqnr(fragile(), calibrant.quantize(fragile(), feeds(64, 32)), feeds(64, 32, seed=1)) > 20
    with pytest.warns(CalibrantWarning, match="ACCURACY COLLAPSED: output 'y'"):
        calibrant.quantize(fragile(), feeds(64, 32), method="minmax")


def test_a_real_sentence_encoder_keeps_its_accuracy(download, shared):
    folder = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json")
    from tokenizers import Tokenizer

    sentences = (shared / "data/stsb/dev.tsv").read_text(encoding="utf-8").splitlines()[1::12]
    data = calibrant.Data([line.split("\t")[0] for line in sentences], tokenizer=folder)
    result = calibrant.quantize(folder / "onnx/model.onnx", data)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    lines = (shared / "data/stsb/test.tsv").read_text(encoding="utf-8").splitlines()[1::12]
    encoded = tokenizer.encode_batch([line.split("\t")[0] for line in lines])
    ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    pooled = [(session(m).run(None, feed)[0] * mask[..., None]).sum(1) for m in (folder / "onnx/model.onnx", result)]
    assert decibels(*pooled) > 25
    assert all(kernel.integer for kernel in result.comparison.kernels)
    assert result.comparison.quantized_bytes < 0.28 * result.comparison.float_bytes
