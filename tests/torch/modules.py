"""Inputs, modules and measures that the tests of PyTorch share."""

import torch
from torch import nn

from calibrant.torch import observe, quantize_linear
from tests.support import decibels, normal

INPUTS = torch.tensor(normal(256, 32))
SPIKY = INPUTS * torch.where(torch.arange(256) % 64 == 0, 300, 1)[:, None]


class Adapted(nn.Module):
    """In eval mode its adapter is folded into the weight."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.adapter = nn.Parameter(torch.randn(32, 32) / 5)
        self.is_folded = False

    def train(self, mode=True):
        if mode and self.is_folded:
            self.layer.weight.data.sub_(self.adapter.data)
        if not mode and not self.is_folded:
            self.layer.weight.data.add_(self.adapter.data)
        self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return self.layer(x) if self.is_folded else self.layer(x) + nn.functional.linear(x, self.adapter)


def integer_copy(module, inputs=INPUTS, **options):
    return quantize_linear(module, observe(module, inputs.split(64)), **options)


def closeness(reference, other, inputs=INPUTS):
    with torch.no_grad():
        return decibels(reference(inputs).numpy(), other(inputs).numpy())
