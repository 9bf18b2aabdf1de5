import copy

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn.utils import parametrizations, prune

from calibrant import CalibrantError, CalibrantWarning
from calibrant.torch import Int8Linear, observe, quantize_linear
from tests.support import decibels
from tests.torch.modules import INPUTS, SPIKY, Adapted, closeness, integer_copy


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


def test_a_linear_layer_that_has_run_can_be_copied_and_loaded():
    x, layers = torch.randn(128, 32), [torch.nn.Linear(32, 8) for _ in range(2)]
    first, second = (quantize_linear(layer, observe(layer, [x]), static=True) for layer in layers)
    before = first(x)
    assert torch.equal(copy.deepcopy(first)(x), before)
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(x), second(x))


def test_hooks_with_and_without_keywords_move_to_the_integer_layer(net):
    net[0].register_forward_pre_hook(lambda layer, args, kwargs: ((args[0].abs(),), kwargs), with_kwargs=True)
    net[4].register_forward_hook(lambda layer, args, output: output.flip(1))
    quantized = integer_copy(net)
    assert isinstance(quantized[0], Int8Linear) and isinstance(quantized[4], Int8Linear)
    assert closeness(net, quantized) > 30


def test_closures_over_the_module_refer_to_the_copy():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 8)
            self.taps = {}
            self.layer.register_forward_hook(lambda layer, args, output: self.taps.update(last=output))
            self.run = lambda x: self.layer(x)

        def forward(self, x):
            self.run(x)
            return self.taps.pop("last")

    module = Tapped()
    assert 30 < closeness(module, integer_copy(module)) < 80


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_are_quantized_as_they_are_now(wrap):
    module = nn.Sequential(wrap(nn.Linear(32, 16)))
    for parameter in module.parameters():
        parameter.data.mul_(2)  # as a step of training would, after the weight was last computed
    before = copy.deepcopy(module.state_dict())
    quantized = integer_copy(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert isinstance(quantized[0], Int8Linear)
    assert closeness(module.eval(), quantized) > 30


def test_a_module_that_folds_an_adapter_is_copied_folded():
    module = Adapted()
    with pytest.warns(CalibrantWarning, match=r"train\(\) of Adapted"):
        quantized = integer_copy(module)
    assert module.training and 30 < closeness(module, quantized.eval()) < 80
    with pytest.raises(CalibrantError, match="cannot be changed"):
        quantized.train()


def test_a_parent_reads_the_weight_and_bias_of_the_float_layer():
    class Reusing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 16)

        def forward(self, x):
            x = x.to(self.layer.weight.dtype)
            return self.layer(x)[:, : self.layer.weight.shape[0]] + (x - 5) @ self.layer.weight.T + self.layer.bias

    module = Reusing()
    quantized = integer_copy(module, INPUTS + 5)
    assert torch.equal(quantized.layer.bias, module.layer.bias)
    assert closeness(module, quantized, INPUTS + 5) > 30


def test_asking_a_weight_for_its_type_computes_nothing():
    layer = integer_copy(nn.Linear(32, 16))
    with torch.profiler.profile() as profile:
        assert (layer.weight.dtype, layer.weight.shape) == (torch.float32, (16, 32))
    assert "aten::mul" not in {event.name for event in profile.events()}


def test_layers_that_stay_float_are_named():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(32, 32)
    patched.forward = torch.tanh
    module = nn.Sequential(Doubling(32, 32), patched, torch.jit.script(nn.Linear(32, 32)), nn.Linear(32, 8))
    with pytest.warns(CalibrantWarning) as caught:
        quantized = integer_copy(module)
    said = " ".join(str(warning.message) for warning in caught)
    assert "'0', '1' stay float" in said and "'2' are in TorchScript" in said
    assert closeness(module, quantized) > 30


def test_an_encoder_calls_its_integer_layers_despite_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    batch = {"src": INPUTS.reshape(16, 16, 32), "src_key_padding_mask": torch.arange(16) > torch.arange(16)[:, None]}
    quantized = quantize_linear(encoder, observe(encoder, [batch]), exclude="layers.0.*")
    assert encoder.use_nested_tensor and isinstance(quantized.layers[1].linear2, Int8Linear)
    real = ~batch["src_key_padding_mask"]
    with torch.no_grad():
        assert 30 < decibels(encoder(**batch)[real], quantized(**batch)[real]) < 80


@pytest.mark.parametrize(("saved_on", "made_on"), [(SPIKY, INPUTS), (INPUTS, SPIKY), (SPIKY.abs(), SPIKY / 9)])
def test_a_state_brings_its_own_row_scaling(saved_on, made_on, tmp_path):
    saved = integer_copy(nn.Linear(32, 16), saved_on)
    loaded = integer_copy(nn.Linear(32, 16), made_on)
    loaded(INPUTS)
    save_model(saved, tmp_path / "layer.safetensors")
    load_model(loaded, tmp_path / "layer.safetensors")
    assert torch.equal(loaded(saved_on), saved(saved_on))


def test_half_precision_does_not_reach_the_scales():
    layer = nn.Linear(32, 16, bias=False)
    small = INPUTS / 100
    halved = integer_copy(layer, small).half()
    assert halved.weight.dtype == torch.float16
    assert decibels(layer(small).detach(), halved(small.half()).float()) > 35
