import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_model, save_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import calibrant
from calibrant import CalibrantError, MinMax, Scheme
from calibrant.backends.torch.counting import summarize_on_device
from calibrant.backends.torch.product import Product
from calibrant.stats.summary import summarize
from calibrant.torch import CalibrationDataProvider, Int8Linear, Quantizer, observe, pt2e_observer, quantize_linear
from tests.support import decibels, normal, session

INPUTS = torch.tensor(normal(256, 32))
INT8 = Quantizer(MinMax(), Scheme("int8", symmetric=True))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(64, 8)
    ).eval()


def closeness(reference, other, inputs=INPUTS):
    with torch.no_grad():
        return decibels(reference(inputs).numpy(), other(inputs).numpy())


def test_the_provider_yields_keys_in_order_and_fetches_no_extra_batch():
    fetched = []

    class Loader:
        def __iter__(self):
            for index in range(9):
                fetched.append(index)
                yield {
                    "observation": {"a": torch.tensor([index]), "b": torch.tensor([-index]), "c": "text"},
                    "action": 0,
                }

    provider = CalibrationDataProvider(Loader(), ["b", "a"], num_calibration_steps=2)
    assert list(provider) == list(provider) == [(0, 0), (-1, 1)]
    assert (fetched, provider.device) == ([0, 1, 0, 1], torch.device("cpu"))
    assert next(iter(CalibrationDataProvider(Loader(), ["a"], device="meta")))[0].is_meta


@pytest.mark.parametrize(
    ("loader", "keys", "steps", "message"),
    [
        ([{"observation": {"image": 1}}], ["imag"], 1, "no key 'imag'.*Did you mean 'image'"),
        ([{"image": 1}], ["image"], 1, "no key 'observation'"),
        ([], ["image"], 1, "empty"),
        ([], ["image"], 0, "at least 1"),
    ],
)
def test_the_provider_explains_mistakes(loader, keys, steps, message):
    with pytest.raises(CalibrantError, match=message):
        list(CalibrationDataProvider(loader, keys, steps))


@pytest.mark.parametrize(
    ("values", "symmetric", "scale", "offset", "codes"),
    [
        ([-1.8, -1, 0, 0.5], True, 0.014173228, 0, [-127, -71, 0, 35]),
        ([2, 1, 2, 3, 4, 5], False, 5 / 255, -128, [-26, -77, -26, 25, 76, 127]),
        ([-1.8, -1, 0, 0.5], False, 0.009019608, 72, [-128, -39, 72, 127]),  # Burn truncates the offset to 71
    ],
)
def test_burns_vectors(values, symmetric, scale, offset, codes):
    mapped = Quantizer(MinMax(), Scheme("int8", symmetric=symmetric)).map_float(
        "w", torch.tensor(values, dtype=torch.float32)
    )
    np.testing.assert_allclose(mapped, (np.array(codes) - offset) * scale, atol=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("uint8"),
        Scheme("int8", symmetric=True, granularity="channel"),
        Scheme("int16", granularity="channel", axis=1),
        Scheme("int4", granularity="block", block_size=16),
        Scheme("fp8"),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_stored_weights_are_the_mapped_ones_and_survive_safetensors(scheme, method, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        module = nn.ModuleDict(
            {
                "table": nn.Embedding(9, 33),
                "conv": nn.Conv2d(3, 4, 3),
                "head": nn.Linear(33, 9),
                "norm": nn.LayerNorm(33),
            }
        )
        module["head"].weight = module["table"].weight
        return module

    module, quantizer = make(0), Quantizer(method, scheme)
    before, stored = copy.deepcopy(module.state_dict()), quantizer.quantize_weights(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert sorted(name for name, _ in stored.named_parameters()) == [
        "conv.bias",
        "head.bias",
        "norm.bias",
        "norm.weight",
    ]
    codes = stored["head"].parametrizations.weight.original
    assert codes is stored["table"].parametrizations.weight.original
    assert codes.nbytes == 9 * -(-33 * scheme.format.bits // 8)
    save_model(stored, tmp_path / "q.safetensors")
    loaded = quantizer.quantize_weights(make(1))
    load_model(loaded, tmp_path / "q.safetensors")
    for name in ("table", "conv", "head"):
        assert torch.equal(loaded[name].weight, quantizer.map_float(name, module[name].weight))


def test_a_filter_and_a_subclass_decide_what_changes(net):
    class Own(Quantizer):
        def map_float(self, name, tensor):
            return tensor if name == "0.weight" else super().map_float(name, tensor)

        def map_int(self, name, tensor):
            return tensor + 7

    stored = Own(MinMax(), Scheme()).quantize_weights(net, filter=lambda name, _: not name.startswith("1."))
    assert sorted(name for name, _ in stored.named_parameters()) == ["0.weight", "1.bias", "1.weight"]
    assert (stored[1].num_batches_tracked, net[1].num_batches_tracked) == (7, 0)
    assert 30 < closeness(net, stored) < 70
    flags = torch.tensor([True])
    assert INT8.map_bool("b", flags) is INT8.map_int("i", flags) is flags


def test_data_improves_4_bit_weights(net):
    inputs = INPUTS @ torch.tensor(normal(32, 32) * np.geomspace(0.02, 1, 32, dtype="f")[:, None])
    quantizer = Quantizer(MinMax(), Scheme("int4", granularity="block", block_size=32))
    nearest, tuned = quantizer.quantize_weights(net), quantizer.quantize_weights(net, data=inputs[:200].split(50))
    assert closeness(net, tuned, inputs[200:]) > closeness(net, nearest, inputs[200:]) + 2


def test_observing_leaves_the_module_as_it_was(net):
    with torch.no_grad():
        normalized = net[:2](INPUTS)
    net.train()[3].eval()
    before = copy.deepcopy(net.state_dict())
    stats = observe(net, DataLoader(TensorDataset(INPUTS, torch.arange(256)), 64))
    assert (stats["2.input"].min_val, stats["2.input"].count) == (pytest.approx(normalized.min().item()), 256 * 64)
    with pytest.raises(CalibrantError, match="batch 1"):
        observe(net, [INPUTS, INPUTS[:, :5]])
    assert [part.training for part in net] == [True, True, True, False, True]
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in net.modules())
    torch.testing.assert_close(net.state_dict(), before)


@given(arrays("f", st.integers(0, 200), elements=st.floats(width=32)))
def test_counting_with_torch_operators_gives_the_kernels_counts(values):
    ours, theirs = summarize_on_device(torch.tensor(values)), summarize(values)
    np.testing.assert_equal(vars(ours.histogram), vars(theirs.histogram))
    assert (ours.low, ours.high, ours.nans, ours.infinities) == (
        theirs.low,
        theirs.high,
        theirs.nans,
        theirs.infinities,
    )
    assert float(ours.squares) == pytest.approx(float(theirs.squares))


@pytest.mark.parametrize("options", [{}, {"method": "minmax"}, {"static": True}], ids=str)
def test_linear_layers_run_on_integer_products(net, options):
    quantized = quantize_linear(net, observe(net, INPUTS[:192].split(64)), **options)
    with torch.profiler.profile() as profile:
        quantized(INPUTS)
    ran = {event.name for event in profile.events()}
    assert ran & {"aten::_int_mm", "onednn::qlinear_pointwise"}
    assert not ran & {"aten::addmm", "aten::mm"}
    assert closeness(net, quantized, INPUTS[192:]) > 30
    assert closeness(quantized, copy.deepcopy(quantized)) > 200
    assert isinstance(net[0], nn.Linear)


def test_rows_of_very_different_sizes_get_their_own_scales():
    layer, inputs = nn.Linear(32, 16), INPUTS * torch.where(torch.arange(256) % 64 == 0, 300, 1)[:, None]
    stats = observe(layer, inputs.split(64))
    assert (
        closeness(layer, quantize_linear(layer, stats))
        > 35
        > closeness(layer, quantize_linear(layer, stats, static=True))
    )


def test_pytorchs_own_transformer_layer():
    torch.manual_seed(0)
    layer, inputs = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), INPUTS.reshape(16, 16, 32)
    quantized = quantize_linear(layer, observe(layer, [inputs]), exclude="linear2")
    assert (type(quantized.linear1), type(quantized.linear2)) == (Int8Linear, nn.Linear)
    assert 30 < closeness(layer, quantized, inputs) < 80
    with pytest.raises(CalibrantError, match="another module"):
        quantize_linear(nn.Linear(32, 8), observe(layer, [inputs]))


def test_a_module_is_exported_with_the_axes_that_vary():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(32, 8)

        def forward(self, frames, scale=None):
            return {"linear": self.linear(frames), "count": frames.sum(1)}

    module = Tagger().train()
    batches = ({"frames": INPUTS[None, :length], "labels": torch.zeros(1), "id": "a"} for length in range(200, 212))
    result = calibrant.quantize(module, batches)
    assert (module.training, len(result.stats.batches), result.comparison.sqnr_db > 30) == (True, 11, True)
    frames = INPUTS[:21].reshape(3, 7, 32)
    assert (
        decibels(module(frames)["linear"].detach(), session(result).run(["linear"], {"frames": frames.numpy()})[0]) > 30
    )


def test_verification_is_against_the_module_itself():
    class TwoFaced(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (-1 if torch.compiler.is_exporting() else 1)

    with pytest.warns(calibrant.CalibrantWarning, match="COLLAPSED"):
        calibrant.quantize(TwoFaced(32, 8), DataLoader(TensorDataset(INPUTS, torch.arange(256)), 64), method="minmax")


def test_an_export_failure_says_what_to_do():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(CalibrantError, match=r"could not be exported.*torch\.where"):
        calibrant.quantize(Branching(32, 32), [INPUTS])


def test_torchaos_pt2e_flow_uses_our_calibrator(net):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
    from torchao.quantization.pt2e.quantizer import Quantizer as Annotator

    observer = pt2e_observer(calibrant.Percentile(99))
    spec = QuantizationSpec(torch.uint8, observer, 0, 255, torch.per_tensor_affine)

    class LinearInputs(Annotator):
        def annotate(self, model):
            for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
                node.meta["quantization_annotation"] = QuantizationAnnotation({node.args[0]: spec}, _annotated=True)
            return model

        def validate(self, model):
            pass

    prepared = prepare_pt2e(torch.export.export(net, (INPUTS[:64],)).module(), LinearInputs())
    for batch in CalibrationDataProvider([{"observation": {"x": x}} for x in INPUTS.split(64)], ["x"]):
        prepared(*batch)
    converted = convert_pt2e(prepared)
    first = next(node for node in converted.graph.nodes if "quantize_per_tensor" in str(node.target))
    assert first.args[1] == pytest.approx(np.ptp(np.percentile(INPUTS, [1, 99])) / 255, rel=2**-8)
    assert closeness(net, converted, INPUTS[:64]) > 15


@pytest.mark.parametrize(("count", "width", "outputs"), [(1, 64, 8), (3, 75, 9), (70, 768, 130), (5, 1, 1), (0, 8, 8)])
def test_integer_products_are_exact_at_the_ends_of_the_range(count, width, outputs):
    layer = torch.nn.Linear(width, outputs)
    layer.weight.data = layer.weight.data.abs()
    codes = quantize_linear(layer, observe(layer, [torch.randn(128, width)])).codes
    for rows in (torch.full((count, width), 127), torch.randint(-128, 128, (count, width))):
        assert torch.equal(Product()(rows.to(torch.int8), codes).long(), rows @ codes.long().T)


def test_a_linear_layer_that_has_run_can_be_copied_and_loaded():
    x, layers = torch.randn(128, 32), [torch.nn.Linear(32, 8) for _ in range(2)]
    first, second = (quantize_linear(layer, observe(layer, [x]), static=True) for layer in layers)
    before = first(x)
    assert torch.equal(copy.deepcopy(first)(x), before)
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(x), second(x))
