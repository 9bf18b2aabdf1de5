import numpy as np
import onnx
import onnx_ir
import pytest

import calibrant
from calibrant import CalibrantError, CalibrantWarning, Recipe
from tests.support import (
    build,
    cnn,
    feeds,
    initializers,
    mlp,
    normal,
    operators,
    optimized_operators,
    session,
    sqnr,
    token_feeds,
    transformer,
)

MODELS = {
    "mlp": (mlp, lambda seed: feeds(16, 32, seed=seed)),
    "cnn": (cnn, lambda seed: feeds(8, 3, 12, 12, seed=seed)),
    "transformer": (transformer, lambda seed: token_feeds(seed=seed)),
}


@pytest.fixture(params=MODELS)
def subject(request):
    make, data = MODELS[request.param]
    return make(), data(0), data(1)


def modes(result):
    return {layer["name"]: layer["mode"] for layer in result.plan.to_dict()["layers"]}


def test_the_default_is_accurate_and_runs_on_integers(subject, tmp_path):
    model, data, test = subject
    result = calibrant.quantize(model, data)
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(model, result, test) > 28
    running = optimized_operators(result.model, tmp_path)
    assert not running.keys() & {"Conv", "FusedConv", "Gemm", "FusedGemm"}
    integer = sum(running[op] for op in ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"))
    assert integer == len(result.plan.layers) == sum(kernel.integer for kernel in result.comparison.kernels)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"method": name}
            for name in ("minmax", "percentile", "batch-percentile", "moving-average", "entropy", "mse")
        ),
        *({"activations": name} for name in ("uint8", "int8", "uint16", "int16", "dynamic", "none")),
        {"weights": "uint8"},
        {"weights": "int16", "activations": "int16"},
        {"granularity": "tensor"},
        {"reduce_range": True},
        {"granularity": "block", "block_size": 16},
    ],
    ids=str,
)
def test_every_setting_gives_a_valid_close_model(subject, options):
    model, data, test = subject
    result = calibrant.quantize(model, data, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(model, result, test) > (10 if options.get("method") == "entropy" else 17)


def test_the_float_model_is_never_changed(subject):
    model, data, _ = subject
    before, graph = model.SerializeToString(), onnx_ir.from_proto(model)
    as_ir = onnx_ir.to_proto(graph)
    assert calibrant.quantize(model, data).model == calibrant.quantize(graph, data).model
    assert (model.SerializeToString(), onnx_ir.to_proto(graph)) == (before, as_ir)


def test_a_statistics_file_gives_the_same_model_as_the_data(subject, tmp_path):
    model, data, _ = subject
    calibrant.calibrate(model, data).save(tmp_path / "s.calib")
    assert (
        calibrant.quantize(model, stats=tmp_path / "s.calib").model
        == calibrant.quantize(model, data, verify=False).model
    )


def test_a_plan_replays_without_data(subject, tmp_path):
    model, data, _ = subject
    result = calibrant.quantize(model, data)
    result.plan.save(tmp_path / "p.plan")
    assert calibrant.Plan.load(tmp_path / "p.plan") == result.plan
    assert calibrant.quantize(model, plan=tmp_path / "p.plan").model == result.model
    with pytest.raises(CalibrantError, match="another model"):
        calibrant.quantize(mlp(24), plan=result.plan)


def test_statistics_match_numpy_on_the_runtimes_tensors():
    model, data = mlp(), feeds(16, 32)
    stats = calibrant.calibrate(model, data)
    model.graph.output.append(onnx.ValueInfoProto(name="t"))
    values = np.concatenate([session(model, optimize=False).run(["t"], feed)[0] for feed in data])
    assert set(stats) == {"x", "a", "r", "m", "b", "t", "logits"}
    assert (stats["t"].min_val, stats["t"].count, stats["t"].mean()) == pytest.approx(
        (values.min(), values.size, values.mean()), abs=1e-6
    )


@pytest.mark.parametrize("mask", [np.finfo("f").min, -np.inf, -1e4])
def test_masks_and_the_residual_stream_stay_float(mask):
    result = calibrant.quantize(transformer(mask), token_feeds())
    assert {entry["tensor"] for entry in result.plan.to_dict()["activations"]} == {"n", "n2", "act", "out"}
    assert sqnr(transformer(mask), result, token_feeds(seed=1)) > 28


def test_a_tied_table_is_stored_once_and_gathered_as_integers():
    model = calibrant.quantize(transformer(), token_feeds()).model
    assert [values.dtype for values in initializers(model).values() if values.size == 200 * 64] == [np.int8]
    assert operators(model)["Gather"] == 2


def test_default_weights_cannot_saturate_without_vnni():
    """Such CPUs add neighbouring products of a uint8 and an int8 in 16 bits; convolutions run channels last."""
    for model, data in ((mlp(), feeds(16, 32)), (cnn(), feeds(8, 3, 12, 12))):
        for layer in calibrant.quantize(model, data).plan.layers:
            taps = 9 if layer.name in ("c1_node", "c4_node") else 1
            codes = layer.codes.reshape(len(layer.codes), -1, taps).transpose(0, 2, 1).reshape(len(layer.codes), -1)
            pairs = codes[:, : codes.shape[1] // 2 * 2].astype(int).reshape(len(codes), -1, 2)
            worst = max(np.maximum(pairs, 0).sum(2).max(), np.maximum(-pairs, 0).sum(2).max())
            assert 255 * worst <= 32767 or layer.name == "c2_node"  # the depthwise kernel widens first


def test_reduce_range_is_seven_bits_and_full_range_warns():
    reduced = calibrant.quantize(mlp(), feeds(16, 32), reduce_range=True)
    assert max(np.abs(layer.codes).max() for layer in reduced.plan.layers) == 63
    with pytest.warns(CalibrantWarning, match="without VNNI"):
        calibrant.quantize(mlp(), feeds(16, 32), reduce_range=False, verify=False)


@pytest.mark.parametrize(("activations", "kernel"), [("none", "MatMulNBits"), ("dynamic", "DynamicQuantizeMatMul")])
def test_weights_only_and_dynamic_need_no_data(activations, kernel, tmp_path):
    result = calibrant.quantize(mlp(), activations=activations)
    assert optimized_operators(result.model, tmp_path)[kernel] == 3
    assert (result.comparison.data, result.comparison.fusion) == ("not measured", "observed")
    with pytest.raises(CalibrantError, match="needs samples"):
        calibrant.quantize(mlp())


def test_an_excluded_convolution_really_stays_float(tmp_path):
    result = calibrant.quantize(cnn(), feeds(8, 3, 12, 12), exclude="c2_*")
    assert optimized_operators(result.model, tmp_path)["QLinearConv"] == 3
    assert [(k.name, k.reason) for k in result.comparison.kernels if not k.integer] == [
        ("c2_node", "excluded by 'c2_*'")
    ]


def test_the_last_matching_rule_wins(tmp_path):
    recipe = Recipe(method=calibrant.Percentile(99.9)).exclude("Gemm").rule("w3", activations="none")
    recipe.save(tmp_path / "r.json")
    assert Recipe.load(tmp_path / "r.json") == recipe
    result = calibrant.quantize(mlp(), feeds(16, 32), recipe=tmp_path / "r.json")
    assert modes(result) == {"a_node": "float", "m_node": "static", "logits_node": "weights"}
    with pytest.raises(CalibrantError, match=r"matches no operator\. Did you mean 'm_node'"):
        calibrant.quantize(mlp(), feeds(16, 32), exclude="m_nod")


def test_mixed_uint8_and_int16_runs():
    recipe = Recipe().rule("c3_node", activations="int16", weights="int16")
    result = calibrant.quantize(cnn(), feeds(8, 3, 12, 12), recipe=recipe)
    assert {values.dtype.name for values in initializers(result.model).values()} >= {"uint8", "int16"}
    assert sqnr(cnn(), result, feeds(8, 3, 12, 12, seed=1)) > 28


def test_auto_without_rows_names_the_option():
    stats = calibrant.calibrate(mlp(), feeds(16, 32), rows=0)
    with pytest.raises(CalibrantError, match="--rows"):
        calibrant.quantize(mlp(), stats=stats)
    assert set(modes(calibrant.quantize(mlp(), stats=stats, method="mse")).values()) == {"static"}


def test_a_model_without_layers_says_so():
    with pytest.warns(CalibrantWarning, match="NOTHING WAS QUANTIZED"):
        calibrant.quantize(build("(float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }"), [normal(20, 4)])


@pytest.mark.parametrize("content", ['{"phoneme_id_map": {"a": [1]}}', '{"token": "private"}', "no JSON"])
def test_only_a_voices_config_goes_with_the_model(content, tmp_path):
    onnx.save(mlp(), tmp_path / "voice.onnx")
    (tmp_path / "voice.onnx.json").write_text(content)
    calibrant.quantize(tmp_path / "voice.onnx", activations="none", output=tmp_path / "small.onnx")
    copies = [file.read_text() for file in tmp_path.glob("small.onnx.json")]
    assert copies == ([content] if "phoneme" in content else [])
