import io

import pytest
import torch
from torch import nn

from calibrant.backends.torch.product import int8_product
from calibrant.torch import observe, quantize_linear
from tests.torch.modules import INPUTS, SPIKY, integer_copy


@pytest.mark.parametrize(("count", "width", "outputs"), [(1, 64, 8), (3, 75, 9), (70, 768, 130), (5, 1, 1), (0, 8, 8)])
def test_integer_products_are_exact_at_the_ends_of_the_range(count, width, outputs):
    layer = torch.nn.Linear(width, outputs)
    layer.weight.data = layer.weight.data.abs()
    codes = quantize_linear(layer, observe(layer, [torch.randn(128, width)])).codes
    for rows in (torch.full((count, width), 127), torch.randint(-128, 128, (count, width))):
        assert torch.equal(int8_product(rows.to(torch.int8), codes).long(), rows @ codes.long().T)


def operators_run_by(module, inputs):
    module(inputs)
    with torch.profiler.profile() as profile:
        module(inputs)
    return {event.name for event in profile.events()}


def reloaded_export(module):
    file = io.BytesIO()
    program = torch.export.export(module, (INPUTS[:8],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    "convert", [reloaded_export, lambda module: torch.compile(module, backend="aot_eager", fullgraph=True)]
)
@pytest.mark.parametrize("inputs", [INPUTS, SPIKY], ids=["static", "per row"])
def test_traced_layers_reach_onednn_and_pack_their_weights_once(convert, inputs, monkeypatch):
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("oneDNN's kernel is for x86")
    monkeypatch.setattr("calibrant.backends.torch.product.PREFERS_ONEDNN", True)
    eager = integer_copy(nn.Sequential(nn.Linear(32, 16)), inputs)
    traced = convert(eager)
    ran = operators_run_by(traced, inputs)
    assert "onednn::qlinear_pointwise" in ran
    assert not ran & {"aten::_int_mm", "onednn::qlinear_prepack"}
    torch.testing.assert_close(traced(inputs), eager(inputs))


def test_codes_that_change_in_place_are_packed_again():
    rows = torch.randint(-128, 128, (4, 16), dtype=torch.int8)
    codes = torch.randint(-60, 60, (8, 16), dtype=torch.int8)
    before = int8_product(rows, codes)
    codes.neg_()
    assert torch.equal(int8_product(rows, codes), -before)
