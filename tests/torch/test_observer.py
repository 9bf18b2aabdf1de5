import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from calibrant import CalibrantError, Scheme, Statistics
from calibrant.torch import Quantizer, observe, quantize_linear
from tests.torch.modules import INPUTS, Adapted, integer_copy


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


def test_an_overriding_train_is_honoured_and_undone_exactly():
    module = Adapted()
    before = copy.deepcopy(module.state_dict())
    folded = copy.deepcopy(module).eval()
    stats = observe(module, [INPUTS])
    assert stats["layer.output"].max_val == pytest.approx(folded(INPUTS).max().item())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and not module.is_folded


def test_what_forward_itself_changes_is_put_back():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(32, 8)
            self.register_buffer("calls", torch.zeros(()))
            self.seen = []

        def forward(self, x):
            self.calls += 1
            self.seen.append(len(x))
            self.last = x
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
            return super().forward(x)

    module = Counting()
    before = copy.deepcopy(module.state_dict())
    observe(module, INPUTS.split(64))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.seen == [] and not hasattr(module, "last")


def test_the_owners_autocast_holds_on_the_observing_thread():
    layer = nn.Linear(32, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert observe(layer, [INPUTS])["output"].max_val == layer(INPUTS).max().item()


def test_a_compiled_module_is_observed(net):
    compiled = torch.compile(net, backend="eager")
    compiled(INPUTS)
    assert observe(compiled, [{"input": INPUTS}])["_orig_mod.0.input"].count == INPUTS.numel()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.jit.trace(nn.Linear(32, 8), INPUTS), "TorchScript"),
        (lambda: nn.LazyLinear(8), "lazy layer"),
        (lambda: nn.Linear(32, 8, device="meta"), "meta device"),
        (lambda: "model.onnx", "not str"),
    ],
)
def test_modules_that_cannot_be_watched_are_refused_by_name(make, message):
    quantizer = Quantizer("minmax", Scheme())
    for job in (integer_copy, quantizer.quantize_weights, lambda module: quantize_linear(module, Statistics())):
        with pytest.raises(CalibrantError, match=message):
            job(make())
