"""`calibrant.torch` on modules that are on a GPU. Without one, the same checks run on the CPU."""

import copy

import pytest
import torch
from torch import nn

from calibrant import Scheme
from calibrant.torch import Quantizer, observe, quantize_linear
from tests.support import decibels

PLACE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def on_both():
    """A module and its input on the CPU, and then on the GPU. The sizes are none that CUDA's integer product takes."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(60, 128), nn.GELU(), nn.Linear(128, 10)).eval()
    inputs = torch.randn(512, 60)
    return (module, inputs), (copy.deepcopy(module).to(PLACE), inputs.to(PLACE))


def closeness(want, got):
    return decibels(want.detach().cpu().numpy(), got.detach().float().cpu().numpy())


@pytest.mark.parametrize("rows", [1, 17, 512])
@pytest.mark.parametrize("static", [False, True])
def test_integer_layers_compute_as_on_the_cpu(on_both, static, rows):
    outputs = [quantize_linear(module, observe(module, x.split(128)), static=static)(x[:rows]) for module, x in on_both]
    module, inputs = on_both[0]
    assert outputs[1].device.type == PLACE
    assert closeness(module(inputs[:rows]), outputs[1]) > 25
    assert closeness(*outputs) > 35


def test_an_integer_layer_moves_between_devices(on_both):
    module, inputs = on_both[0]
    quantized = quantize_linear(module, observe(module, [inputs]))
    assert closeness(quantized(inputs), copy.deepcopy(quantized).to(PLACE)(inputs.to(PLACE))) > 60


def test_the_module_quantizer_calibrates_where_the_module_is(on_both):
    module, inputs = on_both[1]
    quantizer = Quantizer("minmax", Scheme("int4", granularity="block", block_size=32))
    calibrated, blind = (quantizer.quantize_weights(module, data=data) for data in (inputs.split(128), None))
    assert calibrated(inputs).device.type == PLACE
    assert closeness(module(inputs), calibrated(inputs)) > closeness(module(inputs), blind(inputs)) > 15
