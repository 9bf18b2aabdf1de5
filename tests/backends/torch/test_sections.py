"""The blocks must give each layer what the module itself gives it, with its own weights and with others."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from calibrant import CalibrantError, Data
from calibrant.backends.torch.layers import linear_layers
from calibrant.backends.torch.model import TorchModel
from calibrant.backends.torch.probing import find_caller
from calibrant.core.network.layers import find_layers
from calibrant.data import batches
from tests.torch.modules import INPUTS


class Layers(nn.Module):
    def __init__(self, function, count=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(count))
        self.function = function

    def forward(self, x):
        return self.function(x, *self.layers)


def in_place(x, a, b, c, d):
    x *= 2
    hidden = a(x)
    left = hidden[:, :16]
    other = b(hidden.relu_())
    left += other[:, 16:]  # shows in `hidden`, one block after the view was made
    x.add_(c(hidden))
    return {"text": "no tensor", "out": [None, d(torch.mul(x, other, out=torch.empty(0)))]}


def side_by_side(x, a, b, c, d):
    return d(a(x) * b(x) + c(x.flip(0)))


def shared(x, a, b, c, d):
    x = a(x)
    for _ in range(3):
        x = x + c(b(x).tanh())
    return d(x)


def branching(x, a, b, c, d):
    hidden = a(x)
    return d(b(hidden) if x[0, 0] == INPUTS[0, 0] else c(hidden))


def strided(x, a, b, c, d):
    hidden = a(x.view(2, -1, 32).transpose(0, 1)).double().cumsum(0).float()
    first, second = b(hidden).chunk(2)
    return d(torch.cat([c(first), second.unsqueeze(0).squeeze_(0)]))


def experts(x, a, b, c, d):
    hidden = a(x)
    choice = hidden[:, :2].argmax(1)
    parts = hidden[choice.argsort()].split(choice.bincount(minlength=2).tolist())
    return d(torch.cat([b(parts[0]), c(parts[1])]) + torch.rand(32))


def walked(module, change=lambda matrix: matrix):
    """For each block: its group's names, their input in both models, and the bytes that are live."""
    caller, data = find_caller(module, Data(INPUTS.split(128)))
    model = TorchModel.of(module, linear_layers(module), caller)
    taken = list(batches(caller.flat_data(data), caller.specs))
    streams = [[{}, {}] for _ in taken]
    rounded = {}
    for section in model.sections(find_layers(model.network), taken):
        with section.load(rounded) as runner:
            for batch, stream in zip(taken, streams, strict=True):
                for side, run in enumerate((runner.run_float, runner.run_rounded)):
                    old = {name: value for name, value in stream[side].items() if name in section.kept}
                    stream[side] = old | run(stream[side], batch)
        tensor = section.next_layers[0].input
        inputs = [np.vstack([live[tensor] for live in side if tensor in live]) for side in zip(*streams, strict=True)]
        size = sum(value.nbytes for exact, _ in streams for value in exact.values())
        yield [layer.name for layer in section.next_layers], inputs, size
        rounded = {layer.name: change(layer.matrix()) for layer in section.next_layers}


@torch.no_grad()
def input_of(module, name):
    seen = []
    with module.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        for batch in INPUTS.split(128):
            module(batch.clone())
    return torch.cat([tensor.reshape(-1, 32) for tensor in seen])


@pytest.mark.parametrize("function", [in_place, side_by_side, shared, branching, strided])
def test_layers_get_what_the_module_gives_them(function):
    module = Layers(function)
    module.layers[0].register_forward_hook(lambda layer, args, output: output + 1)
    so_far = copy.deepcopy(module)
    reached = []
    for names, (exact, rounded), _ in walked(module, lambda matrix: -0.5 * matrix):
        for name in names:
            np.testing.assert_allclose(exact, input_of(module, name), rtol=1e-5, atol=1e-5)
            np.testing.assert_allclose(rounded, input_of(so_far, name), rtol=1e-5, atol=1e-5)
        for name in names:
            so_far.get_submodule(name).weight.data *= -0.5
        reached += names
    assert sorted(reached) == list(linear_layers(module))


def test_layers_that_read_one_tensor_form_a_group():
    groups = [names for names, _, _ in walked(Layers(side_by_side))]
    assert groups == [["layers.0", "layers.1"], ["layers.2"], ["layers.3"]]


def test_routes_and_random_numbers_are_those_of_the_float_module():
    *_, (_, (exact, rounded), _) = walked(Layers(experts))
    np.testing.assert_array_equal(exact, rounded)
    shapes = [(exact.shape, rounded.shape) for _, (exact, rounded), _ in walked(Layers(experts), np.negative)]
    assert len(shapes) == 4 and all(exact == rounded for exact, rounded in shapes)


def test_work_and_live_values_do_not_grow_with_the_depth(monkeypatch):
    def deep(x, *layers):
        for layer in layers:
            x = x + layer(x.tanh())
        return x

    products = []
    linear = nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: products.append(1) or linear(*args))
    sizes = [size for _, _, size in walked(Layers(deep, 24))]
    assert max(sizes) <= 4 * INPUTS.nbytes
    assert len(products) <= 24 * (1 + 2 * 3)  # one probe; then, for two batches, the recording and both models


def test_a_write_that_bypasses_pytorch_is_refused():
    def through_numpy(x, a, b, c, d):
        hidden = a(x)
        hidden.numpy()[:] *= 3
        return b(hidden)

    with pytest.raises(CalibrantError, match=r"input of 'layers\.1'.*NumPy"):
        list(walked(Layers(through_numpy)))


def test_rounded_weights_are_freed_once_no_step_needs_them():
    module = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
    caller, data = find_caller(module, Data([INPUTS]))
    model = TorchModel.of(module, linear_layers(module), caller)
    rounded = {}
    for section in model.sections(find_layers(model.network), list(batches(data, caller.specs))):
        with section.load(rounded):
            assert section.rounded.keys() == rounded.keys()
        rounded = {layer.name: layer.matrix() for layer in section.next_layers}
