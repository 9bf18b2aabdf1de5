"""States that a release saved load into the modules that the same calls make today."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model

from calibrant import CalibrantWarning, Scheme, Statistics
from calibrant.torch import Quantizer, observe, quantize_linear

RELEASED = Path(__file__).parents[1] / "released/v1.torch"
EXAMPLES = load_file(RELEASED / "examples.safetensors")
ROWS = EXAMPLES["x"]
SPIKY_ROWS = ROWS * torch.where(torch.arange(256) % 64 == 0, 300, 1)[:, None]
INT8 = Quantizer("minmax", Scheme("int8", symmetric=True, granularity="channel"))
INT4 = Quantizer("minmax", Scheme("int4", granularity="block", block_size=16))

CALLS = {
    "quantizer.int8": INT8.quantize_weights,
    "quantizer.int4": INT4.quantize_weights,
    "quantizer.int4_with_data": lambda net: INT4.quantize_weights(net, data=ROWS.split(64)),
    "linear.static": lambda net: quantize_linear(net, observe(net, ROWS.split(64)), static=True),
    "linear.per_row": lambda net: quantize_linear(net, observe(net, SPIKY_ROWS.split(64))),
}


@pytest.fixture
def net():
    module = torch.nn.Sequential(torch.nn.Linear(32, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8))
    load_model(module, RELEASED / "float.safetensors")
    return module


@pytest.mark.parametrize("name", CALLS)
def test_a_state_of_version_1_computes_what_it_did(net, name):
    module = CALLS[name](net)
    for buffer in module.buffers():
        if buffer.dtype == torch.int8:
            buffer.zero_()
    load_model(module, RELEASED / f"{name}.safetensors")
    torch.testing.assert_close(module(ROWS[:8]), EXAMPLES[name], rtol=1e-4, atol=1e-4)


def test_a_modules_statistics_of_version_1_still_fit_it(net):
    module = quantize_linear(net, Statistics.load(RELEASED / "observed.calib"))
    assert (module(ROWS) - net(ROWS)).norm() < 0.05 * net(ROWS).norm()


def test_a_whole_module_that_version_1_pickled_computes_what_it_did(net):
    module = torch.load(RELEASED / "linear.per_row.pt", weights_only=False)
    torch.testing.assert_close(module(ROWS[:8]), EXAMPLES["linear.per_row"], rtol=1e-4, atol=1e-4)
    other = CALLS["linear.static"](net)
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(ROWS), module(ROWS))


def test_a_tuned_state_of_version_1_loads_without_data(net):
    module = INT4.quantize_weights(net)
    load_model(module, RELEASED / "quantizer.int4_with_data.safetensors")
    torch.testing.assert_close(module(ROWS[:8]), EXAMPLES["quantizer.int4_with_data"], rtol=1e-4, atol=1e-4)


def test_a_state_of_version_1_warns_when_its_row_scaling_is_unknown(net):
    with pytest.warns(CalibrantWarning, match="whether its rows are scaled"):
        load_model(CALLS["linear.static"](net), RELEASED / "linear.per_row.safetensors")


def test_a_whole_module_that_the_second_release_pickled_still_runs(net):
    module = torch.load(RELEASED / "linear.per_row.second_release.pt", weights_only=False)
    assert (module(SPIKY_ROWS) - net(SPIKY_ROWS)).norm() < 0.05 * net(SPIKY_ROWS).norm()
