import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.backends.torch.export import export
from calibrant.data import Data, batches
from tests.support import decibels, session
from tests.torch.modules import INPUTS, Adapted


def test_a_module_is_exported_with_the_axes_that_vary():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(32, 8)

        def forward(self, frames, scale=None):
            return {"linear": self.linear(frames), "count": frames.sum(1)}

    module = Tagger().train()
    data = ({"frames": INPUTS[None, :length], "labels": torch.zeros(1), "id": "a"} for length in range(200, 212))
    result = calibrant.quantize(module, data)
    assert (module.training, len(result.stats.batches), result.comparison.sqnr_db > 30) == (True, 12, True)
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


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.function = function

    def forward(self, x):
        return self.function(self.layer(x))


def test_a_fixed_batch_size_is_declared_and_named():
    with pytest.warns(CalibrantWarning, match="only a batch size of 64"):
        result = calibrant.quantize(Around(lambda y: torch.stack(list(y))), INPUTS.split(64), verify=False)
    assert session(result).get_inputs()[0].shape == [64, 32]


@pytest.mark.parametrize("size", [1, 8])
def test_a_branch_on_the_batch_size_fixes_it(size):
    module = Around(lambda y: y if y.shape[0] > 1 else -y)
    with pytest.warns(CalibrantWarning, match=f"only a batch size of {size}"):
        result = calibrant.quantize(module, INPUTS[:64].split(size), verify=False)
    assert decibels(module(INPUTS[:size]).detach(), session(result).run(None, {"x": INPUTS[:size].numpy()})[0]) > 25


def test_a_branch_on_the_length_is_found():
    data = [INPUTS[: 2 * length].reshape(2, length, 32) for length in (9, 10)]
    with pytest.warns(CalibrantWarning, match="WRONG at a length of 15"):
        calibrant.calibrate(Around(lambda y: y if y.shape[1] < 12 else -y), data)


@pytest.mark.filterwarnings("ignore:SLOWER THAN FLOAT")
@pytest.mark.filterwarnings("error::calibrant.CalibrantWarning")
def test_lists_dicts_and_plain_values_are_exported():
    class Fusing(nn.Linear):
        def forward(self, views, extra, scale, mode):
            return getattr(super().forward(views[0] - views[1] + extra["shift"]), mode)() * scale

    def batch(rows, scale):
        return [rows, rows.flip(0)], {"shift": rows.roll(1, 0)}, scale, "tanh", torch.zeros(len(rows))

    module = Fusing(32, 8)
    data = [batch(rows, 0.5 + index) for index, rows in enumerate(INPUTS.split(64))]
    result = calibrant.quantize(module, data)
    views, extra, *_ = batch(INPUTS[:3], 2.0)
    feed = {"views_0": views[0], "views_1": views[1], "extra.shift": extra["shift"], "scale": torch.tensor(2.0)}
    (got,) = session(result).run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    assert decibels(module(views, extra, 2.0, "tanh").detach(), got) > 25


def test_a_number_that_must_be_constant_is_checked_in_every_batch():
    class Repeating(nn.Linear):
        def forward(self, x, times):
            for _ in range(times):
                x = super().forward(x)
            return x

    data = [(rows, 2) for rows in INPUTS.split(8)]
    with pytest.raises(CalibrantError, match="batch 32: 'times' is 3, but 2"):
        calibrant.calibrate(Repeating(32, 32), [*data, (INPUTS[:8], 3)])


def test_a_module_that_folds_an_adapter_is_exported_folded_and_left_alone():
    module = Adapted()
    before = copy.deepcopy(module.state_dict())
    result = calibrant.quantize(module, INPUTS.split(64))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert decibels(module(INPUTS).detach(), session(result).run(None, {"x": INPUTS.numpy()})[0]) > 30


def test_further_data_is_laid_out_for_the_exported_model():
    class Joining(nn.Linear):
        def forward(self, views, mode):
            return getattr(super().forward(views[0] - views[1]), mode)()

    left, right = INPUTS[:16].split(8)
    loaded, _, run = export(Joining(32, 8), Data([([left, right], "tanh")]))
    (batch,) = batches(run.flat_data(Data([{"views": [right, left], "mode": "tanh"}])), loaded.specs)
    np.testing.assert_equal(batch.feed, {"views_0": right.numpy(), "views_1": left.numpy()})
    with pytest.raises(CalibrantError, match="'mode' is 'relu'"):
        list(batches(run.flat_data(Data([([left, right], "relu")])), loaded.specs))


def test_layers_have_their_modules_names_and_earlier_files_still_fit(monkeypatch):
    def module():
        torch.manual_seed(0)
        layers = {"body": torch.nn.Sequential(torch.nn.Linear(32, 32)), "head": torch.nn.Linear(32, 32)}
        return torch.nn.Sequential(OrderedDict(layers))

    data = list(torch.randn(6, 4, 5, 32))
    result = calibrant.quantize(module(), data, exclude=["body"], verify=False)
    layers = {layer.name.partition("/")[0]: layer.grid is not None for layer in result.plan.layers}
    assert layers == {"body.0": False, "head": True}

    with monkeypatch.context() as as_released:
        as_released.setattr("calibrant.backends.torch.export.name_nodes_after_modules", lambda model: None)
        earlier = calibrant.quantize(module(), data, verify=False)
    assert calibrant.quantize(module(), data, plan=earlier.plan, verify=False).model == earlier.model
